// What the backward pass keeps for each query, a tile of queries at a time.
//
// Config: lone_keys, if sees_lone_keys() is worth asking.
#pragma once
#include "attention/scoring.h"

namespace attention {

enum Statistic {
  offset_row,    // minus the lse, in powers of two unless scale_first
  delta_row,     // the sum of weight x its gradient, less the lse's gradient
  residual_row,  // what rounding took from the lse, if that is kept
};
template <class C> constexpr int statistic_rows = C::keeps_residual ? 3 : 2;

// Whether none of its queries sees two keys. dP and delta then cancel, and are left out so that they do so exactly.
template <class C> PK_DEVICE bool sees_lone_keys(const Sequences<C>& sequences, const Sequence<C>& sequence) {
  const Span seen = sequences.keys_seen(sequence, 0, sequence.queries - 1);
  return C::lone_keys && (seen.end - seen.begin <= 1 || (C::window && sequences.left + sequences.right == 0));
}

}  // namespace attention
