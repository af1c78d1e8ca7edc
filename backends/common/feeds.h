// The three ways in which waves fill their own rings.
#pragma once
#include "common/feed_base.h"

namespace pk::detail {

// With asynchronous copies, each barrier is followed by a copy into every ring that has room.
template <class Copy, class TeamType, class Walks, class... Rings>
class AsyncFeed : public FeedBase<TeamType, Walks, Rings...> {
  using Base = FeedBase<TeamType, Walks, Rings...>;
  using Base::progress_;

 public:
  PK_DEVICE AsyncFeed(Arena<TeamType, Rings...>& arena, const TeamType& team, const Walks& walks)
      : Base(arena, team, walks) {
    repeat<Base::rings>([&](auto ring) {
      constexpr int I = decltype(ring)::value;
      if constexpr (Base::template is_staged<I> && Base::template is_single<I>) start_next<I>();
    });
    int deepest = 1;
    ((deepest = max(deepest, Rings::stages - 1)), ...);
    PK_ROLLED for (int round = 0; round < deepest; ++round) refill();
  }

  template <int... I> PK_DEVICE void acquire() {
    if constexpr (!(Base::template is_staged<I> || ...)) return (this->template take_next<I>(), ...);
    // A ring may be too short to run ahead.
    if (((Base::template streams<I> && progress_[I].started == progress_[I].acquired) || ...)) {
      this->barrier();
      refill();
    }
    // A group holds at most one tile of a ring, so its later tiles count groups that may stay in flight.
    constexpr int slack = shallowest<I...>() - 2;
    if (slack > 0 && ((progress_[I].started - progress_[I].acquired > slack) && ...))
      Copy::template wait<max(slack, 0)>();
    else Copy::template wait<0>();
    this->barrier();
    (this->template take_next<I>(), ...);
    refill();
  }

 private:
  template <int... I> static PK_DEVICE constexpr int shallowest() {
    int stages = 64;
    ((stages = min(stages, Base::template RingAt<I>::stages)), ...);
    return stages;
  }

  PK_DEVICE void refill() {
    repeat<Base::rings>([&](auto ring) {
      constexpr int I = decltype(ring)::value;
      if constexpr (Base::template streams<I>) start_next<I>();
    });
    Copy::commit();
  }

  template <int I> PK_DEVICE void start_next() {
    const int next = progress_[I].started;
    if (next >= get<I>(this->walks_).count || !this->template has_room<I>(next - progress_[I].acquired)) return;
    using Share = typename Base::template Share<I>;
    const uint32 thread = this->thread();
    Share::for_each_source(thread, get<I>(this->walks_).view(next), [&](int n, const auto* from, bool exists) {
      Copy::start_or_zero(Share::place(thread, this->template slot<I>(next), n), from, exists);
    });
    ++progress_[I].started;
  }
};

// Where a wave's copies land side by side and every wait is for all of them, each ring is just one tile ahead.
template <class Copy, class TeamType, class Walks, class... Rings>
class DirectFeed : public FeedBase<TeamType, Walks, Rings...> {
  using Base = FeedBase<TeamType, Walks, Rings...>;
  using Base::progress_;

 public:
  PK_DEVICE DirectFeed(Arena<TeamType, Rings...>& arena, const TeamType& team, const Walks& walks)
      : Base(arena, team, walks) {
    repeat<Base::rings>([&](auto ring) { start_next<decltype(ring)::value>(); });
  }

  template <int... I> PK_DEVICE void acquire() {
    if constexpr (!(Base::template is_staged<I> || ...)) return (this->template take_next<I>(), ...);
    if (!(is_ahead_[I] && ...)) {
      this->barrier();
      ((is_ahead_[I] ? void() : start_next<I>()), ...);
    }
    Copy::template wait<0>();
    this->barrier();
    (this->template take_next<I>(), ...);
    ((Base::template streams<I> ? start_next<I>() : void()), ...);
  }

 private:
  template <int I> PK_DEVICE void start_next() {
    const int next = progress_[I].acquired;
    is_ahead_[I] = this->template has_room<I>();
    if constexpr (Base::template is_staged<I>) {
      if (!is_ahead_[I] || next >= get<I>(this->walks_).count) return;
      using Share = typename Base::template Share<I>;
      auto& to = this->template slot<I>(next);
      // The swizzle, which is its own inverse, goes on where each lane reads.
      const uint32 thread = Share::swizzled(thread_index());
      const auto start = [&](int n, const auto* from, bool exists) {
        const void* source = exists ? static_cast<const void*>(from) : zeros_.address;
        Copy::start_side_by_side(&to, Share::place(first_thread_, to, n), source, Share::has(thread, n));
      };
      Share::template for_each_source<true>(thread, get<I>(this->walks_).view(next), start);
    }
  }

