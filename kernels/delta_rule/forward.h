// The gated delta rule, a chunk at a time. With S the state that the chunk starts from, and the factors of gates.h:
//   E = inverse (V - key o K S)        what each token finds missing from the state
//   O = query o Q S + scores E
//   S = whole S + K^T (written o E)
// All of it is computed transposed, as scan.h says.
//
// Config: solvers, the chunks that it solves at a time, or 0 if solve.h has. With some, nothing between the inputs and
// O reaches memory. records, for the backward pass, which wants E in place of O, and each chunk's S. resident; and that
// of scan.h.
#pragma once
#include "delta_rule/scan.h"

namespace delta_rule {

template <class C> struct Forward {
  using Team = ScanTeam<C>;
  using Job = ScanJob<C, false>;
  using Tile = ValuesByTokens<C>;
  using Pipeline = pk::Select<(C::solvers > 0), ScanPipeline<C>, SolvedPipeline<C>>;
  static constexpr int threads = Pipeline::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      ScanArgs<C> scan;
      GateArgs<C> gates;
      SolvedArgs<C> solved;
    )
  };

  struct Shared {
    Pipeline pipeline;
    pk::Select<(C::solvers > 0), Solver<C>[pk::max(C::solvers, 1)], pk::NoShared> solvers;
  };

  static PK_DEVICE void advance(Team& team, const Args& args, const Job& job, int step, State<C>& s,
                                const KeyTile<C>& q, const KeyTile<C>& k, const ValueTile<C>& v,
                                const SquareTile<C>& inverse, const SquareTile<C>& scores,
                                const StateFactors<C::chunk>& factors) {
    constexpr bool gives_out = !C::records;
    typename State<C>::Operand state_operands[State<C>::at_once];
    ValuesOperand<C> values, written;
    Tile found[1 + gives_out], e;
    Tile &predicted = found[0], &o = found[gives_out];
    team.forget_addresses();
    if constexpr (C::records) s.record(team, args.scan, job, step);
    TokenFactors<C> of_keys, of_queries, of_written;
    const auto load = [&] {
      of_keys.load(team, factors, state::key);
      team.load(e, pk::transposed(v));
    };
    if constexpr (gives_out) s.read(team, state_operands, found, {&k, &q}, load);
    else s.read(team, state_operands, found, {&k}, load);

    team.template wait<gives_out * State<C>::at_once>(predicted);
    of_keys.scale(team, predicted);
    team.for_each(e, predicted, [](float& x, float y, pk::Position) { x -= y; });
    team.to_operand(values, e);
    if constexpr (gives_out) of_queries.load(team, factors, state::query);
    const float whole = *factors.at(state::whole, 0);
    team.multiply(e, values, pk::transposed(inverse));

    s.decay(team, whole);
    if constexpr (gives_out) team.template wait<1>(o), of_queries.scale(team, o);
    of_written.load(team, factors, state::written);
    team.wait(e);
    if constexpr (gives_out) team.to_operand(values, e), team.mma(o, values, pk::transposed(scores));
    else o = e;

    of_written.scale(team, e);
    team.to_operand(written, e);
    s.add(team, written, k);
    if constexpr (gives_out) team.template wait<State<C>::parts>(o);
    team.write_transposed(job.out(args.scan, step), o);
    s.wait(team);
  }

  // The same part of `shared`, at an address that the compiler knows all lanes to have.
  template <class T> static PK_DEVICE const T& uniform(const Shared& shared, const T& part) {
    const auto* start = reinterpret_cast<const char*>(&shared);
    return *reinterpret_cast<const T*>(start + pk::uniform(int(reinterpret_cast<const char*>(&part) - start)));
  }

  // A solve is mostly waiting, so where there is room, two subteams solve a chunk each at the same time.
  template <class Q, class K, class V>
  static PK_DEVICE void solve_and_scan(Team& team, const Args& args, Shared& shared, const Job& job, State<C>& s, Q q,
                                       K k, V v) {
    static_assert(C::solvers <= 2 && C::solvers <= C::stages);
    constexpr int subteam_waves = Solver<C>::Rows::waves;
    const bool takes_part = C::solvers * subteam_waves == C::waves || team.wave() < C::solvers * subteam_waves;
    const int mine = team.wave() / subteam_waves % C::solvers;
    const bool keeps_gates = takes_part && Solver<C>::keeps_gates(team);
    const bool saves = C::records && takes_part && job.first_value == 0;
    Solver<C>& solver = shared.solvers[mine];
    Gates<C> gates;
    if (keeps_gates) gates.load(args.gates, job.span, job.head, mine), solver.take(gates, args.gates);
    team.sync();

    PK_ROLLED for (int first = 0; first < job.chunks; first += C::solvers) {
      const int count = pk::min(job.chunks - first, +C::solvers);
      pk::acquire(q, k);
      const KeyTile<C>&first_q = uniform(shared, q.tile()), &first_k = uniform(shared, k.tile());
      if (count > 1) pk::acquire(q, k);
      const KeyTile<C>&last_q = uniform(shared, q.tile()), &last_k = uniform(shared, k.tile());
      const auto q_of = [&](int n) -> auto& { return n == 0 ? first_q : last_q; };
      const auto k_of = [&](int n) -> auto& { return n == 0 ? first_k : last_k; };

      team.forget_addresses();
      solver.solve(team, takes_part, q_of(mine), k_of(mine), args.gates.normalizes, [&] {
        if (keeps_gates) gates.load(args.gates, job.span, job.head, first + C::solvers + mine);
      });
      if (keeps_gates) {
        if (saves && mine < count) solver.save_factors(args.solved, job.slot(first + mine), job.head);
        solver.take(gates, args.gates);
      }
      team.sync();
      if (saves && mine < count) solver.save_squares(args.solved, job.slot(first + mine), job.head);

      PK_ROLLED for (int n = 0; n < count; ++n) {
        const Solver<C>& solved = shared.solvers[n];
        v.acquire();
        advance(team, args, job, first + n, s, q_of(n), k_of(n), v.tile(), solved.inverse, solved.scores,
                solved.state_factors);
        pk::release(q, k, v);
      }
    }
  }

  // Compilers would not inline a lambda of this size.
  struct Work {
    const Args& args;
    Shared& shared;

    template <class... Rings> PK_DEVICE void operator()(const Job& job, Team& team, Rings... rings) const {
      if (job.span.is_outside()) return job.write_zeros(args.scan);
      team.allow_tf32(C::tf32);
      State<C> s;
      s.load(team, args.scan, job);
      if constexpr (C::solvers > 0) {
        solve_and_scan(team, args, shared, job, s, rings...);
      } else {
        PK_ROLLED for (int step = 0; step < job.chunks; ++step) {
          pk::acquire(rings...);
          advance(team, args, job, step, s, rings.tile()...);
          pk::release(rings...);
        }
      }
      s.store(team, args.scan, job);
    }
  };

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const auto describe = [&](int number) { return Job::describe(args.scan, number); };
    const auto loads = [&](const Job& job) { return job.template loads<C::solvers == 0>(args.scan); };
    shared.pipeline.run(args.scan.jobs, describe, loads, Work{args, shared});
  }
};

}  // namespace delta_rule
