// The copy engine's pipeline: a producer takes jobs from a counter and starts their TMA copies, running ahead of the
// team from one job into the next. Blocks stay resident.
// On Hopper the producer's warpgroup gives the team its registers.
// Both sides wait for earlier kernels before they touch a tensor, for a kernel that starts early.
#pragma once
#include "nvidia/tile_copy.h"

namespace pk {
namespace detail {

#if defined(PK_MATRIX_WGMMA)
constexpr bool can_move_registers = true;
using isa::give_up_registers;
using isa::take_registers;
#else
constexpr bool can_move_registers = false;
template <int> void give_up_registers() = delete;
template <int> void take_registers() = delete;
#endif

// A place in a ring, and whether the lap is odd. It moves on without a division, which every step would wait for.
template <int Stages> struct Cursor {
  static constexpr bool wraps_itself = (Stages & (Stages - 1)) == 0;
  uint32 packed = 2 * Stages - 1;  // just before the first

  PK_DEVICE uint32 stage() const { return wraps_itself ? packed % Stages : packed / 2; }
  PK_DEVICE uint32 parity() const { return (wraps_itself ? packed / Stages : packed) % 2; }
  PK_DEVICE Cursor& operator++() {
    packed = wraps_itself ? packed + 1 : packed >= 2 * (Stages - 1) ? parity() ^ 1 : packed + 2;
    return *this;
  }
};

// Hands slots from the producer to the team and back. Each side's cursor names the slot that it last handled.
// Every lane arrives for itself. That is as quick as one for each wave, and racecheck credits only those that do.
template <int Stages> struct Handover {
  using Cursor = detail::Cursor<Stages>;

  isa::Mbarrier filled[Stages], emptied[Stages];

  PK_DEVICE void init(int team_waves) {
    PK_UNROLL for (int s = 0; s < Stages; ++s) filled[s].init(wave_size), emptied[s].init(team_waves * wave_size);
  }

  PK_DEVICE void wait_until_empty(Cursor at) {
    emptied[at.stage()].wait(at.parity() ^ 1);
    sync_wave();
  }

  PK_DEVICE void wait_until_full(Cursor at) { filled[at.stage()].wait(at.parity()); }

  PK_DEVICE void hand_back(Cursor at) { emptied[at.stage()].arrive(); }
};

}  // namespace detail

template <class TeamType, class... Rings> class Pipeline {
  static constexpr int rings = sizeof...(Rings);
  static_assert(((Rings::stages > 0) && ...), "with a copy engine, every ring needs a stage");
  template <int I> using RingAt = detail::ItemOf<I, Tuple<Rings...>>;
  static_assert(!RingAt<0>::follows && ((!Rings::follows || Rings::stages == RingAt<0>::stages) && ...),
                "a ring follows the first, and has as many stages");
  template <int I> static constexpr int leader_of = RingAt<I>::follows ? 0 : I;  // whose barriers and cursors it uses
  static PK_DEVICE constexpr bool ends_its_group(int ring) {
    constexpr bool follows[] = {Rings::follows...};
    for (int later = ring + 1; later < rings; ++later)
      if (follows[later]) return ring > 0 && !follows[ring];
    return true;
  }
  using Cursors = Tuple<detail::Cursor<Rings::stages>...>;
  using Round = detail::Cursor<2>;
  // Registers move between whole warpgroups, and a single group can have all it may address anyway.
  // A team with few sums takes none, so that its block can start beside the last blocks of the kernel before.
  static constexpr bool moves_registers =
      detail::can_move_registers && TeamType::waves % 4 == 0 && TeamType::waves > 4 && detail::held_by<TeamType> > 96;
  static constexpr int producer_registers = TeamType::waves != 8 ? 32 : detail::held_by<TeamType> > 128 ? 24 : 40;

 public:
  static constexpr int threads = TeamType::threads + (moves_registers ? 4 : 1) * wave_size;

  template <class Describe, class Loads, class Work>
  PK_DEVICE void run(const Jobs& jobs, Describe describe, Loads loads, Work work) {
    if (thread_index() == 0) {  // the hardware sets barriers up one at a time, however many lanes ask
      job_handover_.init(TeamType::waves);
      repeat<rings>([&](auto ring) {
        constexpr int I = decltype(ring)::value;
        if constexpr (leader_of<I> == I) get<I>(handovers_).init(TeamType::waves);
      });
      isa::fence_async_proxy();
    }
    sync_block();

    const int wave = uniform(thread_index() / wave_size);
    if (wave >= TeamType::waves) {
      if constexpr (moves_registers) detail::give_up_registers<producer_registers>();
      if (wave == TeamType::waves) produce(jobs, describe, loads);
    } else {
      constexpr int pool = 65536 / threads / 8 * 8 * threads - 4 * wave_size * producer_registers;
      if constexpr (moves_registers) detail::take_registers<pool / TeamType::threads / 8 * 8>();
      consume<decltype(describe(0))>(work, CountTo<rings>{});
    }
  }

 private:
  class Feed {
   public:
    template <int I> using RingAt = Pipeline::RingAt<I>;

    PK_DEVICE explicit Feed(Pipeline& pipeline) : pipeline_(pipeline) {}
    template <int... I> PK_DEVICE void acquire() { (acquire_one<I>(), ...); }
    template <int I> PK_DEVICE const auto& newest() const {
      return get<I>(pipeline_.slots_).tile[get<leader_of<I>>(acquired_).stage()];
    }
    template <int I> PK_DEVICE void release() {
      if constexpr (leader_of<I> == I) get<I>(pipeline_.handovers_).hand_back(++get<I>(released_));
    }

   private:
    template <int I> PK_DEVICE void acquire_one() {
      if constexpr (leader_of<I> == I) get<I>(pipeline_.handovers_).wait_until_full(++get<I>(acquired_));
    }

    Pipeline& pipeline_;
    Cursors acquired_ = {}, released_ = {};
  };

  // The producer works a job out, and the team gets the answer.
  struct alignas(16) JobSlot {
    int exists, job[23];
  };

  template <class Job> struct Words {
    static constexpr int count = sizeof(Job) / sizeof(int);
    static_assert(sizeof(Job) <= sizeof(JobSlot::job), "a job's description is at most 23 words");
    int word[count];
  };

  template <class Job, class Work, int... I> PK_DEVICE void consume(Work& work, Indices<I...>) {
    TeamType team(scratch_);
    Feed feed(*this);
    for (Round round;;) {
      job_handover_.wait_until_full(++round);
      const JobSlot& slot = job_slots_[round.stage()];
      if (!uniform(slot.exists)) return;
      Words<Job> job;
      PK_UNROLL for (int w = 0; w < job.count; ++w) job.word[w] = uniform(slot.job[w]);
      job_handover_.hand_back(round);
      await_earlier_kernels();
      work(bit_cast<Job>(job), team, Reader<Feed, I>{feed}...);
      // An epilogue may leave the lanes apart. ptxas would then keep all of the next job out of the uniform registers.
      sync_wave();
    }
  }

  template <class Describe, class Loads> PK_DEVICE void produce(const Jobs& jobs, Describe& describe, Loads& loads) {
    const bool draws = thread_index() % wave_size == 0;
    Cursors loaded = {};
    Round round;
    for (int number = block_index(); number < jobs.count;) {
      const auto job = describe(number);
      announce(++round, true, job);

      const auto walks = loads(job);
      int steps = 0;
      repeat<rings>([&](auto ring) { steps = max(steps, get<decltype(ring)::value>(walks).count); });
      await_earlier_kernels();
      PK_ROLLED for (int step = 0; step < steps; ++step)
        repeat<rings>([&](auto ring) {
          constexpr int I = decltype(ring)::value, leader = leader_of<I>;
          if (step >= get<leader>(walks).count) return;
          if constexpr (leader == I) get<I>(handovers_).wait_until_empty(++get<I>(loaded));
          const uint32 stage = get<leader>(loaded).stage();
          isa::Mbarrier& landed = get<leader>(handovers_).filled[stage];
          detail::copy_tile(get<I>(slots_).tile[stage], get<I>(walks), step, landed);
          if (ends_its_group(I)) landed.arrive();
        });

      // Each job draws one ticket, so the last draw leaves the counter at zero for the next launch.
      if (jobs.count <= block_count()) number = jobs.count;
      else number = shuffle(draws ? block_count() + int(isa::count_up_to(jobs.counter, jobs.count - 1)) : 0, 0);
    }
    announce(++round, false, 0);
    await_earlier_kernels();  // even with no job, since the next kernel waits only for this one
  }

  template <class Job> PK_DEVICE void announce(Round round, bool exists, const Job& job) {
    job_handover_.wait_until_empty(round);
    if (thread_index() % wave_size == 0) {
      const auto words = bit_cast<Words<Job>>(job);
      job_slots_[round.stage()].exists = exists;
      PK_UNROLL for (int w = 0; w < words.count; ++w) job_slots_[round.stage()].job[w] = words.word[w];
    }
    job_handover_.filled[round.stage()].arrive();
  }

  Tuple<detail::Slots<Rings>...> slots_;
  typename TeamType::Scratch scratch_;
  Tuple<detail::Handover<Rings::stages>...> handovers_;
  detail::Handover<2> job_handover_;
  JobSlot job_slots_[2];
};

}  // namespace pk
