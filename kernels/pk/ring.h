// Rings of shared tiles. Provisional.
// A kernel says which tiles it will want, then acquires and releases them in that order.
// Who copies them, and when, is up to the lowering's pk::Pipeline.
#pragma once

namespace pk {

// A ring with no stages takes no shared memory. A 16-bit tile is then held in the team's registers, as a left factor.
// A float tile is read where it lies in global memory, which is slow.
// A ring that follows always moves on together with its pipeline's first, so the two can share their barriers.
template <class SharedTileType, int Stages, bool Follows = false> struct Ring {
  using Tile = SharedTileType;
  static constexpr int stages = Stages;
  static constexpr bool follows = Follows;
};

// For a Pipeline: a team whose lanes each keep about that many words in tiles. It may then be given fewer registers.
template <class TeamType, int Words> struct Holding : TeamType { using TeamType::TeamType; };

// A kernel argument: how many jobs a Pipeline shares out among the blocks, lowest number first.
struct Jobs {
  uint32* counter;  // the launcher's business
  int count;
};

// A job's handle on Count consecutive rings, which it acquires and releases together.
template <class Feed, int First, int Count> struct Readers {
  using Ring = typename Feed::template RingAt<First>;

  Feed& feed;

  template <int N = 0> PK_DEVICE decltype(auto) tile() const { return feed.template newest<First + N>(); }
  PK_DEVICE void acquire() const { acquire(CountTo<Count>{}); }
  PK_DEVICE void release() const { release(CountTo<Count>{}); }

 private:
  template <int... N> PK_DEVICE void acquire(Indices<N...>) const { feed.template acquire<First + N...>(); }
  template <int... N> PK_DEVICE void release(Indices<N...>) const { (feed.template release<First + N>(), ...); }
};

template <class Feed, int I> using Reader = Readers<Feed, I, 1>;

template <class Feed, int First, int... I>
PK_DEVICE Readers<Feed, First, 1 + sizeof...(I)> together(Reader<Feed, First> first, Reader<Feed, I>...) {
  static_assert(2 * (0 + ... + (I - First)) == sizeof...(I) * (sizeof...(I) + 1), "the rings must be consecutive");
  return {first.feed};
}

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

template <int I, class TupleType> using ItemOf = Plain<decltype(get<I>(unevaluated<TupleType&>()))>;

template <class TeamType> constexpr int held_by = 256;
template <class TeamType, int Words> constexpr int held_by<Holding<TeamType, Words>> = Words;

template <> struct Describe<Jobs> {
  static constexpr Parameter get() { return parameter<Jobs, uint32>(Kind::jobs); }
};

template <class RingType> struct Slots {
  typename RingType::Tile tile[RingType::stages];
  PK_DEVICE auto& operator[](uint32 sequence) { return tile[sequence % RingType::stages]; }
};

// How `Threads` threads share the 16-byte vectors of a tile.
template <class Tile, int Threads> struct VectorShare {
  static constexpr int width = vector_size<typename Tile::Element>;
  static constexpr int per_row = power_of_two_in(Tile::panel_cols / width, max(8, Copier::adjacent_lanes));
  static constexpr int cols_at_once = per_row * width, rows_at_once = Threads / per_row;
  // Threads that are left over when each row has some take further columns.
  static constexpr int spare = rows_at_once % Tile::rows ? 1 : power_of_two_in(rows_at_once / Tile::rows, Threads);
  static constexpr int spread = power_of_two_in(Tile::cols / cols_at_once, spare);
  static constexpr int row_passes = ceil_div(Tile::rows, rows_at_once), col_passes = Tile::cols / cols_at_once / spread;
  static constexpr int count = row_passes * col_passes;

  // Calls f(number of the vector in this thread's share, its address in the view, whether it is inside the view).
  // With All, also for those that the thread does not have, as if they were outside.
  template <bool All = false, class ViewType, class F>
  static PK_DEVICE void for_each_source(uint32 thread, const ViewType& view, F f) {
    auto mine = view.from(row_of(thread), col_of(thread));
    PK_UNROLL for (int i = 0; i < row_passes; ++i, mine.skip_rows(rows_at_once)) {
      const bool is_mine = has(thread, i * col_passes);
      if (!All && !is_mine) continue;
      const auto* row = mine.at(0, 0);
      PK_UNROLL for (int j = 0; j < col_passes; ++j) {
        const int col = j * spread * cols_at_once;
        f(i * col_passes + j, row + col, is_mine && mine.rows > 0 && col < mine.cols);
      }
    }
  }

  // Where element `e` of vector `n` of this thread's share goes.
  static PK_DEVICE auto* place(uint32 thread, Tile& tile, int n, int e = 0) {
    const int row = n / col_passes * rows_at_once, col = n % col_passes * spread * cols_at_once + e;
    return tile.at(row / 8 * 8, col, row % 8 + row_of(thread), col_of(thread));
  }

  static PK_DEVICE bool has(uint32 thread, int n) {
    if (spread > 1) return thread < spread * Tile::rows * per_row;
    return Tile::rows % rows_at_once == 0 || n / col_passes * rows_at_once + thread / per_row < Tile::rows;
  }

  // The thread whose vectors go where this one's would, if the tile had no swizzle.
  static PK_DEVICE uint32 swizzled(uint32 thread) {
    const uint32 within = thread % (8 * per_row);
    return thread - within + Tile::offset(within / per_row, within % per_row * width) / width;
  }

 private:
  static PK_DEVICE int row_of(uint32 thread) { return spread > 1 ? thread / per_row % Tile::rows : thread / per_row; }
  static PK_DEVICE int col_of(uint32 thread) {
    return (spread > 1 ? thread / (Tile::rows * per_row) * cols_at_once : 0) + thread % per_row * width;
  }
};

}  // namespace detail
}  // namespace pk
