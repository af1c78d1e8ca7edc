// What the backward pass needs to know of each query, kept a tile of queries at a time.
#pragma once
#include "attention/scoring.h"

enum Statistic {
  offset_row,    // minus the lse, in powers of two unless SCALE_FIRST
  delta_row,     // the sum of weight x its gradient, less the lse's gradient
  residual_row,  // what rounding took from the lse, if that is kept
};
constexpr int statistic_rows = keeps_residual ? 3 : 2;
