// Sorts a mask's tiles into hidden, clear and mixed. A block takes one tile, over a group of heads.
//
// Config: MaskElement.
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
      pk::Tensor<pk::uint8, 4> states;         // [B, H / group, query tiles, key tiles]
      int group, queries, keys;                // in one tile; keys are at most the block's threads
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    int of_wave[waves];
  };

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    int tile[4];
    pk::uint32 rest = pk::block_index();
    PK_UNROLL for (int dim = 3; dim >= 0; --dim)
      tile[dim] = rest % args.states.size[dim], rest /= args.states.size[dim];

    const int key = tile[3] * args.keys + pk::thread_index() % args.keys, step = threads / args.keys;
    const int end = pk::min<int>((tile[2] + 1) * args.queries, args.mask.size[2]);
    const bool has_key = key < args.mask.size[3] && pk::thread_index() < step * args.keys;
    int state = 0;
    for (int head = tile[1] * args.group; head < (tile[1] + 1) * args.group && has_key; ++head)
      for (int query = tile[2] * args.queries + pk::thread_index() / args.keys; query < end; query += step) {
        const float entry = float(*args.mask.at(tile[0], head, query, key));
        if (pk::is_same<MaskElement, bool>) state |= entry != 0.0f ? shows_a_key : changes_a_score;
        else state |= (entry != -pk::infinity() ? shows_a_key : 0) | (entry != 0.0f ? changes_a_score : 0);
      }

    state = pk::wave_reduce(state, [](int a, int b) { return a | b; });
    if (pk::lane_index() == 0) shared.of_wave[pk::thread_index() / pk::wave_size] = state;
    pk::sync_block();
    if (pk::thread_index() != 0) return;
    PK_UNROLL for (int other : shared.of_wave) state |= other;
    *args.states.at(tile[0], tile[1], tile[2], tile[3]) = state;
  }
};

}  // namespace attention
