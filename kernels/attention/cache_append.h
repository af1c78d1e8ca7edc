// Writes new keys and values into a cache, and rotates the keys on the way. A block takes one token.
//
// Config: Element, Angle; interleaved; and that of cache_place.h.
#pragma once
#include "attention/cache_place.h"
#include "attention/rotary.h"

namespace attention {

template <class C> struct CacheAppend {
  using Element = typename C::Element;
  using Angle = typename C::Angle;
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 1;
  using Runs = RotaryRuns<1, C::interleaved>;

  struct Args {
    PK_FIELDS(
      pk::Tensor<Element, 4> k_cache, v_cache;  // [pages, page size, Hkv, D]; a dense one has a page to a sequence
      pk::Tensor<const Element, 4> k, v;        // [B, T, Hkv, D]
      pk::Tensor<const Angle, 2> cos, sin;      // [P, R / 2]; optional
      CacheIndex<C> index;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const auto [batch, token, position, page, row, exists] = args.index.place(args.k_cache, args.k.size[1]);
    if (!exists) return;

    const pk::uint32 heads = args.k.size[2];
    const pk::uint32 key_size = args.k.size[3], value_size = args.v.size[3], per_head = (key_size + 1) / 2;
    for (pk::uint32 item = pk::thread_index(); item < heads * per_head; item += threads) {
      const pk::uint32 head = item / per_head, pair = item % per_head;
      const auto [rotates, first, second] = Runs(pair, args.cos.size[1]);
      Element a = *args.k.at(batch, token, head, first);
      Element b = *args.k.at(batch, token, head, pk::min(second, key_size - 1));
      if (rotates) {
        float values[2] = {float(a), float(b)};
        if (position >= args.cos.size[0]) values[0] = values[1] = pk::not_a_number();
        else Runs::rotate(values, 0, float(*args.cos.at(position, pair)), float(*args.sin.at(position, pair)));
        a = Element(values[0]), b = Element(values[1]);
      }
      *args.k_cache.at(page, row, head, first) = a;
      if (second < key_size) *args.k_cache.at(page, row, head, second) = b;
    }
    for (pk::uint32 item = pk::thread_index(); item < heads * value_size; item += threads) {
      const pk::uint32 head = item / value_size, feature = item % value_size;
      *args.v_cache.at(page, row, head, feature) = *args.v.at(batch, token, head, feature);
    }
  }
};

}  // namespace attention
