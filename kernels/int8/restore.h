// Undoes quantising: applies a factor and any scales, and rotates back. A block takes a row.
//
// Config: Input, Output; rotate.
#pragma once
#include "lib/quantizer.h"

namespace int8 {

template <class C> struct Restore {
  using Run = pk::FloatRun;
  using Output = typename C::Output;
  using Shared = pk::NoShared;
  static constexpr int threads = 128, resident = 1;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Input, 2> values;
      pk::Tensor<const float, 2> scales;  // [rows, blocks]
      pk::Tensor<Output, 2> out;          // contiguous, and no wider than the values padded for a rotation
      int block_size;
      float factor;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const int row = pk::block_index(), end = args.values.size[1];
    for (int first = 0; first < end; first += pk::block_size() * Run::size) {
      const int col = first + pk::thread_index() * Run::size;
      Run run = Run::load(args.values, row, col);
      const float own = args.scales.data && col < end ? *args.scales.at(row, col / args.block_size) : 1.0f;
      PK_UNROLL for (float& value : run.x) value *= own * args.factor;
      if (C::rotate) run.rotate();
      Output* const to = args.out.at(row) + col;
      if (col + Run::size <= args.out.size[1] && pk::is_aligned(to, 16)) {
        pk::store_vector(to, pk::Vector<Output, Run::size>::of([&](int i) { return run.x[i]; }));
      } else {
        PK_UNROLL for (int i = 0; i < Run::size; ++i)
          if (col + i < args.out.size[1]) to[i] = Output(run.x[i]);
      }
    }
  }
};

}  // namespace int8
