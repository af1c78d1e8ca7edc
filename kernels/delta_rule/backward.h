// Carries the state's gradient from a sequence's last chunk to its first. In the terms of forward.h:
//   dE = written o K dS + scores^T dO
//   dV = inverse^T dE
//   dS = whole dS + Q^T (query o dO) - K^T (key o dV)
// It takes dO as `v`, gives dV as `out`, and records each chunk's dS for chunk_gradients.h.
//
// Config: resident; and that of scan.h.
#pragma once
#include "delta_rule/scan.h"

namespace delta_rule {

template <class C> struct Backward {
  using Team = ScanTeam<C>;
  using Job = ScanJob<C, true>;
  using Args = ScanArgs<C>;
  using Shared = SolvedPipeline<C>;
  static constexpr int threads = Shared::threads, resident = C::resident, parts = State<C>::parts;

  static PK_DEVICE void run(const Args& args, Shared& pipeline) {
    const auto describe = [&](int number) { return Job::describe(args, number); };
    const auto loads = [&](const Job& job) { return job.template loads<true>(args); };

    const auto work = [&](const Job& job, Team& team, auto q, auto k, auto dout, auto inverse, auto scores, auto ring) {
      if (job.span.is_outside()) return job.write_zeros(args);
      team.allow_tf32(C::tf32);
      State<C> ds;
      ds.load(team, args, job);

      PK_ROLLED for (int step = 0; step < job.chunks; ++step) {
        team.forget_addresses();
        ds.record(team, args, job, step);
        pk::acquire(q, k, dout, inverse, scores, ring);
        const auto& factors = ring.tile();
        typename State<C>::Operand state_operands[State<C>::at_once];
        ValuesByTokens<C> found[1], x;
        ValuesByTokens<C>& de = found[0];
        ValuesOperand<C> for_values, for_state;
        TokenFactors<C> of_keys, of_queries, of_written;
        ds.read(team, state_operands, found, {&k.tile()}, [&] {
          of_written.load(team, factors, state::written), of_queries.load(team, factors, state::query);
          team.load(x, pk::transposed(dout.tile()));
        });

        team.to_operand(for_values, x);
        team.wait(de);
        of_written.scale(team, de);
        const float whole = *factors.at(state::whole, 0);
        team.mma(de, for_values, scores.tile());
        ds.decay(team, whole);
        of_queries.scale(team, x);
        team.to_operand(for_state, x);
        ds.add(team, for_state, q.tile());

        of_keys.load(team, factors, state::key);
        team.template wait<parts>(de);
        team.to_operand(for_values, de);
        team.multiply(x, for_values, inverse.tile());
        team.wait(x);
        team.for_each(de = x, of_keys.tile, [](float& y, float factor, pk::Position) { y *= -factor; });
        team.to_operand(for_state, de);
        ds.add(team, for_state, k.tile());
        team.write_transposed(job.out(args, step), x);
        ds.wait(team);
        pk::release(q, k, dout, inverse, scores, ring);
      }
      ds.store(team, args, job);
    };
    pipeline.run(args.jobs, describe, loads, work);
  }
};

}  // namespace delta_rule
