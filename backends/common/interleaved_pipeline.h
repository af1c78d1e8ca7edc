// The pipeline in which the team copies its own tiles, a few steps ahead of their use.
// A block does one job at a time; other blocks on the multiprocessor cover its start and its end.
#pragma once
#include "common/feeds.h"

namespace pk {

template <class TeamType, class... Rings> class Pipeline {
 public:
  static constexpr int threads = TeamType::threads;

  template <class Describe, class Loads, class Work>
  PK_DEVICE void run(const Jobs& jobs, Describe describe, Loads loads, Work work) {
    using Feed = detail::FeedFor<TeamType, decltype(loads(describe(0))), Rings...>;
    await_earlier_kernels();
    if (block_index() >= jobs.count) return;
    const auto job = describe(block_index());
    TeamType team(arena_.scratch());
    Feed feed(arena_, team, loads(job));
    call_with_readers(work, job, team, feed, CountTo<sizeof...(Rings)>{});
  }

 private:
  template <class Work, class Job, class Feed, int... I>
  static PK_DEVICE void call_with_readers(Work& work, const Job& job, TeamType& team, Feed& feed, Indices<I...>) {
    work(job, team, Reader<Feed, I>{feed}...);
  }

  detail::Arena<TeamType, Rings...> arena_;
};

}  // namespace pk
