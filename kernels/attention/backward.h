// Attention's backward pass. With P the weights, recomputed from the lse, and dP = dO V^T:
//   dS = P (dP - delta),   dV = P^T dO,   dK = scale dS^T Q,   dQ = scale dS K.
// Tiles of P and dS are kept transposed, a row for each key, so that they are left factors where they lie.
//
// Config: Element, tf32; QueryRing, KeyRing, ValueRing, StatisticsRing; Buffers for dS, of which a second saves a
// barrier; Weight, the type in which P waits for dP; resident; and that of the headers beside this file.
#pragma once
#include "attention/backward_elements.h"

namespace attention {

template <class C> struct Backward {
  using Element = typename C::Element;
  using Team = pk::Team<C::waves>;
  using Args = BackwardArgs<C>;
  using Job = BackwardJob<C>;
  using Elements = BackwardElements<C>;
  using QueryTeam = QueryTeamOf<C::waves, Job::queries>;
  using QueryRing = typename C::QueryRing;
  using Pipeline =
      pk::Pipeline<Team, QueryRing, QueryRing, typename C::StatisticsRing, typename C::KeyRing, typename C::ValueRing>;
  static constexpr int threads = Pipeline::threads, resident = C::resident;

  struct Shared {
    typename C::Buffers ds;
    Pipeline pipeline;
  };
  static constexpr int buffers = sizeof(Shared::ds) / sizeof(Shared::ds[0]);

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    if (pk::thread_index() == 0) args.prefetch();
    pk::await_earlier_kernels();
    const auto describe = [&](int number) { return Job::describe(args, number); };
    const auto loads = [&](const Job& job) { return job.loads(args); };
    pk::uint32 buffers_used = 0;

    const auto work = [&](const Job& job, Team& team, auto q, auto dout, auto statistics, auto k, auto v) {
      team.allow_tf32(C::tf32);
      QueryTeam query_team = team.template regrouped<QueryTeam>();
      pk::SumsOf<Team, Element, Job::keys, C::slice> dk = {}, dv = {};
      pk::SumsOf<QueryTeam, Element, Job::queries, C::slice> dq = {};
      const auto slice_of = [&](auto ring) -> decltype(auto) { return pk::slice<C::slice>(ring.tile(), job.slice); };

      if (job.steps() > 0) C::for_keys ? pk::acquire(k, v) : pk::acquire(q, dout, statistics);
      PK_ROLLED for (int n = 0; n < job.steps(); ++n) {
        C::for_keys ? pk::acquire(q, dout, statistics) : pk::acquire(k, v);
        if (C::is_crowded) team.forget_addresses(), query_team.forget_addresses();
        Elements elements{team, args, job, job.step(args, n)};
        typename Elements::Scores p, ds;
        team.multiply(p, k.tile(), pk::transposed(q.tile()));
        team.multiply(ds, v.tile(), pk::transposed(dout.tile()));
        team.template wait<1>(p);
        elements.weigh(p, statistics.tile());
        team.wait(ds);
        elements.differentiate(ds, team.template rounded<typename C::Weight>(p), statistics.tile());

        pk::OperandOf<Team, Element, Job::keys, Job::queries> p_factor, ds_factor;
        const auto add_dv = [&] {
          team.to_operand(p_factor, elements.surviving(p));
          team.mma(dv, p_factor, slice_of(dout));
          team.to_operand(ds_factor, ds);
        };
        const auto add_dk = [&] { team.mma(dk, ds_factor, slice_of(q)); };
        const auto multiply_dq = [&] {  // it sums over keys, which the waves share, so dS goes through shared memory
          auto& buffer = shared.ds[buffers_used++ % buffers];
          if (buffers == 1) team.sync();
          team.store(buffer, ds);
          team.sync();
          if (C::for_keys) query_team.multiply(dq, pk::transposed(buffer), slice_of(k));
          else query_team.mma(dq, pk::transposed(buffer), slice_of(k));
        };
        const auto send_dq = [&] { query_team.add_to_sum(job.query_sum(args, elements.step), dq); };

        if constexpr (!C::for_keys) multiply_dq(), query_team.wait(dq);
        else if constexpr (!C::for_queries) add_dv(), add_dk();
        else pk::software_pipeline(team, args.jobs, add_dv, add_dk, multiply_dq, dq, send_dq);
        if (C::for_keys) team.wait(dk, dv);
        C::for_keys ? pk::release(q, dout, statistics) : pk::release(k, v);
      }
      if (job.steps() > 0) C::for_keys ? pk::release(k, v) : pk::release(q, dout, statistics);

      if (C::for_keys) {
        const float dk_scale = args.scoring.scale, dv_scale = C::dropout ? args.scoring.kept_scale : 1.0f;
        team.write(job.rows_of(args.k_gradient), dk, [&](float x, pk::Position) { return x * dk_scale; });
        team.write(job.rows_of(args.v_gradient), dv, [&](float x, pk::Position) { return x * dv_scale; });
      } else if (job.steps() > 0) {
        query_team.add_to_sum(job.query_sum(args, job.step(args, 0)), dq);
      }
    };
    shared.pipeline.run(args.jobs, describe, loads, work);
  }
};

}  // namespace attention
