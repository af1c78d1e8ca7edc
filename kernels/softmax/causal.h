// What a causal mask leaves of a row, whichever dimension the row runs along.
//
// Config: causal; query_dim and key_dim, the places of those two among the rank dimensions.
#pragma once
#include "softmax/row.h"

namespace softmax {

template <class C> PK_DEVICE Span visible_part(const Rows<C>& rows, const Place<C>& place) {
  const int size = rows.size();
  if (!C::causal) return {0, size};
  const auto index = [&](int dim) { return dim == C::rank - 1 ? 0 : place.index[dim % (C::rank - 1)]; };
  const pk::int64 shift = rows.first.size[C::key_dim] - rows.first.size[C::query_dim];
  const pk::int64 lead = index(C::query_dim) + shift - index(C::key_dim);  // of the query over the key, in column 0
  if (C::key_dim == C::rank - 1) return {0, int(pk::clamp<pk::int64>(lead + 1, 0, size))};
  if (C::query_dim == C::rank - 1) return {int(pk::clamp<pk::int64>(-lead, 0, size)), size};
  return {0, lead >= 0 ? size : 0};
}

}  // namespace softmax
