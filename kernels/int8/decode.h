// Decodes packed weights into floats. A block takes a line.
//
// Config: Weights.
#pragma once
#include "lib/weights.h"

namespace int8 {

template <class C> struct Decode {
  using Shared = pk::NoShared;
  static constexpr int threads = 128, resident = 1, size = pk::WeightRun::size;

  struct Args {
    PK_FIELDS(
      typename C::Weights weights;
      pk::Tensor<float, 2> out;  // [groups x lines, K], contiguous
    )
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    const pk::uint32 row = pk::block_index(), lines = args.weights.lines();
    const auto weights = args.weights.group(row / lines);
    for (int col = pk::thread_index() * size; col < weights.depth(); col += threads * size) {
      const pk::WeightRun run = weights.decode(weights.template load<1>(row % lines, col), col, 0);
      pk::store_vector(args.out.at(row) + col, pk::Vector<float, size>::of([&](int i) { return run[i]; }));
    }
  }
};

}  // namespace int8
