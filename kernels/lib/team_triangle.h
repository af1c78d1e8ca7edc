// The solve of triangular_solve.h, for a lower triangle that a team makes in registers and wants back in registers.
// Wave i has row i of the blocks. The team waits for the result, so the steps are unrolled and their products overlap.
//
// With Coarse, products are good to 16 bits, which is enough for a result that is rounded to 16-bit floats. Blocks are
// then kept as two bfloat16 terms each, which spares every product the work of splitting floats.
#pragma once
#include "lib/triangular_solve.h"

namespace pk {

template <int Size, bool Coarse> class TeamTriangle {
  using Wave = Team<1>;
  using Block = typename Triangle<Size>::Tile;
  using Term = SharedTile<bfloat16, 16, 16>;
  using Left = OperandOf<Wave, Select<Coarse, bfloat16, float>, 16, 16>[1 + Coarse];
  static constexpr int sides = Size / 16;

 public:
  using Row = TileOf<Wave, float, 16, Size>;

  // The first step. It ignores the diagonal and all above it. A barrier must follow.
  PK_DEVICE void store_row(Wave& wave, int i, const Row& row) {
    PK_UNROLL for (int j = 0; j < sides; ++j) {
      Block block = block_column(row, j);
      if (j == i || (!Coarse && j < i)) wave.store(triangle_(i, j), block);
      if (Coarse && j < i) {
        Block low = split(wave, block);
        wave.store(terms(i, j)[0], block), wave.store(terms(i, j)[1], low);
      }
    }
    sync_wave();
    invert_diagonal(i);
  }

  // The second step.
  PK_DEVICE Row inverse_row(Wave& wave, int i) {
    Block x[sides] = {};
    Left left;
    PK_UNROLL for (int j = sides - 1; j >= 0; --j) {
      if (j == i) x[j] = diagonal_block(wave, j);
      if (j > i || j == 0) continue;
      to_left(wave, left, x[j]);
      PK_UNROLL for (int m = j - 1; m >= 0; --m) add_product<false>(wave, x[m], left, j, m);
      to_left(wave, left, x[j - 1]);
      x[j - 1] = {};
      add_product<true>(wave, x[j - 1], left, j - 1, j - 1);
    }
    Row row;
    PK_UNROLL for (int j = 0; j < sides; ++j) set_block_column(row, j, x[j]);
    return row;
  }

 private:
  PK_DEVICE Term* terms(int i, int j) { return reinterpret_cast<Term*>(&triangle_(i, j)); }

  static PK_DEVICE float high_term(float x) { return bit_cast<float>(bit_cast<uint32>(x) & 0xffff0000u); }

  // Leaves the high term, and gives the low one.
  static PK_DEVICE Block split(Wave& wave, Block& block) {
    Block low;
    wave.for_each(block, low, [](float& x, float& rest, Position) { rest = x - high_term(x), x = high_term(x); });
    return low;
  }

  // Puts the transpose of -D in the diagonal block's place, so that a lane's column is a row there.
  PK_DEVICE void invert_diagonal(int i) {
    const int col = lane_index() % 16;
    float x[16];
    triangle_.template solve_column<true>(x, 16 * i + col, -1.0f);
    sync_wave();
    if (lane_index() >= 16) return;
    const auto store = [&](auto& to, auto element) {
      using T = typename Plain<decltype(to)>::Element;
      PK_UNROLL for (int first = 0; first < 16; first += vector_size<T>)
        store_vector(to.at(col, first), Vector<T, vector_size<T>>::of([&](int n) { return element(x[first + n]); }));
    };
    if constexpr (Coarse) {
      store(terms(i, i)[0], [](float value) { return high_term(value); });
      store(terms(i, i)[1], [](float value) { return value - high_term(value); });
    } else {
      store(triangle_(i, i), [](float value) { return value; });
    }
  }

  PK_DEVICE Block diagonal_block(Wave& wave, int i) {
    Block block, low = {};
    if constexpr (Coarse) wave.load(block, transposed(terms(i, i)[0])), wave.load(low, transposed(terms(i, i)[1]));
    else wave.load(block, transposed(triangle_(i, i)));
    wave.for_each(block, low, [](float& x, float rest, Position) { x = -x - rest; });
    return block;
  }

  static PK_DEVICE void to_left(Wave& wave, Left& left, Block block) {
    if constexpr (Coarse) wave.to_operand(left[1], split(wave, block));
    wave.to_operand(left[0], block);
  }

  template <bool Transposed> PK_DEVICE void add_product(Wave& wave, Block& sum, const Left& left, int i, int j) {
    const auto add = [&](const auto& a, const auto& b) {
      if constexpr (Transposed) wave.mma(sum, a, transposed(b));
      else wave.mma(sum, a, b);
    };
    if constexpr (Coarse) add(left[0], terms(i, j)[0]), add(left[0], terms(i, j)[1]), add(left[1], terms(i, j)[0]);
    else add(left[0], triangle_(i, j));
    wave.wait(sum);
  }

  Triangle<Size> triangle_;
};

}  // namespace pk
