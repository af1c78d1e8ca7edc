// Cross-entropy's targets, which were never checked.
//
// Config: Target, their type.
#pragma once
#include "softmax/row.h"

namespace softmax {

template <class C> struct Labels {
  PK_FIELDS(
    pk::Tensor<const typename C::Target, 1> targets;
    pk::int64 ignored;
    float smoothing, confidence;  // which is 1 - smoothing, from before that was rounded
  )
};

struct Label {
  int col;
  bool counts, is_known;

  template <class C> PK_DEVICE Label(const Labels<C>& labels, const Place<C>& place, int classes) {
    const pk::int64 target = *labels.targets.at(place.row);
    counts = target != labels.ignored;
    is_known = target >= 0 && target < classes;
    col = is_known ? int(target) : 0;
  }
};

}  // namespace softmax
