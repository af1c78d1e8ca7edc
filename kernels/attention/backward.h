// Attention's backward pass. With P the weights, recomputed from the lse, and dP = dO V^T:
//   dS = P (dP - delta),   dV = P^T dO,   dK = scale dS^T Q,   dQ = scale dS K.
// Tiles of P and dS are kept transposed, a row for each key, so that they are left factors where they lie.
//
// Config: Element, tf32; QueryRing, GradientRing, KeyRing, ValueRing, StatisticsRing, MaskRing; Buffers for dS, of which
// a second saves a barrier; Weight, the type in which P waits for dP; is_lean, if dP must wait until P has that type;
// splits, if floats of Q and dO go into pk::SplitTiles;
// depth and value_depth, the columns of K and of V that hold anything; resident; and that of the headers beside this file.
#pragma once
#include "attention/backward_elements.h"
#include "attention/query_team.h"

namespace attention {

template <class C> struct Backward {
  using Element = typename C::Element;
  using Args = BackwardArgs<C>;
  using Job = BackwardJob<C>;
  using Elements = BackwardElements<C>;
  using Team = typename Elements::Team;
  using QueryTeam = QueryTeamOf<C::waves, Job::queries>;
  template <class Ring> using Following = pk::Ring<typename Ring::Tile, Ring::stages, true>;  // to free registers
  template <class... More>
  using AllAnd = pk::Pipeline<Team, typename C::QueryRing, Following<typename C::GradientRing>,
                              Following<typename C::StatisticsRing>, typename C::KeyRing, typename C::ValueRing, More...>;
  using Pipeline = pk::Select<C::stages_mask, AllAnd<typename C::MaskRing>, AllAnd<>>;
  static constexpr int threads = Pipeline::threads, resident = C::resident, pieces = C::slice / C::piece;
  static_assert(C::for_keys || pieces == 1, "a job that keeps its queries keeps all their sums");

  struct Rings {
    typename C::Buffers ds;
    Pipeline pipeline;
  };
  struct WithSplitTiles : Rings {
    pk::SplitTile<Job::queries, C::QueryRing::Tile::cols> q;
    pk::SplitTile<Job::queries, C::GradientRing::Tile::cols> dout;
  };
  using Shared = pk::Select<C::splits, WithSplitTiles, Rings>;
  static constexpr int buffers = sizeof(Shared::ds) / sizeof(Shared::ds[0]);

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    if (pk::thread_index() == 0) args.prefetch();
    pk::await_earlier_kernels();
    const auto describe = [&](int number) { return Job::describe(args, number); };
    const auto loads = [&](const Job& job) { return job.loads(args); };
    pk::uint32 buffers_used = 0;

    const auto work = [&](const Job& given, Team& team, auto q, auto dout, auto statistics, auto k, auto v,
                          auto... mask) {
      const Job job = given.lightened(args);
      team.allow_tf32(C::tf32);
      QueryTeam query_team = team.template regrouped<QueryTeam>();
      pk::SumsOf<Team, Element, Job::keys, C::slice> dk = {};
      pk::SumsOf<Team, Element, Job::keys, C::value_slice> dv = {};
      pk::SumsOf<QueryTeam, Element, Job::queries, C::piece> dq = {};

      if (job.steps() > 0) C::for_keys ? pk::acquire(k, v) : pk::acquire(q, dout, statistics);
      PK_ROLLED for (int n = 0; n < job.steps(); ++n) {
        C::for_keys ? pk::acquire(q, dout, statistics) : pk::acquire(k, v);
        if (C::is_crowded) team.forget_addresses(), query_team.forget_addresses();
        Elements elements{team, args, job, job.step(args, n)};
        if constexpr (C::splits) {
          team.sync();
          team.split(shared.q, q.tile()), team.split(shared.dout, dout.tile());
          team.sync();
        }
        const auto queries = [&]() -> decltype(auto) {
          if constexpr (C::splits) return (shared.q);
          else return q.tile();
        };
        const auto gradients = [&]() -> decltype(auto) {
          if constexpr (C::splits) return (shared.dout);
          else return dout.tile();
        };
        typename Elements::Scores p, ds;
        const auto start_dp = [&] {
          team.template multiply_part<0, C::value_depth>(ds, v.tile(), pk::transposed(gradients()));
        };
        team.template multiply_part<0, C::depth>(p, k.tile(), pk::transposed(queries()));
        if (!C::is_lean) start_dp();
        team.template wait<!C::is_lean>(p);
        elements.weigh(p, statistics.tile(), mask...);
        const auto weights = team.template rounded<typename C::Weight>(p);
        if (C::is_lean) start_dp();
        team.wait(ds);
        elements.differentiate(ds, weights, statistics.tile());

        // Where waves share a key's queries, P and dS are left factors only by way of shared memory.
        constexpr bool is_shared = C::wave_cols > 1;
        pk::OperandOf<Team, Element, Job::keys, Job::queries> p_factor, ds_factor;
        auto& ds_buffer = shared.ds[is_shared ? 0 : buffers_used++ % buffers];
        const auto share = [&] {
          if (buffers == 1 || is_shared) team.sync();
          if (is_shared && C::for_keys) team.store(shared.ds[buffers - 1], elements.surviving(p));
          team.store(ds_buffer, ds);
          team.sync();
        };
        const auto add_dv = [&] {
          const auto& own = pk::slice<C::value_slice>(gradients(), job.slice);
          if constexpr (is_shared) {
            share(), team.mma(dv, shared.ds[1], own);
          } else {
            team.to_operand(p_factor, elements.surviving(p));
            team.mma(dv, p_factor, own);
            team.to_operand(ds_factor, ds);
          }
        };
        const auto add_dk = [&] {
          if constexpr (is_shared) team.mma(dk, ds_buffer, pk::slice<C::slice>(queries(), job.slice));
          else team.mma(dk, ds_factor, pk::slice<C::slice>(queries(), job.slice));
        };
        const auto start_dq = [&](int piece = 0) {  // it sums over keys, which the waves share
          if (piece == 0 && !(is_shared && C::for_keys)) share();
          const auto& keys = pk::slice<C::piece>(k.tile(), job.slice * pieces + piece);
          if (C::for_keys) query_team.multiply(dq, pk::transposed(ds_buffer), keys);
          else query_team.mma(dq, pk::transposed(ds_buffer), keys);
        };
        const auto send_dq = [&](int piece = 0) {
          query_team.add_to_sum(job.query_sum(args, elements.step, piece), dq);
        };

        if constexpr (!C::for_keys) start_dq(), query_team.wait(dq);
        else if constexpr (!C::for_queries) add_dv(), add_dk();
        else pk::software_pipeline(team, args.jobs, add_dv, add_dk, start_dq, dq, send_dq);
        if (C::for_keys) team.wait(dk, dv);
        C::for_keys ? pk::release(q, dout, statistics) : pk::release(k, v);
        PK_UNROLL for (int piece = 1; piece < pieces && C::for_queries; ++piece)
          start_dq(piece), query_team.wait(dq), send_dq(piece);
      }
      if (job.steps() > 0) C::for_keys ? pk::release(k, v) : pk::release(q, dout, statistics);

      if (C::for_keys) {
        const float dk_scale = args.scoring.scale, dv_scale = C::dropout ? args.scoring.kept_scale : 1.0f;
        team.write(job.rows_of(args.k_gradient, C::slice), dk, [&](float x, pk::Position) { return x * dk_scale; });
        team.write(job.rows_of(args.v_gradient, C::value_slice), dv,
                   [&](float x, pk::Position) { return x * dv_scale; });
      } else if (job.steps() > 0) {
        query_team.add_to_sum(job.query_sum(args, job.step(args, 0), 0), dq);
      }
    };
    shared.pipeline.run(args.jobs, describe, loads, work);
  }
};

}  // namespace attention
