// A softmax over rows that arrive a tile at a time.
#pragma once
#include "lib/normalizer.h"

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

}  // namespace pk
