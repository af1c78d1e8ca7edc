// How Hopper's producer wave loads one tile: by TMA, and with cp.async where TMA cannot.
#pragma once

namespace pk::detail {

// TMA fills with zeros only past a tensor's edge, so rows that an earlier end cuts are copied by hand.
template <class Tile, class ViewType>
PK_DEVICE void copy_by_hand(Tile& to, const ViewType& from, int first_row, int rows) {
  constexpr int width = vector_size<typename Tile::Element>, per_row = Tile::cols / width;
  const uint32 lane = thread_index() % wave_size, filled = clamp(from.rows - first_row, 0, rows) * per_row;
  PK_ROLLED for (uint32 i = lane; i < filled; i += wave_size) {
    const int row = first_row + i / per_row, col = i % per_row * width;
    Copier::start_or_zero(to.at(row, col), from.at(row, col), col < from.cols);
  }
  Copier::commit();
  PK_ROLLED for (uint32 i = filled + lane; i < rows * per_row; i += wave_size)
    store_vector(to.at(first_row + i / per_row, i % per_row * width), Vector<typename Tile::Element, width>{});
  Copier::wait<0>();
  isa::fence_async_proxy();
  sync_wave();
}

// One run of rows, to that row of the tile.
template <class Tile, class SourceType, int Rank>
PK_DEVICE void copy_boxes(Tile& to, int row, const SourceType& source, Corner<Rank> from, isa::Mbarrier& landed) {
  int at[Rank] = {from.col(), from.row()};
  // The tensor map has a single entry along a broadcast dimension.
  PK_UNROLL for (int dim = 0; dim < Rank - 2; ++dim)
    at[Rank - 1 - dim] = source.tensor.stride[dim] == 0 ? 0 : from.index[dim];
  PK_UNROLL for (int col = 0; col < Tile::cols; col += Tile::panel_cols, at[0] += Tile::panel_cols)
    isa::tma_load(to.at(row, col), &source.map, at, landed);
}

// `landed` then expects what is still on its way.
template <class Tile, class WalkType>
PK_DEVICE void copy_tile(Tile& to, const WalkType& walk, int step, isa::Mbarrier& landed) {
  static_assert(is_same<Tile, typename WalkType::Tile>, "this Source feeds rings of another tile type");
  static_assert(Tile::rows <= 256, "a tile has at most 256 rows");
  constexpr int run = Plain<decltype(*walk.source)>::run, row_bytes = Tile::cols * sizeof(typename Tile::Element);
  const int lane = thread_index() % wave_size, source_rows = walk.source->size(WalkType::rank - 2);
  auto from = walk.corner_of(step);
  const int rows = walk.end_row - from.row();

  if constexpr (!WalkType::gathers) {
    static_assert(run == Tile::rows, "only a gathered walk loads from a Source with short runs");
    if constexpr (WalkType::may_end_early)
      if (walk.end_row < source_rows && rows < Tile::rows) return copy_by_hand(to, walk.view(step), 0, Tile::rows);
    if (isa::is_elected()) {
      landed.expect(Tile::rows * row_bytes);
      copy_boxes(to, 0, *walk.source, from, landed);
    }
  } else if constexpr (run % 16 != 0) {
    copy_by_hand(to, walk.view(step), 0, Tile::rows);
  } else {
    const int cut = rows > 0 && rows < Tile::rows && rows % run ? rows / run * run : -1, row = lane * run;
    if (cut >= 0) copy_by_hand(to, walk.view(step), cut, run);
    if (lane == 0) landed.expect((cut < 0 ? Tile::rows : Tile::rows - run) * row_bytes);
    sync_wave();
    if (row < Tile::rows && row != cut) {
      from.row() += row;
      from = walk.gather(from);
      if (row >= rows) from.row() = source_rows;
      copy_boxes(to, row, *walk.source, from, landed);
    }
  }
}

}  // namespace pk::detail
