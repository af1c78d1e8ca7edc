// One lane's share of a matrix in registers. Kernels name these types through their Team.
#pragma once

namespace pk {

// Where an element lies in its tile. `slot` numbers the rows that this lane has a share of.
struct Position {
  int row, col, slot;
};

// A wave holds RowBlocks x ColBlocks blocks of 16 x 16. With a Weave, each group of that many blocks takes its
// columns in turn.
template <class T, int RowBlocks, int ColBlocks, int Weave = 0> struct RegisterTile {
  using Element = T;
  static constexpr int row_blocks = RowBlocks, col_blocks = ColBlocks, weave = max(Weave, 1);
  static constexpr bool is_sums = Weave > 0;  // on every target, so that what one refuses all do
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

// Block column j of such a team's tile, which is 16 wide. Give it a constant.
template <class T, int RowBlocks, int ColBlocks>
PK_DEVICE auto block_column(const RegisterTile<T, RowBlocks, ColBlocks>& tile, int j) {
  RegisterTile<T, RowBlocks, 1> column;
  PK_UNROLL for (int i = 0; i < RowBlocks; ++i)
    PK_UNROLL for (int e = 0; e < Atom::elements; ++e) column.x[i][0][e] = tile.x[i][j][e];
  return column;
}

template <class T, int RowBlocks, int ColBlocks>
PK_DEVICE void set_block_column(RegisterTile<T, RowBlocks, ColBlocks>& tile, int j,
                                const RegisterTile<T, RowBlocks, 1>& column) {
  PK_UNROLL for (int i = 0; i < RowBlocks; ++i)
    PK_UNROLL for (int e = 0; e < Atom::elements; ++e) tile.x[i][j][e] = column.x[i][0][e];
}

template <class T, int RowBlocks, int ColBlocks> struct RoundedTile {
  static constexpr int row_blocks = RowBlocks, col_blocks = ColBlocks;
  static constexpr bool is_sums = false;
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

// The same, as loaded from memory: its order along K suits a right factor that has K along its rows.
template <class T, int RowBlocks, int Cols> struct HeldTile {
  using Element = T;
  static constexpr int row_blocks = RowBlocks, cols = Cols, depth = Atom::wide_depth<T>;
  Vector<T, Atom::Operand<T, Side::left>::size * depth / Atom::depth<T>> x[RowBlocks][Cols / depth];
};

template <class T> constexpr bool is_held = false;
template <class T, int R, int C> constexpr bool is_held<HeldTile<T, R, C>> = true;
template <class T> constexpr bool in_registers = is_held<T>;
template <class T, class Piece, int R, int S> constexpr bool in_registers<OperandTile<T, Piece, R, S>> = true;

// How a left factor is dealt to lanes that work it out for themselves. A lane has `slots` rows of each block. Each
// row's lanes have a seat, and take its columns in turn, `run` at a time.
struct Dealing {
  static constexpr int slots = Atom::dealt_slots, run = Atom::dealt_run, seats = wave_size * slots / 16;

  // Of the n-th element that a seat is dealt.
  static PK_DEVICE constexpr uint32 col(uint32 seat, uint32 n) { return (n / run * seats + seat) * run + n % run; }

  // Whether one instruction multiplies and adds two bfloat16s in a word, and such words can be dealt as they are.
  static constexpr bool in_pairs = Atom::deals_pairs;
  template <class Word> static PK_DEVICE Word fma(Word a, uint32 b, uint32 c) {
    return Select<sizeof(Word) != 0, Atom, void>::fma_of_pairs(a, b, c);
  }
};

// Where a wave's blocks lie in its team's tile: block (i, j) starts at (row + i * row_step, col + j * 16).
struct Placement {
  int row, row_step, col;
};

}  // namespace pk
