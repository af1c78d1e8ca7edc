// Tensors that rings load from, and descriptions of which tiles to load. Provisional.
#pragma once

namespace pk {

// An index into a Source. The last two are a row and a column.
template <int Rank> struct Corner {
  int index[Rank];
  PK_DEVICE int& row() { return index[Rank - 2]; }
  PK_DEVICE int& col() { return index[Rank - 1]; }
};

template <class... Index> PK_DEVICE Corner<sizeof...(Index)> corner(Index... index) { return {{int(index)...}}; }

namespace detail {

struct NoGather {};

template <class Map> PK_DEVICE void prefetch_map(const Map& map) {
  if constexpr (Copier::uses_tensor_maps) map.prefetch();
}
template <class Map> PK_DEVICE void prefetch_box(const Map& map, int row, int col) {
  if constexpr (Copier::uses_tensor_maps) map.prefetch_box(row, col);
}

template <int Rank> struct EvenSteps {
  Corner<Rank> first;
  int rows, cols;

  PK_DEVICE Corner<Rank> operator()(int step) const {
    Corner<Rank> at = first;
    at.row() += step * rows, at.col() += step * cols;
    return at;
  }
};

template <class Corners> struct Once : Corners {};
template <class Corners> constexpr bool is_once = false;
template <class Corners> constexpr bool is_once<Once<Corners>> = true;

}  // namespace detail

// `count` tiles of a Source, in the order in which they will be acquired.
// Only one that MayEndEarly needs code for a tile that ends before the Source does.
template <class SourceType, class Corners, class Gather = detail::NoGather, bool MayEndEarly = false> struct Walk {
  using Tile = typename SourceType::Tile;
  static constexpr int rank = SourceType::rank;
  static constexpr bool gathers = !is_same<Gather, detail::NoGather>, is_single = detail::is_once<Corners>;
  static constexpr bool may_end_early = MayEndEarly;

  const SourceType* source;
  int count;
  Corners corner_of;
  int end_row;  // rows from here on load as zero
  Gather gather;

  PK_DEVICE Walk down(int tiles) const { return {source, tiles, {corner_of.first, Tile::rows, 0}, end_row, gather}; }
  PK_DEVICE Walk across(int tiles) const { return {source, tiles, {corner_of.first, 0, Tile::cols}, end_row, gather}; }
  PK_DEVICE Walk<SourceType, Corners, Gather, true> before_row(int row) const {
    return {source, count, corner_of, min(end_row, row), gather};
  }

  // The first tile alone, or none. Knowing that, a pipeline leaves the ring out of the kernel's loop.
  PK_DEVICE Walk<SourceType, detail::Once<Corners>, Gather, MayEndEarly> once(bool wanted) const {
    return {source, wanted, {corner_of}, end_row, gather};
  }

  // Walks a matrix of `rows` rows that lie scattered: where(Corner) gives the place of a row in the Source.
  // It may be asked about rows past the end. The Source's Run says how many rows stay together.
  template <class F> PK_DEVICE Walk<SourceType, Corners, F> gathered(int rows, F where) const {
    return {source, count, corner_of, rows, where};
  }

  // The matrix from that tile's corner on.
  PK_DEVICE auto view(int step) const {
    Corner<rank> at = corner_of(step);
    const int rows = end_row - at.row(), cols = source->size(rank - 1) - at.col();
    if constexpr (gathers) {
      const auto row_at = [at, source = source, gather = gather](int row) {
        Corner<rank> logical = at;
        logical.row() += row;
        return source->at(gather(logical));
      };
      return GatheredView<Plain<decltype(row_at)>>{row_at, 0, 0, rows, cols, true};
    } else {
      return View<const typename Tile::Element>{source->at(at), source->tensor.stride[rank - 2], rows, cols};
    }
  }
};

// A kernel argument from which rings of SharedTileType load. Its last two dimensions are rows and columns,
// and each row must be made of whole, aligned 16-byte vectors.
// A gathered walk keeps each aligned group of Run rows together.
template <class SharedTileType, int Rank, int Run = SharedTileType::rows> struct Source {
  using Tile = SharedTileType;
  static constexpr int rank = Rank, run = Run;
  static_assert(Tile::rows % Run == 0, "a tile is a whole number of runs");

  detail::Copier::TensorMap map;  // the driver's business
  Tensor<const typename Tile::Element, Rank> tensor;

  PK_DEVICE int size(int dim) const { return int(tensor.size[dim]); }

  PK_DEVICE auto* at(const Corner<Rank>& corner) const {
    auto* address = tensor.data + corner.index[Rank - 1];
    PK_UNROLL for (int dim = 0; dim < Rank - 1; ++dim) address += corner.index[dim] * tensor.stride[dim];
    return address;
  }

  // Hints, for one thread to give: that this Source will soon be read, and that the tile with that corner will.
  PK_DEVICE void prefetch() const { detail::prefetch_map(map); }
  PK_DEVICE void prefetch(int row, int col) const {
    static_assert(Rank == 2, "only a matrix's tiles can be prefetched");
    PK_UNROLL for (int panel = 0; panel < Tile::cols; panel += Tile::panel_cols)
      detail::prefetch_box(map, row, col + panel);
  }

  // Where a tile that must hold the rows from `row` on loads fastest, at a multiple of `alignment`. A copy engine is
  // slow over rows that do not exist, so for one, a tile that would hang over the edge starts earlier.
  PK_DEVICE int fastest_start(int row, int alignment) const {
    if (!detail::Copier::uses_tensor_maps) return row;
    return min(row, max(size(Rank - 2) - Tile::rows + alignment - 1, 0) / alignment * alignment);
  }

  // The one tile whose corner is there; down() or across() makes it the first of several.
  template <class... Index> PK_DEVICE auto tile_at(Index... index) const {
    return tiles(1, detail::EvenSteps<Rank>{corner(index...), 0, 0});
  }

  // The tiles whose corners are corner_of(0) ... corner_of(count - 1).
  template <class F> PK_DEVICE Walk<Source, F> tiles(int count, F corner_of) const {
    return {this, count, corner_of, size(Rank - 2), {}};
  }
};

// A job's loads: one Walk for each ring, in the rings' order.
template <class... Walks> PK_DEVICE Tuple<Walks...> loads(const Walks&... walks) { return {walks...}; }

namespace detail {

template <class Tile, int Rank, int Run> struct Describe<Source<Tile, Rank, Run>> {
  static constexpr Parameter get() {
    constexpr Kind kind = Copier::uses_tensor_maps ? Kind::mapped_source : Kind::source;
    return parameter<Source<Tile, Rank, Run>, const typename Tile::Element>(kind, Rank, Run, Tile::panel_cols);
  }
};

}  // namespace detail
}  // namespace pk
