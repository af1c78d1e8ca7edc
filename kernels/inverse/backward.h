// The gradient of X = (I + A)^-1: the strict triangle of -X^T G X^T, in fp32.
//
// A wave takes a row of blocks: P_il = sum of X_ki^T G_kl over k >= i, then dA_ij = -(sum of P_il X_jl^T, l <= j).
// Two whole triangles would not fit in every target's shared memory, so G comes in a few blocks at a time.
// X is the inverse kernel's own result, with its ones and zeros in place.
//
// Config: that of chunks.h; Input, Upstream and Output, the types of X, G and dA; resident.
#pragma once
#include "inverse/chunks.h"

namespace inverse {

template <class C> struct Backward {
  using Upstream = typename C::Upstream;
  using Chunk = inverse::Chunk<C>;
  using Triangle = typename Chunk::Triangle;
  using Block = typename Triangle::Block;
  static constexpr int threads = inverse::threads, resident = C::resident, sides = Triangle::sides;
  static constexpr int room = pk::shared_limit - waves * sizeof(Team::Scratch) - Chunk::in_block * sizeof(Triangle);
  static constexpr int at_once = sides > 1 && room >= int(2 * waves * sizeof(Block)) ? 2 : 1;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Input, 4> x;  // [B, T, H, C]
      pk::Tensor<const Upstream, 4> g;
      typename Chunk::Offsets offsets;
      pk::Tensor<typename C::Output, 4> da;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    Team::Scratch scratch[waves];
    Triangle triangles[Chunk::in_block];
    Block upstream[waves][at_once];
  };

  static PK_DEVICE constexpr int start_of(int n) { return Triangle::start_of(n); }

  // Loads -G_kl from l = first on. Only G's strict triangle bears on the result.
  static PK_DEVICE void load_upstream(Block (&to)[at_once], const Args& args, const Chunk& chunk, int k, int first) {
    constexpr int step = pk::wave_size / 16;
    const int lane = pk::thread_index() % pk::wave_size, col = lane % 16;
    const pk::int64 &row_stride = args.g.stride[1], &col_stride = args.g.stride[3];
    const Upstream* from = chunk.start_in(args.g) + (start_of(k) + lane / 16) * row_stride + col * col_stride;
    float values[at_once][16 / step];
    PK_UNROLL for (int n = 0; n < at_once; ++n)
      PK_UNROLL for (int row = 0; row < 16; row += step) {
        const bool counts = chunk.has(start_of(k) + row + lane / 16, start_of(first + n) + col);
        const Upstream* at = from + row * row_stride + start_of(first + n) * col_stride;
        values[n][row / step] = counts ? float(*at) : 0.0f;
      }
    pk::sync_wave();
    PK_UNROLL for (int n = 0; n < at_once; ++n)
      PK_UNROLL for (int row = 0; row < 16; row += step) *to[n].at(row + lane / 16, col) = -values[n][row / step];
    pk::sync_wave();
  }

  static PK_DEVICE void differentiate_row(Team& team, const Args& args, const Chunk& chunk, Triangle& x,
                                          Block (&g)[at_once], int i) {
    typename Triangle::Tile row[sides] = {};
    PK_ROLLED for (int k = i; k < sides; ++k)
      pk::repeat<sides>([&](auto step) {
        constexpr int l = decltype(step)::value;
        if (l > i) return;
        if (l % at_once == 0) load_upstream(g, args, chunk, k, l);
        team.mma(row[l], pk::transposed(x(k, i)), g[l % at_once]);
        team.wait(row[l]);
      });

    // From the right, so that dA can take the place of P.
    const auto out = chunk.view_of(args.da).from(start_of(i), 0);
    Team::Operand<float, 16, 16> left;
    pk::repeat<sides>([&](auto step) {
      constexpr int l = sides - 1 - decltype(step)::value;
      if (l > i) return;
      team.to_operand(left, row[l]);
      team.fill(row[l], 0.0f);
      PK_UNROLL for (int j = l; j < sides; ++j)
        if (j <= i) team.mma(row[j], left, pk::transposed(x(j, l))), team.wait(row[j]);
    });
    pk::repeat<sides>([&](auto step) {
      constexpr int j = decltype(step)::value;
      team.write(out.from(0, start_of(j)), row[j], [&](float value, pk::Position at) {
        return chunk.has(start_of(i) + at.row, start_of(j) + at.col) ? value : 0.0f;
      });
    });
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    const int mine = pk::thread_index() / C::chunk, thread = pk::thread_index() % C::chunk;
    Chunk::find(args.x.size, args.offsets, mine).template load<true>(shared.triangles[mine], args.x, thread);
    pk::sync_block();

    const int wave = pk::uniform(pk::thread_index() / pk::wave_size);
    Team team(shared.scratch[wave]);
    Chunk::for_each_row_of_blocks(wave, [&](int n, int i) {
      const Chunk chunk = Chunk::find(args.x.size, args.offsets, n);
      if (start_of(i) < chunk.rows) differentiate_row(team, args, chunk, shared.triangles[n], shared.upstream[wave], i);
    });
  }
};

}  // namespace inverse
