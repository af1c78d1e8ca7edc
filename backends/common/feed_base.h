// What every way of filling an interleaved pipeline's rings has in common.
#pragma once

namespace pk::detail {

// One ring's progress through one job, in tiles. The last two are counts, which compilers can see are constant.
struct Progress {
  int started = 0, acquired = 0;
  int held = 0;
  int in_use = 0;  // held at the last barrier or since, so that some wave may still read them
};

// The rings' tiles and then the team's scratch. As members, those that are empty would each take a place.
template <class TeamType, class... Rings> class Arena {
  using Scratch = typename TeamType::Scratch;
  static constexpr int count = sizeof...(Rings);

  static PK_DEVICE constexpr int offset(int part) {
    const int scratch_bytes = Atom::writes_directly ? 0 : sizeof(Scratch);
    const int sizes[] = {Rings::stages * int(sizeof(typename Rings::Tile))..., scratch_bytes};
    const int alignments[] = {int(alignof(typename Rings::Tile))..., int(alignof(Scratch)), 1};
    int start = 0;
    for (int n = 0; n < part; ++n) start = ceil_div(start + sizes[n], alignments[n + 1]) * alignments[n + 1];
    return start;
  }

  alignas(1024) uint8 bytes_[offset(count + 1)];

 public:
  template <int I> PK_DEVICE auto& slots() {
    constexpr int start = offset(I);
    return *reinterpret_cast<Slots<ItemOf<I, Tuple<Rings...>>>*>(bytes_ + start);
  }
  PK_DEVICE Scratch& scratch() {
    constexpr int start = offset(count);
    return *reinterpret_cast<Scratch*>(bytes_ + start);
  }
};

template <class RingType>
constexpr bool is_held_ring = RingType::stages == 0 && sizeof(typename RingType::Tile::Element) == 2;

template <class TeamType, class RingType, bool = is_held_ring<RingType>> struct HeldBy {};
template <class TeamType, class RingType> struct HeldBy<TeamType, RingType, true> {
  using Tile = typename RingType::Tile;
  typename TeamType::template Held<typename Tile::Element, Tile::rows, Tile::cols> tile;
};

template <class TeamType, class Walks, class... Rings> class FeedBase {
 public:
  template <int I> using RingAt = ItemOf<I, Tuple<Rings...>>;

  PK_DEVICE FeedBase(Arena<TeamType, Rings...>& arena, const TeamType& team, const Walks& walks)
      : arena_(arena), team_(team), walks_(walks) {}

  template <int I> PK_DEVICE decltype(auto) newest() const {
    const int step = progress_[I].acquired - 1;
    if constexpr (is_staged<I>) return static_cast<const typename RingAt<I>::Tile&>(slot<I>(step));
    else if constexpr (is_held_ring<RingAt<I>>) return (get<I>(held_).tile);
    else return in_place<I>(step);
  }
  template <int I> PK_DEVICE void release() { --progress_[I].held; }

 protected:
  static constexpr int rings = sizeof...(Rings), threads = TeamType::threads;
  template <int I> using Share = VectorShare<typename RingAt<I>::Tile, threads>;
  template <int I> static constexpr bool is_staged = RingAt<I>::stages > 0;
  template <int I> static constexpr bool is_single = ItemOf<I, Walks>::is_single;
  template <int I> static constexpr bool streams = is_staged<I> && !is_single<I>;

  template <int I> PK_DEVICE bool has_room(int ahead = 0) const {
    return !streams<I> || ahead + progress_[I].in_use < RingAt<I>::stages;
  }

  // Recomputing a copy's addresses is cheaper than the registers that would keep them all through the kernel's loop.
  static PK_DEVICE uint32 thread() { return opaque(thread_index()) % threads; }

  PK_DEVICE void barrier() {
#if defined(PK_HAS_SHARED_BARRIER)
    sync_shared();
#else
    sync_block();
#endif
    PK_UNROLL for (int i = 0; i < rings; ++i) progress_[i].in_use = progress_[i].held;
  }

  template <int I> PK_DEVICE auto& slot(int step) const { return arena_.template slots<I>()[step]; }

  template <int I> PK_DEVICE auto in_place(int step) const {
    using Tile = typename RingAt<I>::Tile;
    return UnstagedTile<decltype(get<I>(walks_).view(0)), Tile::rows, Tile::cols>{get<I>(walks_).view(step), 0};
  }

  template <int I> PK_DEVICE void take_next() {
    if constexpr (is_held_ring<RingAt<I>>) team_.hold(get<I>(held_).tile, in_place<I>(progress_[I].acquired));
    ++progress_[I].acquired, ++progress_[I].held, ++progress_[I].in_use;
  }

  Arena<TeamType, Rings...>& arena_;
  const TeamType& team_;
  const Walks walks_;
  Progress progress_[rings];
  Tuple<HeldBy<TeamType, Rings>...> held_;
};

}  // namespace pk::detail
