// One lane's share of a matrix in registers. Kernels name these types through their Team.
#pragma once

namespace pk {

// Where an element lies in its tile. `slot` numbers the rows that this lane has a share of.
struct Position {
  int row, col, slot;
};

// A wave holds RowBlocks x ColBlocks blocks of 16 x 16.
template <class T, int RowBlocks, int ColBlocks> struct RegisterTile {
  using Element = T;
  static constexpr int row_blocks = RowBlocks, col_blocks = ColBlocks;
  T x[RowBlocks][ColBlocks][Atom::elements];
};

// Two tiles as one, for a team that does not split columns.
template <class T, int RowBlocks, int Left, int Right>
PK_DEVICE auto side_by_side(const RegisterTile<T, RowBlocks, Left>& left,
                            const RegisterTile<T, RowBlocks, Right>& right) {
  RegisterTile<T, RowBlocks, Left + Right> both;
  PK_UNROLL for (int i = 0; i < RowBlocks; ++i)
    PK_UNROLL for (int j = 0; j < Left + Right; ++j)
      PK_UNROLL for (int e = 0; e < Atom::elements; ++e)
        both.x[i][j][e] = j < Left ? left.x[i][j][e] : right.x[i][j - Left][e];
  return both;
}

template <class T, int RowBlocks, int ColBlocks> struct RoundedTile {
  static constexpr int row_blocks = RowBlocks, col_blocks = ColBlocks;
  Vector<T, Atom::elements> x[RowBlocks][ColBlocks];
};

// A value for each row of a tile. Each lane that shares the row has its own copy.
template <int RowBlocks> struct RowVector {
  float x[RowBlocks * Atom::slots];

  PK_DEVICE RowVector() : RowVector(0.0f) {}
  PK_DEVICE explicit RowVector(float value) {
    PK_UNROLL for (int i = 0; i < RowBlocks * Atom::slots; ++i) x[i] = value;
  }
  PK_DEVICE float& operator[](Position at) { return x[at.slot]; }
  PK_DEVICE float operator[](Position at) const { return x[at.slot]; }
};

// The left factor of a product, in the form that the matrix instruction reads.
template <class T, class Piece, int RowBlocks, int Steps> struct OperandTile {
  using Element = T;
  static constexpr int row_blocks = RowBlocks, cols = Steps * 16;
  Piece x[RowBlocks][Steps];
};

template <class T> constexpr bool in_registers = false;
template <class T, class Piece, int R, int S> constexpr bool in_registers<OperandTile<T, Piece, R, S>> = true;

// Where a wave's blocks lie in its team's tile: block (i, j) starts at (row + i * row_step, col + j * 16).
struct Placement {
  int row, row_step, col;
};

}  // namespace pk
