// What the backward pass needs to know of each query, kept a tile of queries at a time.
#pragma once
#include "attention/scoring.h"

enum Statistic {
  offset_row,    // minus the lse, in powers of two unless SCALE_FIRST
  delta_row,     // the sum of weight x its gradient, less the lse's gradient
  residual_row,  // only with an additive mask
};
constexpr int statistic_rows = adds_mask ? 3 : 2;
