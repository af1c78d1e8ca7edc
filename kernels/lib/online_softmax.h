// A softmax over rows that arrive a tile at a time.
#pragma once

namespace pk {

// If Lazy, row_max stays put until a weight would pass 2^8, so that few steps have sums to rescale.
template <class TeamType, int Rows, bool Lazy = false> struct OnlineSoftmax {
  using PerRow = PerRowOf<TeamType, Rows>;

  float to_log2;                // what turns a score into a power of two
  bool exact;                   // whether an error of 2^-16 in a weight would show
  PerRow row_max{-infinity()};  // the highest score so far
  PerRow row_sum;               // this lane's share of the weights so far
  PerRow scores_scale;          // what the last update() did to earlier weights

  // Turns scores into weights.
  template <class Scores> PK_DEVICE void update(TeamType& team, Scores& scores) {
    PerRow highest = row_max, offset;
    team.for_each(scores, [&](float s, Position at) { highest[at] = max(highest[at], s); });
    team.reduce_rows(highest, Max{});
    bool subtracts = exact;
    team.for_each_row(row_max, [&](Position at) {
      const float before = row_max[at];
      if (Lazy && (highest[at] - before) * to_log2 < 8.0f) highest[at] = before;
      row_max[at] = highest[at];
      if (highest[at] == -infinity()) highest[at] = 0.0f;
      scores_scale[at] = exp2((before - highest[at]) * to_log2);
      row_sum[at] *= scores_scale[at];
      offset[at] = -highest[at] * to_log2;
      subtracts |= abs(offset[at]) > 256.0f;
    });
    if (subtracts) {  // the offset's rounding would show, so spend an instruction on subtracting first
      team.for_each(scores, [&](float& s, Position at) { s -= highest[at]; });
      offset = PerRow();
    }
    team.for_each(scores, [&](float& s, Position at) { row_sum[at] += s = exp2(fma(s, to_log2, offset[at])); });
  }

  // Brings sums that were made with the earlier weights into line with the last update().
  template <class Sums> PK_DEVICE void rescale(TeamType& team, Sums& sums) const {
    bool is_due = !Lazy;
    team.for_each_row(scores_scale, [&](Position at) { is_due |= scores_scale[at] != 1.0f; });
    if (is_due) team.for_each(sums, [&](float& x, Position at) { x *= scores_scale[at]; });
  }
};

// The end of one row's softmax.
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
