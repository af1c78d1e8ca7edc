// Softmax and log-softmax. The first input is x, and the second, if any, the mask.
//
// Config: that of causal.h, and of sweep.h or, if in_strips, of strip.h; log; scaled.
#pragma once
#include "softmax/causal.h"
#include "softmax/strip.h"
#include "softmax/sweep.h"

namespace softmax {

template <class C> struct Softmax {
  struct Args {
    PK_FIELDS(float scale;)
  };

  static constexpr bool exponentiates = true, sums = false, writes = true, hides = C::causal;
  static constexpr bool adds_mask = C::has_second && !pk::is_same<typename C::Second, bool>;
  Span visible;
  float scale, row_max, normalizer;

  PK_DEVICE Softmax(const Args& args, const Rows<C>& rows, const Place<C>& place)
      : visible(visible_part(rows, place)), scale(args.scale) {}

  static PK_DEVICE bool is_hidden(float mask) { return C::has_second && mask == (adds_mask ? -pk::infinity() : 0.0f); }

  PK_DEVICE float score(float x, float mask) const {
    if (!pk::is_same<typename C::First, typename C::Output>) x = float(pk::convert<typename C::Output>(x));
    // A plain product could be fused into what follows, and so round differently in the two passes.
    if (C::scaled || adds_mask) x = pk::fma(x, scale, adds_mask ? mask : 0.0f);
    return is_hidden(mask) ? -pk::infinity() : x;
  }

  PK_DEVICE void finish(const Summary<C>& summary, const Place<C>&) {
    row_max = summary.row_max;
    normalizer = C::log ? pk::log(summary.row_sum) : pk::reciprocal(summary.row_sum);
  }

  PK_DEVICE float result(float x, float mask, int) const {
    if (C::log) return (score(x, mask) - row_max) - normalizer;
    const float weight = exp_below<typename C::Output>(score(x, mask), row_max) * normalizer;
    return is_hidden(mask) ? 0.0f : weight;
  }
};

template <class C>
using Forward = pk::Select<C::in_strips, Strip<C, Softmax<C>>, Sweep<C, Softmax<C>>>;

}  // namespace softmax
