// Each row's cross-entropy, from one reading of the logits. An ignored row is not read.
//
// Config: that of sweep.h and labels.h; smoothed.
#pragma once
#include "softmax/labels.h"
#include "softmax/sweep.h"

namespace softmax {

template <class C> struct RowLoss {
  struct Args {
    PK_FIELDS(
      Labels<C> labels;
      float *losses, *counts;
      pk::Tensor<float, 2> statistics;  // [N, 2]: the highest logit, and the sum of exp(logit - that)
    )
  };

  static constexpr bool exponentiates = true, sums = C::smoothed, writes = false, hides = true;
  const Args& args;
  const int classes;
  Label label;
  Span visible;
  float chosen, pivot;  // logits are summed as distances from the pivot, so that a common offset costs no precision

  PK_DEVICE RowLoss(const Args& args, const Rows<C>& rows, const Place<C>& place)
      : args(args), classes(rows.size()), label(args.labels, place, classes), visible{0, label.counts ? classes : 0} {
    chosen = label.is_known ? float(*rows.first.at(place.row, label.col)) : pk::not_a_number();
    pivot = pk::abs(chosen) < pk::infinity() ? chosen : 0.0f;
  }

  PK_DEVICE float score(float logit, float) const { return logit; }
  PK_DEVICE float term(float logit, float) const { return logit - pivot; }

  PK_DEVICE void finish(const Summary<C>& summary, const Place<C>& place) const {
    if (!place.leads()) return;
    const float smoothing = args.labels.smoothing, confidence = args.labels.confidence;
    float gap = summary.row_max - chosen;
    if (C::smoothed) gap = confidence * gap + smoothing * (summary.row_max - pivot - summary.terms / classes);
    args.losses[place.row] = label.counts ? pk::fma(pk::log2(summary.row_sum), pk::ln_2, gap) : 0.0f;
    args.counts[place.row] = label.counts;
    *args.statistics.at(place.row, 0) = summary.row_max;
    *args.statistics.at(place.row, 1) = summary.row_sum;
  }
};

template <class C> using Loss = Sweep<C, RowLoss<C>>;

}  // namespace softmax
