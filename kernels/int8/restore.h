// Undoes quantising: applies a factor and any scales, and rotates back. A block takes a piece of a row.
//
// Config: Input, Output; rotate; deals, if the columns go into the order that a pk::DealtFactor has.
#pragma once
#include "lib/dealt_factor.h"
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
    const pk::uint32 pieces = pk::ceil_div(int(args.out.size[1]), threads * Run::size);
    const int row = pk::block_index() / pieces;
    const int col = (pk::block_index() % pieces * threads + pk::thread_index()) * Run::size;
    pk::await_earlier_kernels();
    Run run = Run::load(args.values, row, col);
    const bool has_scale = args.scales.data && col < args.values.size[1];
    const float own = has_scale ? *args.scales.at(row, col / args.block_size) : 1.0f;
    PK_UNROLL for (float& value : run.x) value *= own * args.factor;
    if (C::rotate) run.rotate();
    if (col >= args.out.size[1]) return;
    Output* const to = args.out.at(row);
    if constexpr (C::deals) {
      constexpr int width = pk::min(+pk::Dealing::run, pk::vector_size<Output>);
      PK_UNROLL for (int first = 0; first < Run::size; first += width) {
        Output* const place = to + pk::dealt_col(col) + pk::Dealing::col(0, first);
        const auto element = [&](int i) { return run.x[pk::dealt_order(first + i)]; };
        if constexpr (width == 1) *place = Output(element(0));
        else pk::store_vector(place, pk::Vector<Output, width>::of(element));
      }
    } else if (col + Run::size <= args.out.size[1] && pk::is_aligned(to + col, 16)) {
      pk::store_vector(to + col, pk::Vector<Output, Run::size>::of([&](int i) { return run.x[i]; }));
    } else {
      PK_UNROLL for (int i = 0; i < Run::size; ++i)
        if (col + i < args.out.size[1]) to[col + i] = Output(run.x[i]);
    }
  }
};

}  // namespace int8
