// A block of several teams, for a latent cache. They take the same rows, and each a slice of the values.
//
// Config: slices, the teams; relays, if the first team works the weights out for all.
#pragma once
#include "attention/forward_job.h"

namespace attention {

template <class C> class SideBySide : public pk::Team<C::waves * C::slices> {
  using Job = ForwardJob<C>;
  using Whole = pk::Team<C::waves * C::slices>;
  using Side = pk::Team<C::waves>;
  using PerRow = pk::PerRowOf<Side, Job::queries>;
  // If they can, the teams share one scratch, which holds the weights until it is needed.
  using ForWrites = typename pk::Select<Side::works_in_scratch, Whole, Side>::Scratch;
  struct ForRelays {
    union {
      ForWrites for_writes;
      pk::BlockwiseTile<typename C::Element, Job::queries, Job::keys> weights;
    };
    float factors[Job::queries];
  };
  static_assert(!(C::relays && Side::works_in_scratch), "products would spoil the weights");

 public:
  using Scratch = pk::Select<C::relays, ForRelays, ForWrites>;
  Side team;
  const int side;

  PK_DEVICE explicit SideBySide(Scratch& scratch)
      : Whole(reinterpret_cast<typename Whole::Scratch&>(scratch)),
        team(Side::works_in_scratch ? this->template subteam<Side>()
                                    : Side(reinterpret_cast<typename Side::Scratch&>(scratch))),
        side(pk::uniform(pk::thread_index() / pk::wave_size) / C::waves), scratch_(scratch) {}

  // From the first team: what each row's sums are to be multiplied by, and then perhaps weights to add.
  template <class... Weights> PK_DEVICE void relay(const PerRow& factors, const Weights&... weights) {
    this->sync();
    (team.store(scratch_.weights, weights), ...);
    team.for_each_row(factors, [&](pk::Position at) {
      if (at.col == 0) scratch_.factors[at.row] = factors[at];
    });
    this->sync();
  }

  // In the others.
  PK_DEVICE PerRow relayed_factors() const {
    PerRow factors;
    this->sync(), this->sync();
    team.for_each_row(factors, [&](pk::Position at) { factors[at] = scratch_.factors[at.row]; });
    return factors;
  }
  PK_DEVICE const auto& relayed_weights() const { return scratch_.weights; }

  // For writes.
  template <class F> PK_DEVICE void one_side_at_a_time(F f) const {
    PK_ROLLED for (int turn = 0; turn < C::slices; ++turn) {
      if (turn == side) f();
      this->sync();
    }
  }

 private:
  Scratch& scratch_;
};

}  // namespace attention
