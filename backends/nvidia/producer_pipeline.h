// Hopper's pipeline: a producer takes jobs from a counter and starts their TMA copies, running ahead of the team
// from one job into the next. Blocks stay resident, and the producer's warpgroup gives the team its registers.
#pragma once

namespace pk {
namespace detail {

// Hands slots from the producer to the team and back. Both count what has gone through, for ever.
template <int Stages> struct Handover {
  isa::Mbarrier filled[Stages], emptied[Stages];

  PK_DEVICE void init(int team_waves) {
    PK_UNROLL for (int s = 0; s < Stages; ++s) filled[s].init(1), emptied[s].init(team_waves);
  }

  // Returns the barrier on which to announce the new contents.
  PK_DEVICE isa::Mbarrier& wait_until_empty(uint32 sequence) {
    emptied[sequence % Stages].wait((sequence / Stages & 1) ^ 1);
    sync_wave();
    return filled[sequence % Stages];
  }

  PK_DEVICE void wait_until_full(uint32 sequence) { filled[sequence % Stages].wait(sequence / Stages & 1); }

  PK_DEVICE void hand_back(uint32 sequence) {
    sync_wave();
    if (thread_index() % wave_size == 0) emptied[sequence % Stages].arrive();
  }
};

}  // namespace detail

template <class TeamType, class... Rings> class Pipeline {
  static constexpr int rings = sizeof...(Rings);
  // Registers move between whole warpgroups, and a single group can have all it may address anyway.
  static constexpr bool moves_registers = TeamType::waves % 4 == 0 && TeamType::waves > 4;
  static constexpr int producer_registers = TeamType::waves == 8 ? 40 : 32;

 public:
  static constexpr int threads = TeamType::threads + (moves_registers ? 4 : 1) * wave_size;

  template <class Plan, class Work> PK_DEVICE void run(const Jobs& jobs, Plan plan, Work work) {
    if (thread_index() == 0) {
      job_handover_.init(TeamType::waves);
      repeat<rings>([&](auto ring) { get<decltype(ring)::value>(handovers_).init(TeamType::waves); });
      isa::fence_async_proxy();
    }
    sync_block();

    const int wave = wave_index();
    if (wave >= TeamType::waves) {
      if constexpr (moves_registers) isa::give_up_registers<producer_registers>();
      if (wave == TeamType::waves) produce(jobs, plan);
    } else {
      constexpr int pool = 65536 / threads / 8 * 8 * threads - 4 * wave_size * producer_registers;
      if constexpr (moves_registers) isa::take_registers<pool / TeamType::threads / 8 * 8>();
      consume(jobs, work);
    }
  }

 private:
  class Feed {
   public:
    PK_DEVICE explicit Feed(Pipeline& pipeline) : pipeline_(pipeline) {}
    template <int... I> PK_DEVICE void acquire() { (get<I>(pipeline_.handovers_).wait_until_full(acquired_[I]++), ...); }
    template <int I> PK_DEVICE const auto& newest() const { return get<I>(pipeline_.slots_)[acquired_[I] - 1]; }
    template <int I> PK_DEVICE void release() { get<I>(pipeline_.handovers_).hand_back(released_[I]++); }

   private:
    Pipeline& pipeline_;
    uint32 acquired_[rings] = {}, released_[rings] = {};
  };

  template <class Work> PK_DEVICE void consume(const Jobs& jobs, Work& work) {
    TeamType team(scratch_);
    Feed feed(*this);
    for (uint32 round = 0;; ++round) {
      job_handover_.wait_until_full(round);
      const int job = detail::uniform(job_[round % 2]);
      job_handover_.hand_back(round);
      if (job >= jobs.count) return;
      detail::call_with_readers(work, job, team, feed, CountTo<rings>{});
    }
  }

  template <class Plan> PK_DEVICE void produce(const Jobs& jobs, Plan& plan) {
    const bool leader = thread_index() % wave_size == 0;
    uint32 loaded[rings] = {};
    int job = block_index();
    for (uint32 round = 0;; ++round) {
      isa::Mbarrier& announced = job_handover_.wait_until_empty(round);
      if (leader) job_[round % 2] = job, announced.arrive();
      if (job >= jobs.count) return;

      const auto walks = plan(job);
      int steps = 0;
      repeat<rings>([&](auto ring) { steps = max(steps, get<decltype(ring)::value>(walks).count); });
      PK_ROLLED for (int step = 0; step < steps; ++step)
        repeat<rings>([&](auto ring) {
          constexpr int I = decltype(ring)::value;
          if (step >= get<I>(walks).count) return;
          isa::Mbarrier& landed = get<I>(handovers_).wait_until_empty(loaded[I]);
          copy(get<I>(slots_)[loaded[I]++], get<I>(walks), step, landed);
        });

      // Each job draws one ticket, so the last draw leaves the counter at zero for the next launch.
      if (jobs.count <= block_count()) job = jobs.count;
      else job = shuffle(leader ? block_count() + int(isa::count_up_to(jobs.counter, jobs.count - 1)) : 0, 0);
    }
  }

  template <class Tile, class SourceType>
  static PK_DEVICE void copy(Tile& to, const Walk<SourceType>& walk, int step, isa::Mbarrier& landed) {
    static_assert(is_same<Tile, typename SourceType::Tile>, "this Source feeds rings of another tile type");
    static_assert(Tile::rows <= 256, "a tile has at most 256 rows");
    constexpr int rank = SourceType::rank;
    const int lane = thread_index() % wave_size;

    // TMA fills with zeros only past the tensor's edge, so a tile that an earlier end cuts is copied by hand.
    if (walk.end_row < walk.source->size(rank - 2) && walk.row(step) + Tile::rows > walk.end_row) {
      constexpr int width = vector_size<typename Tile::Element>, per_row = Tile::cols / width;
      const auto from = walk.view(step);
      PK_ROLLED for (int i = lane; i < Tile::rows * per_row; i += wave_size) {
        const int row = i / per_row, col = i % per_row * width;
        detail::Copier::start_or_zero(to.at(row, col), from.at(row, col), row < from.rows && col < from.cols);
      }
      detail::Copier::commit();
      detail::Copier::wait<0>();
      isa::fence_async_proxy();
      sync_wave();
      if (lane == 0) landed.arrive();
    } else if (lane == 0) {
      int at[rank] = {walk.col(step), walk.row(step)};
      // The tensor map has a single entry along a broadcast dimension.
      PK_UNROLL for (int dim = 0; dim < rank - 2; ++dim)
        at[rank - 1 - dim] = walk.source->tensor.stride[dim] == 0 ? 0 : walk.index[dim];
      landed.arrive_expecting(sizeof(Tile));
      PK_UNROLL for (int col = 0; col < Tile::cols; col += Tile::panel_cols, at[0] += Tile::panel_cols)
        isa::tma_load(to.at(0, col), &walk.source->map, at, landed);
    }
  }

  Tuple<detail::Slots<Rings>...> slots_;
  typename TeamType::Scratch scratch_;
  Tuple<detail::Handover<Rings::stages>...> handovers_;
  detail::Handover<2> job_handover_;
  int job_[2];
};

}  // namespace pk
