// The pipeline in which the team copies its own tiles, a few steps ahead of their use.
// A block does one job at a time; other blocks on the multiprocessor cover its start and its end.
#pragma once

namespace pk {
namespace detail {

// One ring's progress through one job, in tiles.
struct Progress {
  int started = 0, acquired = 0, released = 0;
  int reusable = 0;  // released before the last barrier, so by every wave
};

template <int Threads, class Walks, class... Rings> class FeedBase {
 public:
  template <int I> using RingAt = ItemOf<I, Tuple<Rings...>>;

  PK_DEVICE FeedBase(Tuple<Slots<Rings>...>& slots, const Walks& walks) : slots_(slots), walks_(walks) {}

  template <int I> PK_DEVICE decltype(auto) newest() const {
    using Tile = typename RingAt<I>::Tile;
    const int step = progress_[I].acquired - 1;
    if constexpr (is_staged<I>) return static_cast<const Tile&>(get<I>(slots_)[step]);
    else return UnstagedTile<decltype(get<I>(walks_).view(0)), Tile::rows, Tile::cols>{get<I>(walks_).view(step), 0};
  }
  template <int I> PK_DEVICE void release() { ++progress_[I].released; }

 protected:
  static constexpr int rings = sizeof...(Rings);
  template <int I> using Share = VectorShare<typename RingAt<I>::Tile, Threads>;
  template <int I> static constexpr bool is_staged = RingAt<I>::stages > 0;
  template <int I> static constexpr bool is_single = ItemOf<I, Walks>::is_single;
  template <int I> static constexpr bool streams = is_staged<I> && !is_single<I>;

  template <int I> PK_DEVICE bool has_room_for(int tile) const {
    return !streams<I> || tile < progress_[I].reusable + RingAt<I>::stages;
  }

  // Recomputing a copy's addresses is cheaper than the registers that would keep them all through the kernel's loop.
  static PK_DEVICE uint32 thread() { return opaque(thread_index()) % Threads; }

  PK_DEVICE void barrier() {
    sync_block();
    PK_UNROLL for (int i = 0; i < rings; ++i) progress_[i].reusable = progress_[i].released;
  }

  Tuple<Slots<Rings>...>& slots_;
  const Walks walks_;
  Progress progress_[rings];
};

// With asynchronous copies, each barrier is followed by a copy into every ring that has room.
template <class Copy, int Threads, class Walks, class... Rings>
class AsyncFeed : public FeedBase<Threads, Walks, Rings...> {
  using Base = FeedBase<Threads, Walks, Rings...>;
  using Base::progress_;

 public:
  PK_DEVICE AsyncFeed(Tuple<Slots<Rings>...>& slots, const Walks& walks) : Base(slots, walks) {
    repeat<Base::rings>([&](auto ring) {
      constexpr int I = decltype(ring)::value;
      if constexpr (Base::template is_staged<I> && Base::template is_single<I>) start_next<I>();
    });
    int deepest = 1;
    ((deepest = max(deepest, Rings::stages - 1)), ...);
    PK_ROLLED for (int round = 0; round < deepest; ++round) refill();
  }

  template <int... I> PK_DEVICE void acquire() {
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
    (++progress_[I].acquired, ...);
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
    if (next >= get<I>(this->walks_).count || !this->template has_room_for<I>(next)) return;
    using Share = typename Base::template Share<I>;
    const uint32 thread = this->thread();
    Share::for_each_source(thread, get<I>(this->walks_).view(next), [&](int n, const auto* from, bool exists) {
      Copy::start_or_zero(Share::place(thread, get<I>(this->slots_)[next], n), from, exists);
    });
    ++progress_[I].started;
  }
};

// Without them, each ring's next tile waits in registers while the current one is multiplied.
template <int Threads, class Walks, class... Rings>
class RegisterFeed : public FeedBase<Threads, Walks, Rings...> {
  using Base = FeedBase<Threads, Walks, Rings...>;
  using Base::progress_;

  template <class Tile> struct InFlight {
    using Part = Vector<typename Tile::Element, vector_size<typename Tile::Element>>;
    Part part[VectorShare<Tile, Threads>::count];
  };

  // Where the first tiles would take over half of a lane's registers, those that come only once do not wait there.
  static constexpr bool is_crowded = ((Rings::stages ? sizeof(InFlight<typename Rings::Tile>) : 0) + ...) > 128 * 4;
  template <int I>
  static constexpr bool lands_early = is_crowded && Base::template is_staged<I> && Base::template is_single<I>;

 public:
  PK_DEVICE RegisterFeed(Tuple<Slots<Rings>...>& slots, const Walks& walks) : Base(slots, walks) {
    repeat<Base::rings>([&](auto ring) {
      constexpr int I = decltype(ring)::value;
      fetch<I>();
      if constexpr (lands_early<I>) store<I>();
    });
  }

  template <int... I> PK_DEVICE void acquire() {
    if (!(this->template has_room_for<I>(progress_[I].acquired) && ...)) this->barrier();
    (deliver<I>(), ...);
    this->barrier();
    ((Base::template streams<I> ? fetch<I>() : void()), ...);
  }

 private:
  template <int I> PK_DEVICE void fetch() {
    using Part = typename Plain<decltype(get<I>(in_flight_))>::Part;
    get<I>(in_flight_) = {};
    if (!Base::template is_staged<I> || progress_[I].acquired >= get<I>(this->walks_).count) return;
    const auto from = get<I>(this->walks_).view(progress_[I].acquired);
    Base::template Share<I>::for_each_source(this->thread(), from, [&](int n, const auto* address, bool exists) {
      if (exists) get<I>(in_flight_).part[n] = load_vector<Part::size>(address);
    });
  }

  template <int I> PK_DEVICE void store() {
    auto& to = get<I>(this->slots_)[progress_[I].acquired];
    using Share = typename Base::template Share<I>;
    const uint32 thread = this->thread();
    PK_UNROLL for (int n = 0; n < Share::count; ++n) {
      const auto place = [&](int e) { return Share::place(thread, to, n, e); };
      if (Share::has_row(thread, n / Share::col_passes))
        store_runs<Plain<decltype(to)>>(place, get<I>(in_flight_).part[n]);
    }
  }

  template <int I> PK_DEVICE void deliver() {
    if constexpr (Base::template is_staged<I> && !lands_early<I>) store<I>();
    ++progress_[I].acquired;
  }

  Tuple<InFlight<typename Rings::Tile>...> in_flight_;
};

}  // namespace detail

template <class TeamType, class... Rings> class Pipeline {
 public:
  static constexpr int threads = TeamType::threads;

  template <class Describe, class Loads, class Work>
  PK_DEVICE void run(const Jobs& jobs, Describe describe, Loads loads, Work work) {
    using Walks = decltype(loads(describe(0)));
    using Feed = Select<detail::Copier::feeds_rings, detail::AsyncFeed<detail::Copier, threads, Walks, Rings...>,
                        detail::RegisterFeed<threads, Walks, Rings...>>;
    await_earlier_kernels();
    if (block_index() >= jobs.count) return;
    const auto job = describe(block_index());
    Feed feed(slots_, loads(job));
    TeamType team(scratch_);
    detail::call_with_readers(work, job, team, feed, CountTo<sizeof...(Rings)>{});
  }

 private:
  Tuple<detail::Slots<Rings>...> slots_;
  typename TeamType::Scratch scratch_;
};

}  // namespace pk
