// Lists the tiles that a mask leaves visible, in the form that Route reads. A thread takes one row of tiles.
#include <portakern.h>

#include "attention/tile_state.h"

struct Args {
  pk::Tensor<const pk::uint8, 4> states;  // [B, H, kept tiles, passed tiles]
  pk::Tensor<int, 4> lists;               // [B, H, kept tiles, 2 x passed tiles + 1]
  pk::int64 rows;
};

PK_KERNEL(attention_mask_lists, Args, pk::NoShared, 128, 1) {
  const pk::int64 row = pk::int64(pk::block_index()) * pk::block_size() + pk::thread_index();
  if (row >= args.rows) return;
  const pk::uint8* states = args.states.at_flat<3>(row);
  int* list = args.lists.at_flat<3>(row);
  int listed = 0;
  list[0] = 0;
  for (int tile = 0; tile < args.states.size[3]; ++tile) {
    const int state = states[tile * args.states.stride[3]];
    if (state & shows_a_key) list[2 * listed++ + 1] = 2 * tile + ((state & changes_a_score) != 0);
    list[2 * tile + 2] = listed;
  }
}
