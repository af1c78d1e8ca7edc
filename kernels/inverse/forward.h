// X = (I + A)^-1 for each strictly triangular chunk.
//
// Config: that of chunks.h; Input, Output; whole_vectors, if x's rows are made of those; resident.
#pragma once
#include "inverse/chunks.h"
#include "lib/short_run.h"

namespace inverse {

template <class C> struct Forward {
  using Output = typename C::Output;
  using Chunk = inverse::Chunk<C>;
  using Triangle = typename Chunk::Triangle;
  using Tile = typename Triangle::Tile;
  static constexpr int threads = inverse::threads, resident = C::resident, sides = Triangle::sides;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Input, 4> a;  // [B, T, H, C]
      typename Chunk::Offsets offsets;
      pk::Tensor<Output, 4> x;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    Team::Scratch scratch[sides > 1 ? waves : 1];
    Triangle triangles[Chunk::in_block];
    Chunk chunks[Chunk::in_block];
  };

  static PK_DEVICE void sync_chunk() { C::chunk <= pk::wave_size ? pk::sync_wave() : pk::sync_block(); }

  static PK_DEVICE void clear_pair(const pk::View<Output>& out) {
    constexpr int width = C::whole_vectors ? pk::vector_size<Output> : 1, per_row = 32 / width;
    const float zeros[width] = {};
    PK_ROLLED for (pk::uint32 n = pk::lane_index(); n < 16 * per_row; n += pk::wave_size) {
      const int row = n / per_row, col = n % per_row * width;
      if (row < out.rows && col < out.cols) pk::store_run<width>(out.at(row, col), zeros);
    }
  }

  // An even block and the next go out together, to fill cache lines.
  static PK_DEVICE void write_row(Team& team, Triangle& triangle, int i, const pk::View<Output>& out) {
    Tile next = {};
    const auto pair_at = [&](int j) { return out.from(0, triangle.start_of(j + C::upper)); };
    PK_ROLLED for (int j = i / 2 * 2 + 2; j < sides; j += 2) clear_pair(pair_at(j));
    triangle.solve_row(team, i, [&](int j, const Tile& block) {
      if (j % 2 == 0)
        team.write(pk::in_whole_vectors<C::whole_vectors>(pair_at(j)),
                   C::upper ? pk::side_by_side(next, block) : pk::side_by_side(block, next));
      next = block;
    });
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    const pk::uint32 n = pk::uint32(pk::thread_index()) / C::chunk, thread = pk::uint32(pk::thread_index()) % C::chunk;
    const Chunk mine = Chunk::find(args.a.size, args.offsets, n);
    mine.template load<false>(shared.triangles[n], args.a, thread);
    sync_chunk();

    const float one = C::packed && !mine.size ? 0.0f : 1.0f;  // rows of no sequence are zero
    if constexpr (sides == 1) {
      float x[16];
      shared.triangles[n].solve_column(x, thread, one);
      pk::View<Output> out = mine.view_of(args.x).from(0, thread);
      if (out.cols <= 0) return;
      PK_UNROLL for (int i = 0; i < 16; ++i, out.skip_rows(1))
        if (i < mine.rows) *out.data = pk::convert<Output>(x[i]);
    } else {
      shared.triangles[n].invert_diagonal(thread, one);
      if (thread == 0) shared.chunks[n] = mine;
      sync_chunk();

      const int wave = pk::uniform(pk::thread_index() / pk::wave_size);
      Team team(shared.scratch[wave]);
      Chunk::for_each_row_of_blocks(wave, [&](int number, int i) {
        const Chunk& chunk = shared.chunks[number];
        const int row = Triangle::start_of(i);
        if (row < chunk.rows) write_row(team, shared.triangles[number], i, chunk.view_of(args.x).from(row, 0));
      });
    }
  }
};

}  // namespace inverse
