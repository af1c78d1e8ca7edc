// out = g (w scales): a linear layer's gradient to its input. The int8 weights become floats a tile at a time.
//
// Config: Output; GradientRing, WeightRing, and two Buffers for the floats; wave_rows.
#pragma once
#include "lib/product.h"

namespace int8 {

template <class T> struct Dequantizer {
  PK_FIELDS(
    pk::Tensor<const float, 2> scales;  // [N, blocks]
    int block_size;
  )

  template <class Tile> PK_DEVICE auto operator()(const Tile& tile, int row, int col, pk::Corner<2> first) const {
    constexpr int width = pk::vector_size<T>;
    const int line = first.row() + row, block = (first.col() + col) / block_size;
    const float scale = line < scales.size[0] && block < scales.size[1] ? *scales.at(line, block) : 0.0f;
    const auto bytes = pk::load_vector<width>(tile.at(row, col));
    return pk::Vector<T, width>::of([&](int e) { return bytes.as_float(e) * scale; });
  }
};

template <class C> struct Gradient {
  using Team = pk::Team<C::wave_rows>;
  using Left = pk::Factor<typename C::GradientRing>;
  using Right =
      pk::ConvertedFactor<typename C::WeightRing, typename C::Buffers, Dequantizer<typename Left::Element>, true>;
  using Shared = pk::Product<Team, Left, Right>;
  static constexpr int threads = Shared::threads, resident = 1;

  struct Args {
    PK_FIELDS(
      typename Left::Source upstream;         // [M, N]
      typename Right::Source w;               // [N, K]
      pk::Tensor<typename C::Output, 2> out;  // [M, K]
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& product) {
    product.run(args.jobs, args.upstream, args.w, [&](const pk::ProductJob& job, Team& team, auto multiply) {
      const auto sums = multiply();
      team.write(args.out.matrix().from(job.row, job.col), sums);
    });
  }
};

}  // namespace int8
