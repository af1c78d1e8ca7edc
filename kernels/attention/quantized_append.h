// Writes new keys and values into an 8-bit cache. A wave takes one head's key or value.
//
// Config: Element; is_fp8, or else int8; finds_key_scales and finds_value_scales, or else those are read;
// and that of cache_place.h.
#pragma once
#include "attention/cache_place.h"
#include "lib/float8.h"

namespace attention {

template <class C> struct QuantizedAppend {
  using Shared = pk::NoShared;
  using Tokens = pk::Tensor<const typename C::Element, 4>;
  static constexpr int threads = 256, resident = 1;
  static constexpr float largest = C::is_fp8 ? pk::float8::largest : 127.0f;

  struct Args {
    PK_FIELDS(
      pk::Tensor<pk::int8, 4> k_cache, v_cache;  // [pages, page size, Hkv, D]; a dense one has a page to a sequence
      pk::Tensor<float, 3> k_scale, v_scale;     // [pages, page size, Hkv]; a missing one is 1
      Tokens k, v;                               // [B, T, Hkv, D]; v may be missing
      CacheIndex<C> index;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE pk::int8 rounded(float x) {
    if (C::is_fp8) return pk::int8(pk::float8::from(x));
    return x != x ? 0 : pk::int8(rintf(pk::clamp(x, -largest, largest)));
  }

  template <bool FindsScale>
  static PK_DEVICE void append(const pk::Tensor<pk::int8, 4>& cache, const pk::Tensor<float, 3>& scales,
                               const Tokens& tokens, CachePlace at, int head) {
    const auto element = [&](int n) { return float(*tokens.at(at.batch, at.token, head, n)); };
    float scale = 1.0f;
    if constexpr (FindsScale) {
      pk::uint32 absmax = 0;  // as bits, which put a NaN above all numbers, so that it stays in the scale
      for (int n = pk::lane_index(); n < tokens.size[3]; n += pk::wave_size)
        absmax = pk::max(absmax, pk::bit_cast<pk::uint32>(pk::abs(element(n))));
      scale = pk::bit_cast<float>(pk::wave_reduce(absmax, pk::Max{})) / largest;
      if (pk::lane_index() == 0) *scales.at(at.page, at.row, head) = scale;
    } else if (scales.data) {
      scale = *scales.at(at.page, at.row, head);
    }
    for (int n = pk::lane_index(); n < tokens.size[3]; n += pk::wave_size)
      *cache.at(at.page, at.row, head, n) = rounded(scale == 0.0f ? 0.0f : element(n) / scale);
  }

  // The grid's second axis shares out the heads.
  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    constexpr int waves = threads / pk::wave_size;
    const CachePlace at = args.index.place(args.k_cache, args.k.size[1]);
    if (!at.exists) return;
    const int heads = args.k.size[2], rows = heads + args.v.size[2];
    for (int row = pk::block_index(1) * waves + pk::wave_index(); row < rows; row += pk::block_count(1) * waves) {
      if (row < heads) append<C::finds_key_scales>(args.k_cache, args.k_scale, args.k, at, row);
      else append<C::finds_value_scales>(args.v_cache, args.v_scale, args.v, at, row - heads);
    }
  }
};

}  // namespace attention
