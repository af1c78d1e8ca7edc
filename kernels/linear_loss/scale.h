// out[order[row]] = scales[row] times the sum of the row's parts, and zero for an ignored row. Waves take rows in turn.
//
// Config: Input, Output.
#pragma once
#include "lib/short_run.h"
#include "linear_loss/chunk.h"

namespace linear_loss {

template <class C> struct Scale {
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 1, waves = threads / pk::wave_size, width = 8;

  struct Args {
    PK_FIELDS(
      Chunk chunk;
      const int* order;                              // or null, for the rows' own
      pk::Tensor<const typename C::Input, 3> parts;  // [parts, rows, cols]
      pk::Tensor<const float, 1> scales;             // or null, for ones
      pk::Tensor<typename C::Output, 2> out;         // may be the only part
      int has_vectors;                               // whether both have rows of aligned runs of `width`
    )
    static constexpr bool pk_starts_early = true;
  };

  template <int Width> static PK_DEVICE void write(const Args& args, int row, int parts, float scale) {
    auto* const to = args.out.at(args.order ? args.order[row] : row);
    for (int col = pk::lane_index() * Width; col < args.out.size[1]; col += pk::wave_size * Width) {
      float sum[Width] = {}, part[Width];
      for (int n = 0; n < parts; ++n) {
        pk::load_run<Width>(part, args.parts.at(n, row) + col);
        PK_UNROLL for (int i = 0; i < Width; ++i) sum[i] += part[i];
      }
      PK_UNROLL for (float& x : sum) x *= scale;
      pk::store_run<Width>(to + col, sum);
    }
  }

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const int live = args.chunk.live(), all_waves = pk::block_count() * waves;
    const bool is_in_place = static_cast<const void*>(args.out.data) == args.parts.data;
    PK_ROLLED for (int row = pk::block_index() * waves + pk::wave_index(); row < args.chunk.size; row += all_waves) {
      const float scale = args.scales.data ? *args.scales.at(row) : 1.0f;
      const int parts = row < live ? args.parts.size[0] : 0;
      if (is_in_place && scale == 1.0f) continue;
      args.has_vectors ? write<width>(args, row, parts, scale) : write<1>(args, row, parts, scale);
    }
  }
};

}  // namespace linear_loss
