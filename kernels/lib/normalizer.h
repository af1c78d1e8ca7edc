// The end of one row's softmax.
#pragma once

namespace pk {

struct Normalizer {
  float factor;    // what its weights are multiplied by
  float lse;
  float residual;  // what rounding took from lse: all of log(row_sum), beside a huge score

  // `sink` joins the denominator only. Minus infinity is no sink.
  static PK_DEVICE Normalizer of(float row_max, float row_sum, float sink = -infinity()) {
    float scale = 1.0f;
    if (sink != -infinity()) {
      const float highest = max(row_max, sink);
      scale = exp(row_max - highest), row_sum = row_sum * scale + exp(sink - highest), row_max = highest;
    }
    const float log_sum = log(row_sum), lse = row_max + log_sum;
    const float factor = scale * reciprocal(row_sum), residual = (row_max - lse) + log_sum;
    const bool is_empty = row_sum == 0.0f;  // without a branch, the work for several rows interleaves
    return {is_empty ? 0.0f : factor, is_empty ? -infinity() : lse, is_empty ? 0.0f : residual};
  }
};

}  // namespace pk
