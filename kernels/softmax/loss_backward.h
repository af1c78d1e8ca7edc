// Cross-entropy's gradient, from the logits and the two numbers that the forward pass kept for each row.
//
// Config: that of sweep.h and labels.h.
#pragma once
#include "softmax/labels.h"
#include "softmax/sweep.h"

namespace softmax {

template <class C> struct LossGradient {
  struct Args {
    PK_FIELDS(
      Labels<C> labels;
      pk::Tensor<const float, 2> statistics;
      pk::Tensor<const float, 1> upstream;  // for each row
      const float* count;                   // of the rows in a mean; else null
    )
  };

  static constexpr bool exponentiates = false, sums = false, writes = true, hides = true;
  Label label;
  Span visible;
  float row_max, inverse_sum, weight, for_all, for_target;

  PK_DEVICE LossGradient(const Args& args, const Rows<C>& rows, const Place<C>& place)
      : label(args.labels, place, rows.size()), visible{0, label.counts ? rows.size() : 0} {
    row_max = *args.statistics.at(place.row, 0);
    inverse_sum = pk::reciprocal(*args.statistics.at(place.row, 1));
    weight = *args.upstream.at(place.row) * (args.count ? pk::reciprocal(*args.count) : 1.0f);
    if (!label.is_known) weight = pk::not_a_number();
    for_all = args.labels.smoothing * pk::reciprocal(float(rows.size()));
    for_target = for_all + args.labels.confidence;
  }

  PK_DEVICE void finish(const Summary<C>&, const Place<C>&) const {}

  PK_DEVICE float result(float logit, float, int col) const {
    const float power = exp_below<typename C::Output>(logit, row_max);
    return pk::fma(power, inverse_sum, col == label.col ? -for_target : -for_all) * weight;
  }
};

template <class C> using LossBackward = Sweep<C, LossGradient<C>>;

}  // namespace softmax