  const uint32 first_thread_ = uniform(thread_index() / wave_size) * wave_size % Base::threads;
  bool is_ahead_[Base::rings];
  Zeros zeros_;
};

// Without asynchronous copies, each ring's next tile waits in registers while the current one is multiplied.
template <class TeamType, class Walks, class... Rings>
class RegisterFeed : public FeedBase<TeamType, Walks, Rings...> {
  using Base = FeedBase<TeamType, Walks, Rings...>;
  using Base::progress_;

  template <class Tile> struct InFlight {
    using Part = Vector<typename Tile::Element, vector_size<typename Tile::Element>>;
    Part part[VectorShare<Tile, TeamType::threads>::count];
  };

  // Where the first tiles would take over half of a lane's registers, those that come only once do not wait there.
  static constexpr bool is_crowded = ((Rings::stages ? sizeof(InFlight<typename Rings::Tile>) : 0) + ...) > 128 * 4;
  template <int I>
  static constexpr bool lands_early = is_crowded && Base::template is_staged<I> && Base::template is_single<I>;

 public:
  PK_DEVICE RegisterFeed(Arena<TeamType, Rings...>& arena, const TeamType& team, const Walks& walks)
      : Base(arena, team, walks) {
    repeat<Base::rings>([&](auto ring) {
      constexpr int I = decltype(ring)::value;
      if (get<I>(this->walks_).count > 0) fetch<I>();
      if constexpr (lands_early<I>) store<I>();
    });
  }

  template <int... I> PK_DEVICE void acquire() {
    if constexpr (!(Base::template is_staged<I> || ...)) return (this->template take_next<I>(), ...);
    if (!(this->template has_room<I>() && ...)) this->barrier();
    (deliver<I>(), ...);
    this->barrier();
    ((Base::template streams<I> ? fetch<I>() : void()), ...);
  }

 private:
  template <int I> PK_DEVICE void fetch() {
    if constexpr (Base::template is_staged<I>) {
      const auto& walk = get<I>(this->walks_);
      auto from = walk.view(min(progress_[I].acquired, walk.count - 1));
      // No columns past the last tile. Without a branch or a second mask, the loads mix with other work.
      from.cols = min(from.cols, min(walk.count - progress_[I].acquired, 1) << 30);
      const auto load = [&](int n, const auto* address, bool exists) {
        get<I>(in_flight_).part[n] = load_or_zero(address, exists, zeros_);
      };
      Base::template Share<I>::template for_each_source<true>(thread_index(), from, load);
    }
  }

  template <int I> PK_DEVICE void store() {
    auto& to = this->template slot<I>(progress_[I].acquired);
    using Share = typename Base::template Share<I>;
    const uint32 thread = thread_index() % Base::threads;
    PK_UNROLL for (int n = 0; n < Share::count; ++n) {
      const auto place = [&](int e) { return Share::place(thread, to, n, e); };
      if (Share::has(thread, n))
        store_runs<Plain<decltype(to)>>(place, get<I>(in_flight_).part[n]);
    }
  }

  template <int I> PK_DEVICE void deliver() {
    if constexpr (Base::template is_staged<I> && !lands_early<I>) store<I>();
    this->template take_next<I>();
  }

  Tuple<InFlight<typename Rings::Tile>...> in_flight_ = {};
  Zeros zeros_;
};

// Copies that land side by side need tiles that keep vectors whole, and a second stage.
template <class Tile>
constexpr bool is_linear =
    Tile::run == vector_size<typename Tile::Element> && VectorShare<Tile, 1024>::cols_at_once == Tile::panel_cols;

template <class First, class... Rest>
constexpr bool lands_directly =
    First::stages > 1 && is_linear<typename First::Tile> && (is_linear<typename Rest::Tile> && ...);

template <class TeamType, class Walks, class... Rings>
using FeedFor =
    Select<Copier::feeds_rings && Copier::adjacent_lanes == 1, AsyncFeed<Copier, TeamType, Walks, Rings...>,
           Select<Copier::feeds_rings && lands_directly<Rings...>, DirectFeed<Copier, TeamType, Walks, Rings...>,
                  RegisterFeed<TeamType, Walks, Rings...>>>;

}  // namespace pk::detail
