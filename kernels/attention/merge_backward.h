// The gradient of a merge. With w a part's weight and a = d out . its out:
//   d its out = w d out,   d its lse = w (d lse + a - the weighted mean of a).
//
// Config: Element; log2_lanes, of the lanes that share a row, at most a wave; width, as in merge.h.
#pragma once
#include "attention/merge_place.h"
#include "lib/compensated_sum.h"
#include "lib/short_run.h"

namespace attention {

template <class C> struct MergeBackward {
  using Element = typename C::Element;
  using Shared = pk::NoShared;
  static constexpr int threads = 128, resident = 1;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const Element, 5> outs;  // [B, H, T, parts, D]
      pk::Tensor<const float, 4> lses;    // [B, H, T, parts]
      pk::Tensor<const Element, 4> out_gradient;
      pk::Tensor<const float, 3> lse_gradient;
      pk::Tensor<Element, 5> outs_gradient;
      pk::Tensor<float, 4> lses_gradient;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    constexpr int lanes = 1 << C::log2_lanes;
    const auto place = MergePlace::among(args.lse_gradient, C::log2_lanes, threads);
    const int parts = args.lses.size[3], cols = place.is_spare ? 0 : args.outs.size[4];
    const bool leads = place.lane == 0 && !place.is_spare;
    const auto lse = [&](int part) { return *place.in(args.lses, part); };
    const auto lse_gradient = [&](int part) -> float& { return *place.in(args.lses_gradient, part); };

    float top = -pk::infinity();
    PK_ROLLED for (int part = 0; part < parts; ++part) top = pk::max(top, lse(part));
    const auto unshared = [&](int part) {
      return lse(part) == -pk::infinity() ? 0.0f : pk::exp_of_difference(lse(part), top);
    };
    pk::CompensatedSum<true> shares = {};
    PK_ROLLED for (int part = place.lane; part < parts; part += lanes) shares.add(unshared(part));
    const float total = shares.over_lanes(lanes);
    const auto weight = [&](int part) { return total == 0.0f ? 0.0f : unshared(part) / total; };

    PK_ROLLED for (int part = 0; part < parts; ++part) {
      const float w = weight(part);
      pk::CompensatedSum<sizeof(Element) == 4> dot = {};
      PK_ROLLED for (int col = place.lane * C::width; col < cols; col += lanes * C::width) {
        float gradient[C::width], out[C::width];
        pk::load_run<C::width>(gradient, place.in(args.out_gradient, col));
        pk::load_run<C::width>(out, place.in(args.outs, part, col));
        if (w != 0.0f) PK_UNROLL for (int i = 0; i < C::width; ++i) dot.add(gradient[i], out[i]);
        PK_UNROLL for (float& x : gradient) x *= w;
        pk::store_run<C::width>(place.in(args.outs_gradient, part, col), gradient);
      }
      const float agreement = dot.over_lanes(lanes);
      if (leads) lse_gradient(part) = agreement;
    }
    if (!leads) return;

    // A heavy part nearly cancels the mean, so a second round takes out what the weights' rounding left of it.
    PK_ROLLED for (int round = 0; round < 2; ++round) {
      pk::CompensatedSum<true> mean = {};
      PK_ROLLED for (int part = 0; part < parts; ++part) mean.add(weight(part), lse_gradient(part));
      PK_ROLLED for (int part = 0; part < parts; ++part) lse_gradient(part) -= mean.value();
    }
    PK_ROLLED for (int part = 0; part < parts; ++part)
      lse_gradient(part) = weight(part) * (lse_gradient(part) + *place.in(args.lse_gradient));
  }
};

}  // namespace attention
