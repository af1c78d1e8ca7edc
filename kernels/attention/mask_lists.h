// Lists the tiles that a mask leaves visible, in the form that TileRange reads. A thread takes one row of tiles.
#pragma once
#include "attention/tile_state.h"

namespace attention {

template <class C> struct MaskLists {
  using Shared = pk::NoShared;
  static constexpr int threads = 128, resident = 1;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const pk::uint8, 4> states;  // [B, H, kept tiles, passed tiles]
      pk::Tensor<int, 4> lists;               // [B, H, kept tiles, 2 x passed tiles + 1]
      pk::int64 rows;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const pk::int64 row = pk::int64(pk::block_index()) * pk::block_size() + pk::thread_index();
    if (row >= args.rows) return;
    const pk::uint8* states = args.states.template at_flat<3>(row);
    int* list = args.lists.template at_flat<3>(row);
    int listed = 0;
    list[0] = 0;
    for (int tile = 0; tile < args.states.size[3]; ++tile) {
      const int state = states[tile * args.states.stride[3]];
      if (state & shows_a_key) list[2 * listed++ + 1] = 2 * tile + ((state & changes_a_score) != 0);
      list[2 * tile + 2] = listed;
    }
  }
};

}  // namespace attention
