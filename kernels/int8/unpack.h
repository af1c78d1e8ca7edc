// Decodes packed weights: into floats, or into rotated int8 with a scale for each line. A block takes a line.
//
// Config: Weights; Output; threads, at most; and for int8, that of row_quantizer.h.
#pragma once
#include "int8/row_quantizer.h"

namespace int8 {

template <class C> struct Unpack {
  using Run = pk::FloatRun;
  using Output = typename C::Output;
  static constexpr int threads = C::threads, resident = 1;
  using Shared = RowQuantizer<C, threads, pk::wave_size>;

  struct Args {
    PK_FIELDS(
      typename C::Weights weights;
      pk::Tensor<Output, 2> out;        // [groups x lines, K], in whole, aligned runs
      pk::Tensor<float, 1> out_scales;  // for int8
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& quantizer) {
    pk::await_earlier_kernels();
    const pk::uint32 row = pk::block_index(), lines = args.weights.lines();
    const auto weights = args.weights.group(row / lines);
    const int line = row % lines, end = args.out.size[1];
    if constexpr (pk::is_same<Output, pk::int8>) {
      const auto put_scale = [&](int, float scale) { *args.out_scales.at(row) = scale; };
      const auto put = [&](int, int col, const auto& bytes) { pk::store_vector(args.out.at(row) + col, bytes); };
      quantizer.run(weights, {line, end, 0, pk::block_size()}, [](int) {}, put_scale, put);
    } else {
      for (int col = pk::thread_index() * Run::size; col < end; col += pk::block_size() * Run::size) {
        const Run run = Run::load(weights, line, col);
        pk::store_vector(args.out.at(row) + col, pk::Vector<Output, Run::size>::of([&](int i) { return run.x[i]; }));
      }
    }
  }
};

}  // namespace int8
