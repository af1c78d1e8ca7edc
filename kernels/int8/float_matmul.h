// The product of floats with int8 weights, which become floats a tile at a time: out = factor x (w scales)^T + bias.
// With `transposed` it is x (w scales), which is a layer's gradient to its input.
//
// Config: Output, Bias; transposed; LeftRing, WeightRing, and two Buffers for the floats; wave_rows.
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
    return pk::Vector<T, width>::of([&](int e) { return pk::byte_as_float(bytes.word[e / 4], e % 4) * scale; });
  }
};

template <class C> struct FloatMatmul {
  using Team = pk::Team<C::wave_rows>;
  using Left = pk::Factor<typename C::LeftRing>;
  using Decoder = Dequantizer<typename Left::Element>;
  using Right = pk::ConvertedFactor<typename C::WeightRing, typename C::Buffers, Decoder, C::transposed>;
  using Shared = pk::Product<Team, Left, Right>;
  static constexpr int threads = Shared::threads, resident = 1;

  struct Args {
    PK_FIELDS(
      typename Left::Source x;
      typename Right::Source w;                    // [N, K]
      pk::Tensor<const typename C::Bias, 1> bias;  // optional
      pk::Tensor<typename C::Output, 2> out;
      float factor;
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& product) {
    product.run(args.jobs, args.x, args.w, [&](const pk::ProductJob& job, Team& team, auto multiply) {
      const auto sums = multiply();
      team.write(args.out.matrix().from(job.row, job.col), sums, [&](float sum, pk::Position at) {
        if (C::transposed) return sum;
        const int col = pk::min(job.col + at.col, int(args.out.size[1]) - 1);
        return pk::fma(sum, args.factor, args.bias.data ? float(*args.bias.at(col)) : 0.0f);
      });
    });
  }
};

}  // namespace int8
