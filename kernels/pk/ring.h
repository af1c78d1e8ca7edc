// Rings of shared tiles, and descriptions of what to load into them. Provisional.
// A kernel says which tiles it will want, then acquires and releases them in that order.
// Who copies them, and when, is up to the lowering's pk::Pipeline.
#pragma once

namespace pk {

template <class SharedTileType, int Stages> struct Ring {
  using Tile = SharedTileType;
  static constexpr int stages = Stages;
};

// `count` tiles of one matrix of a Source, each a step further than the last.
template <class SourceType> struct Walk {
  const SourceType* source;
  int index[SourceType::rank];  // of the first tile's corner
  int row_step, col_step, count;
  int end_row;  // rows from here on load as zero

  PK_DEVICE Walk down(int tiles) const { return stepping(SourceType::Tile::rows, 0, tiles); }
  PK_DEVICE Walk up(int tiles) const { return stepping(-SourceType::Tile::rows, 0, tiles); }
  PK_DEVICE Walk across(int tiles) const { return stepping(0, SourceType::Tile::cols, tiles); }

  PK_DEVICE Walk before_row(int row) const {
    Walk walk = *this;
    walk.end_row = min(end_row, row);
    return walk;
  }

  PK_DEVICE int row(int step) const { return index[SourceType::rank - 2] + step * row_step; }
  PK_DEVICE int col(int step) const { return index[SourceType::rank - 1] + step * col_step; }

  // The matrix from that tile's corner on.
  PK_DEVICE auto view(int step) const {
    constexpr int last = SourceType::rank - 1;
    const auto& tensor = source->tensor;
    auto* matrix = tensor.data;
    PK_UNROLL for (int dim = 0; dim < last - 1; ++dim) matrix += index[dim] * tensor.stride[dim];
    using T = const typename SourceType::Tile::Element;
    return View<T>{matrix, tensor.stride[last - 1], end_row, int(tensor.size[last])}.from(row(step), col(step));
  }

 private:
  PK_DEVICE Walk stepping(int rows, int cols, int tiles) const {
    Walk walk = *this;
    walk.row_step = rows, walk.col_step = cols, walk.count = tiles;
    return walk;
  }
};

// A kernel argument from which rings of SharedTileType load. Its last two dimensions are rows and columns,
// and each row must be made of whole, aligned 16-byte vectors.
template <class SharedTileType, int Rank> struct Source {
  using Tile = SharedTileType;
  static constexpr int rank = Rank;

  detail::Copier::TensorMap map;  // the driver's business
  Tensor<const typename Tile::Element, Rank> tensor;

  PK_DEVICE int size(int dim) const { return int(tensor.size[dim]); }

  // The one tile whose corner is there.
  template <class... Index> PK_DEVICE Walk<Source> tile_at(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index for each dimension");
    return {this, {int(index)...}, 0, 0, 1, size(Rank - 2)};
  }
};

// A kernel argument: how many jobs a Pipeline shares out among the blocks, lowest number first.
struct Jobs {
  uint32* counter;  // the launcher's business
  int count;
};

// A job's loads: one Walk for each ring, in the rings' order.
template <class... Walks> PK_DEVICE Tuple<Walks...> loads(const Walks&... walks) { return {{walks}...}; }

// A job's handle on ring I.
template <class Feed, int I> struct Reader {
  Feed& feed;
  PK_DEVICE const auto& tile() const { return feed.template newest<I>(); }
};

// Waits for each ring's next tile; tile() then names it. A job acquires and releases every tile it asked for.
template <class Feed, int... I> PK_DEVICE void acquire(Reader<Feed, I>... readers) {
  Feed* const feeds[] = {&readers.feed...};  // all the same one
  feeds[0]->template acquire<I...>();
}

// Hands back each ring's oldest acquired tile. Products that read it must have been waited for.
template <class Feed, int... I> PK_DEVICE void release(Reader<Feed, I>... readers) {
  (readers.feed.template release<I>(), ...);
}

namespace detail {

template <class Tile, int Rank> struct Describe<Source<Tile, Rank>> {
  static constexpr Parameter get() {
    constexpr Kind kind = Copier::uses_tensor_maps ? Kind::mapped_source : Kind::source;
    return parameter<Source<Tile, Rank>, const typename Tile::Element>(kind, Rank, Tile::rows, Tile::panel_cols);
  }
};

template <> struct Describe<Jobs> {
  static constexpr Parameter get() { return parameter<Jobs, uint32>(Kind::jobs); }
};

template <class RingType> struct Slots {
  typename RingType::Tile tile[RingType::stages];
  PK_DEVICE auto& operator[](uint32 sequence) { return tile[sequence % RingType::stages]; }
};

template <class Work, class TeamType, class Feed, int... I>
PK_DEVICE void call_with_readers(Work& work, int job, TeamType& team, Feed& feed, Indices<I...>) {
  work(job, team, Reader<Feed, I>{feed}...);
}

// How `Threads` threads share the 16-byte vectors of a tile.
template <class Tile, int Threads> struct VectorShare {
  static constexpr int width = vector_size<typename Tile::Element>;
  static constexpr int per_row = power_of_two_in(Tile::cols / width, 8), rows_at_once = Threads / per_row;
  static constexpr int row_passes = ceil_div(Tile::rows, rows_at_once), col_passes = Tile::cols / (per_row * width);
  static constexpr int count = row_passes * col_passes;

  // Calls f(number of the vector in this thread's share, row, col).
  template <class F> static PK_DEVICE void for_each(uint32 thread, F f) {
    PK_UNROLL for (int i = 0; i < row_passes; ++i) {
      const int row = i * rows_at_once + thread / per_row;
      if (Tile::rows % rows_at_once == 0 || row < Tile::rows) {
        PK_UNROLL for (int j = 0; j < col_passes; ++j) f(i * col_passes + j, row, (j * per_row + thread % per_row) * width);
      }
    }
  }
};

}  // namespace detail
}  // namespace pk
