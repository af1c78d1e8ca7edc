// Solves every chunk, all at once, for the kernels that then go through them in order.
//
// Config: resident; and that of solver.h.
#pragma once
#include "delta_rule/solver.h"

namespace delta_rule {

template <class C> struct Solve {
  using Team = typename Solver<C>::Rows;
  using Pipeline = pk::Pipeline<pk::Holding<Team, 64>, pk::Ring<KeyTile<C>, 1>, pk::Ring<KeyTile<C>, 1, true>>;
  static constexpr int threads = Pipeline::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      pk::Source<KeyTile<C>, 4> q, k;  // [B, Hk, T, D]
      GateArgs<C> gates;
      SolvedArgs<C> solved;
      Sequences<C> sequences;
      int heads;
      pk::Jobs jobs;
    )
  };

  struct Shared {
    Pipeline pipeline;
    Solver<C> solver;
  };

  struct Job {
    Span chunk;
    int head;
  };

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const auto describe = [&](int n) { return Job{args.sequences.chunk(n / args.heads), n % args.heads}; };
    const auto loads = [&](const Job& job) {
      const Span& chunk = job.chunk;
      const auto walk = [&](const auto& source) {
        const auto tile = source.tile_at(chunk.batch, job.head / (args.heads / source.size(1)), chunk.first_row, 0);
        return tile.before_row(chunk.first_row + chunk.rows).once(chunk.tokens() > 0);
      };
      return pk::loads(walk(args.q), walk(args.k));
    };

    shared.pipeline.run(args.jobs, describe, loads, [&](const Job& job, Team& team, auto q, auto k) {
      if (job.chunk.tokens() == 0) return;
      team.allow_tf32(C::tf32);
      Solver<C>& solver = shared.solver;
      Gates<C> gates;
      if (solver.keeps_gates(team)) gates.load(args.gates, job.chunk, job.head, 0), solver.take(gates, args.gates);
      pk::acquire(q, k);
      if (args.gates.normalizes) team.sync();
      solver.solve(team, true, q.tile(), k.tile(), args.gates.normalizes, [&] { pk::release(q, k); });
      if (solver.keeps_gates(team)) solver.save_factors(args.solved, job.chunk.first_slot, job.head);
      team.sync();
      solver.save_squares(args.solved, job.chunk.first_slot, job.head);
    });
  }
};

}  // namespace delta_rule
