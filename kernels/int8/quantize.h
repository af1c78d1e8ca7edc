// Quantises a matrix's rows. A block takes one row, or several narrow ones.
//
// Config: that of row_quantizer.h; Element; threads, at most;
// row_threads, if rows are so narrow that a block takes several, with that many threads for each; or else 0.
#pragma once
#include "int8/row_quantizer.h"

namespace int8 {

template <class C> struct Quantize {
  static constexpr int threads = C::threads, resident = 1;
  using Shared = RowQuantizer<C, threads, C::row_threads ? pk::FloatRun::rotation / pk::FloatRun::size : pk::wave_size>;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Element, 2> x;
      pk::Tensor<pk::int8, 2> low, high;  // rows of whole runs, at least as long as x's
      pk::Tensor<float, 2> scales;        // [rows, blocks]
      int ahead;                          // about how many rows the device works on at once
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& quantizer) {
    pk::await_earlier_kernels();
    const int sharers = C::row_threads ? C::row_threads : pk::block_size(), rows = args.x.size[0];
    const int place = C::row_threads ? pk::thread_index() / sharers : 0;
    // Threads that are left over repeat the last row, bit for bit.
    const int row =
        C::row_threads ? pk::min(pk::block_index() * (threads / sharers) + place, rows - 1) : pk::block_index();
    const RowShare share{row, int(args.low.size[1]), place, sharers};

    // A block loads and then computes, so the memory would be idle half the time if it did not fetch for a later one.
    const auto fetch_ahead = [&](int first) {
      const int col = first + share.thread() * pk::FloatRun::size;
      if (C::whole && args.ahead < rows - row && col < args.x.size[1]) pk::prefetch(args.x.at(row + args.ahead) + col);
    };
    const auto put_scale = [&](int block, float scale) { *args.scales.at(row, block) = scale; };
    const auto put = [&](int plane, int col, const auto& bytes) {
      pk::store_vector((plane ? args.high : args.low).at(row) + col, bytes);
    };
    quantizer.run(args.x, share, fetch_ahead, put_scale, put);
  }
};

}  // namespace int8
