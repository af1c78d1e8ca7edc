// The gradient of softmax and log-softmax. The first input is their result y, and the second its gradient.
//
// Config: that of causal.h, and of sweep.h or, if in_strips, of strip.h; log; masked.
#pragma once
#include "softmax/causal.h"
#include "softmax/strip.h"
#include "softmax/sweep.h"

namespace softmax {

template <class C> struct SoftmaxGradient {
  struct Args {
    PK_FIELDS(float scale;)
  };

  static constexpr bool exponentiates = false, sums = true, writes = true, hides = C::causal;
  Span visible;
  float scale, sum;

  PK_DEVICE SoftmaxGradient(const Args& args, const Rows<C>& rows, const Place<C>& place)
      : visible(visible_part(rows, place)), scale(args.scale) {}

  // A hidden entry takes no part, even if a later log(0) made its gradient infinite.
  static PK_DEVICE bool is_hidden(float y) { return C::masked && y == 0.0f; }

  PK_DEVICE float term(float y, float dy) const { return C::log ? dy : is_hidden(y) ? 0.0f : y * dy; }
  PK_DEVICE void finish(const Summary<C>& summary, const Place<C>&) { sum = summary.terms; }

  PK_DEVICE float result(float y, float dy, int) const {
    if (C::log) return dy - (sizeof(typename C::First) == 4 ? pk::exp(y) : quick_exp_below(y, 0.0f)) * sum;
    return is_hidden(y) ? 0.0f : y * (dy - sum) * scale;
  }
};

template <class C>
using Backward = pk::Select<C::in_strips, Strip<C, SoftmaxGradient<C>>, Sweep<C, SoftmaxGradient<C>>>;

}  // namespace softmax
