// Linear cross-entropy works through its rows a chunk at a time, with those that count first:
//
//   order.h     once: puts the rows in that order
//   gather.h    copies a chunk's rows of x, and works out each one's logit for its target
//   logits.h    x weight^T, summarised and written as terms of the softmax, a tile at a time
//   finish.h    each row's loss; turns the terms into the logits' gradient
//   gradient.h  multiplies that by the weight, and by x. bias_gradient.h sums its columns
//   scale.h     puts x's gradient back in the rows' own order
#pragma once
#include "lib/settle.h"

namespace linear_loss {

struct Chunk {
  PK_FIELDS(
    const int* count;  // of the rows that are not ignored, in all chunks; null where every row counts
    int first, size;
  )

  // How many of its rows count. Only the device knows, so the kernels skip the others themselves.
  PK_DEVICE int live() const { return count ? pk::clamp(*count - first, 0, size) : size; }
};

PK_DEVICE float opaque(float x) { return pk::bit_cast<float>(pk::opaque(pk::bit_cast<pk::uint32>(x))); }

struct Softcap {
  float cap, inverse;

  PK_DEVICE explicit Softcap(float at) : cap(opaque(at)), inverse(1.0f / cap) {}  // takes no registers between jobs
  PK_DEVICE float operator()(float logit) const { return cap * pk::tanh(logit * inverse); }
  PK_DEVICE float slope(float y) const { return pk::max(pk::fma(y * -inverse, y * inverse, 1.0f), 0.0f); }  // at y
};

// What logits.h notes of each row of a tile. The target's own column is left out of all three.
enum Statistic {
  shift,     // no logit is far above it
  exp_sum,   // of exp(logit - shift)
  rise_sum,  // of logit - the target's logit; only for label smoothing
};

}  // namespace linear_loss
