// Sums the gradients that a group's heads have for one row of q or k, and takes the sum back through the normalising.
//
// Config: Element; key_size, which D is padded to.
#pragma once
#include "delta_rule/gates.h"

namespace delta_rule {

template <class C> struct KeyGradients {
  using Element = typename C::Element;
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 1, width = pk::vector_size<Element>;
  static constexpr int sharers = 4, runs = C::key_size / (sharers * width);  // lanes to a row; a lane's vectors

  struct Args {
    PK_FIELDS(
      pk::Tensor<const Element, 5> parts;  // [B, T, Hk, group, D], in whole vectors
      pk::Tensor<const Element, 4> x;      // [B, T, Hk, D], likewise; none if it is not normalised
      pk::Tensor<Element, 4> gradient;
    )
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    const pk::int64 rows = args.parts.size[0] * args.parts.size[1] * args.parts.size[2];
    const pk::int64 wanted = (pk::int64(pk::block_index()) * threads + pk::thread_index()) / sharers;
    const pk::int64 row = pk::min(wanted, rows - 1);
    const auto col = [](int n) { return (n * sharers + pk::thread_index() % sharers) * width; };
    const auto load = [&](const Element* from, int n) {
      return col(n) < args.parts.size[4] ? pk::load_vector<width>(from + col(n)) : pk::Vector<Element, width>{};
    };

    float sum[runs][width] = {};
    const Element* part = args.parts.template at_flat<3>(row);
    PK_ROLLED for (int head = 0; head < args.parts.size[3]; ++head, part += args.parts.stride[3])
      PK_UNROLL for (int n = 0; n < runs; ++n) {
        const auto run = load(part, n);
        PK_UNROLL for (int e = 0; e < width; ++e) sum[n][e] += run.as_float(e);
      }

    if (args.x.data) {  // the parts have the norm factor in them already
      pk::Vector<Element, width> x[runs];
      float squares = 0.0f, along = 0.0f;
      const Element* from = args.x.template at_flat<3>(row);
      PK_UNROLL for (int n = 0; n < runs; ++n) {
        x[n] = load(from, n);
        PK_UNROLL for (int e = 0; e < width; ++e)
          squares += x[n].as_float(e) * x[n].as_float(e), along += x[n].as_float(e) * sum[n][e];
      }
      squares = pk::wave_reduce(squares, pk::Add{}, sharers);
      along = pk::wave_reduce(along, pk::Add{}, sharers) * pk::reciprocal(squares + norm_epsilon);
      const float missing = squares == 0.0f ? pk::reciprocal(pk::sqrt(norm_epsilon)) : 1.0f;
      PK_UNROLL for (int n = 0; n < runs; ++n)
        PK_UNROLL for (int e = 0; e < width; ++e)  // rows of no sequence may hold anything
          sum[n][e] = sum[n][e] == 0.0f && along != along ? 0.0f : (sum[n][e] - along * x[n].as_float(e)) * missing;
    }

    if (wanted >= rows) return;
    const pk::View<Element> to{args.gradient.template at_flat<3>(row), 0, 1, int(args.gradient.size[3])};
    PK_UNROLL for (int n = 0; n < runs; ++n) {
      const auto run = pk::Vector<Element, width>::of([&](int e) { return sum[n][e]; });
      if (to.is_vectorised() && col(n) < to.cols) pk::store_vector(to.at(0, col(n)), run);
      PK_UNROLL for (int e = 0; e < width; ++e)
        if (!to.is_vectorised() && col(n) + e < to.cols) *to.at(0, col(n) + e) = run[e];
    }
  }
};

}  // namespace delta_rule
