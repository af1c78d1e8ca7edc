// Rows that are sorted into groups, as a mixture of experts sorts its tokens, and the tiles that they are cut into.
#pragma once

namespace pk {

// Rows before the first offset or after the last have the group -1.
struct GroupTile { int group, row, rows; };

// Tile number `slot`, or one with no rows if there are not so many. There are at most total / tile_rows + groups + 2.
// Offsets are not trusted: each is clamped, and one below an earlier one counts as that. A whole wave calls this.
template <class Offset>
PK_DEVICE GroupTile group_tile(const Tensor<const Offset, 1>& offsets, int total, int tile_rows, int slot) {
  const int count = offsets.size[0], lane = lane_index();
  const auto scan = [&](int value, auto op) {
    PK_UNROLL for (int span = 1; span < wave_size; span *= 2) {
      const int earlier = shuffle(value, max(lane - span, 0));
      if (lane >= span) value = op(value, earlier);
    }
    return value;
  };
  const auto offset_at = [&](int n) { return n < count ? int(clamp<Offset>(*offsets.at(n), 0, total)) : total; };

  int done = 0, next = offset_at(lane);
  PK_ROLLED for (int first = 0; first <= count; first += wave_size) {
    const int end = scan(max(next, done), Max{}), before = shuffle(end, max(lane - 1, 0));
    next = offset_at(first + wave_size + lane);
    const int begin = lane == 0 ? done : before, tiles = ceil_div(end - begin, tile_rows), so_far = scan(tiles, Add{});
    const int owner = wave_reduce(int(so_far <= slot), Add{});
    if (owner < wave_size) {
      const int row = shuffle(begin + min(max(slot - so_far + tiles, 0), tiles) * tile_rows, owner);
      return {first + owner < count ? first + owner - 1 : -1, row, min(shuffle(end, owner) - row, tile_rows)};
    }
    slot -= shuffle(so_far, wave_size - 1), done = shuffle(end, wave_size - 1);
  }
  return {-1, 0, 0};
}

// For rows that are in no group. The block's first Threads threads fill the view's first `cols` columns.
template <int Threads, class T> PK_DEVICE void write_zeros(const View<T>& to, int cols) {
  cols = min(cols, to.cols);
  PK_ROLLED for (int row = 0; row < to.rows; ++row)
    PK_ROLLED for (int col = thread_index(); col < cols; col += Threads) *to.at(row, col) = T(0.0f);
}

}  // namespace pk
