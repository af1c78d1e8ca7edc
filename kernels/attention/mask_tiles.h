// Sorts tiles into hidden, clear and mixed, by a mask and by key spans. A block takes one tile, over a group of heads.
//
// Config: mask and its type MaskElement; spans and their type SpanBound.
#pragma once
#include "attention/tile_state.h"

namespace attention {

template <class C> struct MaskTiles {
  using MaskElement = typename C::MaskElement;
  static constexpr int resident = 1;
  static constexpr int threads = 256, waves = threads / pk::wave_size;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const MaskElement, 4> mask;  // [B, H, Tq, Tk], with broadcast dimensions at size one
      pk::Tensor<const typename C::SpanBound, 3> key_spans;  // [B, Tq, 2]
      pk::Tensor<pk::uint8, 4> states;                       // [B, H / group, query tiles, key tiles]
      int group, queries, keys;                              // in one tile; keys are at most the block's threads
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    int of_wave[waves];
  };

  // Each is one thread's share.
  static PK_DEVICE int state_of_mask(const Args& args, const int (&tile)[4]) {
    const int first_key = args.mask.size[3] > 1 ? tile[3] * args.keys : 0;
    const int first_query = args.mask.size[2] > 1 ? tile[2] * args.queries : 0;
    const int key = first_key + pk::thread_index() % args.keys, step = threads / args.keys;
    const int end = pk::min<int>(first_query + args.queries, args.mask.size[2]);
    if (key >= args.mask.size[3] || pk::thread_index() >= step * args.keys) return 0;
    int state = 0;
    for (int head = tile[1] * args.group; head < (tile[1] + 1) * args.group; ++head)
      for (int query = first_query + pk::thread_index() / args.keys; query < end; query += step) {
        const float entry = float(*args.mask.at(tile[0], head, query, key));
        if (pk::is_same<MaskElement, bool>) state |= entry != 0.0f ? shows_a_key : changes_a_score;
        else state |= (entry != -pk::infinity() ? shows_a_key : 0) | (entry != 0.0f ? changes_a_score : 0);
      }
    return state;
  }

  static PK_DEVICE int state_of_spans(const Args& args, const int (&tile)[4]) {
    const int first_key = tile[3] * args.keys, end_key = first_key + args.keys;
    const int last = pk::min<int>((tile[2] + 1) * args.queries, args.key_spans.size[1]) - 1;
    int state = 0;
    for (int query = tile[2] * args.queries + pk::thread_index(); query <= last; query += threads) {
      const auto begin = *args.key_spans.at(tile[0], query, 0), end = *args.key_spans.at(tile[0], query, 1);
      if (begin < end && begin < end_key && end > first_key) state |= shows_a_key;
      if (begin > first_key || end < end_key) state |= changes_a_score;
    }
    return state;
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    int tile[4];
    pk::uint32 rest = pk::block_index();
    PK_UNROLL for (int dim = 3; dim >= 0; --dim)
      tile[dim] = rest % args.states.size[dim], rest /= args.states.size[dim];

    int both = C::mask ? state_of_mask(args, tile) : shows_a_key;
    both |= (C::spans ? state_of_spans(args, tile) : shows_a_key) << 2;
    both = pk::wave_reduce(both, [](int a, int b) { return a | b; });
    if (pk::lane_index() == 0) shared.of_wave[pk::thread_index() / pk::wave_size] = both;
    pk::sync_block();
    if (pk::thread_index() != 0) return;
    PK_UNROLL for (int other : shared.of_wave) both |= other;
    const int state = (both & both >> 2 & shows_a_key) | ((both | both >> 2) & changes_a_score);
    *args.states.at(tile[0], tile[1], tile[2], tile[3]) = state;
  }
};

}  // namespace attention
