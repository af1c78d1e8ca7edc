// What attention's options do to a score, in the forward and the backward pass alike.
//
// Config: softcap, alibi, dropout; mask and its type MaskElement; spans and their type SpanBound;
// mask_lists, if hidden tiles were listed;
// scale_first, if scores are scaled and rescored before the softmax, which otherwise folds the scale into its exp2;
// keeps_residual, if the backward pass needs what rounding took from the lse.
#pragma once
#include "attention/sequences.h"

namespace attention {

struct Pair {
  int head, query, key;
};

// Of an additive mask. What it hides may be a NaN.
PK_DEVICE float with_entry(float score, float entry) { return entry == -pk::infinity() ? entry : score + entry; }

template <class C> struct Scoring {
  using MaskElement = typename C::MaskElement;

  PK_FIELDS(
    pk::Tensor<const MaskElement, 4> mask;  // [B, H, Tq, Tk]
    pk::Tensor<const typename C::SpanBound, 3> key_spans;  // [B, Tq, 2]
    pk::Tensor<const float, 2> slopes;      // [sequences, H]
    pk::Tensor<const pk::int64, 1> seed;
    float scale, softcap, scale_over_softcap;
    float kept_scale;  // what dropout multiplies the survivors by
    pk::uint32 drop_below;
  )

  // Also gives the derivative of the cap.
  PK_DEVICE float rescored(float product, const Sequence<C>& sequence, Pair pair, float& slope_of_cap) const {
    float score = product * scale;
    if (C::softcap) {
      const float t = pk::tanh(product * scale_over_softcap);
      score = softcap * t, slope_of_cap = pk::fma(-t, t, 1.0f);
    }
    if (C::alibi)
      score -= *slopes.at(sequence.number, pair.head) * pk::abs(float(pair.query + sequence.shift - pair.key));
    return score;
  }

  PK_DEVICE float masked(float score, const Sequence<C>& sequence, Pair pair) const {
    const int query = pk::min(pair.query, sequence.queries - 1), key = pk::min(pair.key, sequence.keys - 1);
    if constexpr (C::spans) {
      const auto begin = *key_spans.at(sequence.number, query, 0), end = *key_spans.at(sequence.number, query, 1);
      if (key < begin || key >= end) return -pk::infinity();
    }
    if (!C::mask) return score;
    const float entry = float(*mask.at(sequence.number, pair.head, query, key));
    if constexpr (pk::is_same<MaskElement, bool>) return entry != 0.0f ? score : -pk::infinity();
    else return with_entry(score, entry);
  }
};

// Whether a weight survives is a hash of the seed and its place, so it is the same in every lane layout.
// portakern/reference/dropout.py has the same function.
class Dropout {
 public:
  template <class C>
  PK_DEVICE Dropout(const Scoring<C>& scoring, const Sequence<C>& sequence) : drop_below_(scoring.drop_below) {
    if (!C::dropout) return;
    query_key_ = mix(pk::uint32(*scoring.seed.at(0)) + sequence.number);
    key_key_ = mix(pk::uint32(*scoring.seed.at(1)) + sequence.number);
  }

  // The product of a query's and a key's random odd numbers is one too, and independent along a row and a column.
  PK_DEVICE bool keeps(Pair pair) const {
    const pk::uint32 of_query = mix(mix(query_key_ + pair.head) ^ pair.query) | 1;
    return of_query * (mix(mix(key_key_ + pair.head) ^ pair.key) | 1) >= drop_below_;
  }

 private:
  // MurmurHash3's finaliser, by Austin Appleby; public domain.
  static PK_DEVICE pk::uint32 mix(pk::uint32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

  pk::uint32 drop_below_, query_key_ = 0, key_key_ = 0;
};

struct VisibleTile {
  int number;
  bool reads_mask;
};

// The tiles that one job passes. With a mask, those that it hides altogether are left out: see mask_lists.h.
template <class C> struct TileRange {
  int first, count;  // as places in the list, or without one as tile numbers

  // list[2 t] counts the listed tiles before tile t. list[2 n + 1] is twice the n-th, plus one if it reads the mask.
  static PK_DEVICE TileRange over(Span rows, int tile_rows, const int* list) {
    if (rows.end <= rows.begin) return {0, 0};
    const int first = rows.begin / tile_rows, end = pk::ceil_div(rows.end, tile_rows);
    return C::mask_lists ? TileRange{list[2 * first], list[2 * end] - list[2 * first]} : TileRange{first, end - first};
  }

  PK_DEVICE VisibleTile at(int n, const int* list) const {
    if (!C::mask_lists) return {first + n, C::mask || C::spans};
    const int entry = list[2 * (first + n) + 1];
    return {entry / 2, entry % 2 != 0};
  }
};

}  // namespace attention
