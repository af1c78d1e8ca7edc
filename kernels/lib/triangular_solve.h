// X = (I + A)^-1 for a strictly triangular A in shared memory, by blocked substitution in fp32.
//
// With D_j the inverse of diagonal block j, X (I + A) = I gives X_ii = D_i and X_ij = -(sum of X_im A_mj, m > j) D_j.
// So a row of blocks needs nothing from the other rows, and one wave keeps it in registers.
// Blocks are 16 x 16, and named as in a lower triangle. In an upper one they are counted from the other end.
#pragma once

namespace pk {

template <int Size, bool Upper = false> struct Triangle {
  using Block = SharedTile<float, 16, 16>;
  using Tile = TileOf<Team<1>, float, 16, 16>;
  static constexpr int sides = Size / 16;

  StaggeredTiles<Block, sides * (sides + 1) / 2, sides> blocks;  // a wave solves several diagonal ones at once

  PK_DEVICE Block& operator()(int i, int j) { return blocks.at(i, i * (i + 1) / 2 + j); }

  // The first row or column of block n, and the other way round.
  static PK_DEVICE constexpr int start_of(int n) { return 16 * (Upper ? sides - 1 - n : n); }
  static PK_DEVICE constexpr int block_of(int index) { return Upper ? sides - 1 - index / 16 : index / 16; }

  // Column thread % 16 of D, times `factor`, for diagonal block thread / 16.
  // Sparingly, it reads only a few rows ahead, for a wave that has other things in its registers. All lanes must call.
  template <bool Sparingly = false> PK_DEVICE void solve_column(float (&x)[16], uint32 thread, float factor) {
    const Block& block = (*this)(thread / 16, thread / 16);
    const int col = thread % 16;
    PK_UNROLL for (int step = 0; step < 16; ++step) {
      const int i = Upper ? 15 - step : step;
      if (Sparingly && step >= 8 && step % 2 == 0) {
        float& last = x[Upper ? i + 1 : i - 1];
        last = bit_cast<float>(opaque(bit_cast<uint32>(last))), sync_wave();
      }
      x[i] = i == col ? factor : 0.0f;
      PK_UNROLL for (int first = 0; first < step; first += 4) {
        const auto part = load_vector<4>(block.at(i, Upper ? 12 - first : first));
        PK_UNROLL for (int earlier = first; earlier < min(first + 4, step); ++earlier) {
          const int j = Upper ? 15 - earlier : earlier;
          x[i] = fma(-part[j % 4], x[j], x[i]);
        }
      }
    }
    PK_UNROLL for (int i = 0; i < 16; ++i) x[i] = (Upper ? i > col : i < col) ? 0.0f : x[i];  // even if A has a NaN
  }

  // The first step, for Size threads in whole waves: puts -D in place of each diagonal block. A barrier must follow.
  // With `one` as zero, all of X comes out as zero.
  PK_DEVICE void invert_diagonal(uint32 thread, float one = 1.0f) {
    float x[16];
    solve_column(x, thread, -one);
    sync_wave();
    PK_UNROLL for (int i = 0; i < 16; ++i) *(*this)(thread / 16, thread / 16).at(i, thread % 16) = x[i];
  }

  // The second step, for one wave: calls f(j, X_ij) for j from i down to 0.
  // Unrolled, the loops would outgrow the instruction cache. So the sums move down: row[n] is block j - n.
  template <class F> PK_DEVICE void solve_row(Team<1>& team, int i, F f) {
    Tile row[sides] = {};
    OperandOf<Team<1>, float, 16, 16> left;
    team.load(row[0], (*this)(i, i));
    team.for_each(row[0], [](float& x, Position) { x = 0.0f - x; });  // -x would give negative zeros
    PK_ROLLED for (int j = i;; --j) {
      f(j, row[0]);
      if (j == 0) break;
      team.to_operand(left, row[0]);
      PK_UNROLL for (int n = 1; n < sides; ++n) {
        if (n > j) break;
        row[n - 1] = row[n];
        team.mma(row[n - 1], left, (*this)(j, j - n)), team.wait(row[n - 1]);
      }
      team.to_operand(left, row[0]);
      team.multiply(row[0], left, (*this)(j - 1, j - 1)), team.wait(row[0]);
    }
  }
};

}  // namespace pk
