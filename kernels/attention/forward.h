// Attention's forward pass, as in FlashAttention. A job keeps one tile of queries, and for each tile of keys:
//   S = Q K^T,   P = exp(S - row_max),   O = scores_scale O + P V,
// where scores_scale makes up for the rise of row_max. Then O is divided by P's row sums.
//
// Config: Element, tf32; QueryRing, KeyRing, ValueRing; resident; and that of the headers beside this file.
#pragma once
#include "attention/forward_elements.h"

namespace attention {

template <class C> struct Forward {
  using Element = typename C::Element;
  using Team = pk::Team<C::waves>;
  using Args = ForwardArgs<C>;
  using Job = ForwardJob<C>;
  using Shared = pk::Pipeline<Team, typename C::KeyRing, typename C::ValueRing, typename C::QueryRing>;
  static constexpr int threads = Shared::threads, resident = C::resident;

  static PK_DEVICE void run(const Args& args, Shared& pipeline) {
    if (pk::thread_index() == 0) args.k.prefetch(), args.q.prefetch(), args.v.prefetch();
    pk::await_earlier_kernels();
    const auto describe = [&](int number) { return Job::describe(args, number); };
    const auto loads = [&](const Job& job) { return job.loads(args); };

    pipeline.run(args.jobs, describe, loads, [&](const Job& job, Team& team, auto k, auto v, auto q) {
      team.allow_tf32(C::tf32);
      const ForwardElements<C> elements{team, args, job};
      auto softmax = elements.new_softmax();
      pk::TileOf<Team, float, Job::queries, Job::keys> s;
      pk::OperandOf<Team, Element, Job::queries, Job::keys> p;
      pk::SumsOf<Team, Element, Job::queries, Job::value_size> o = {};
      pk::PerRowOf<Team, Job::queries> normalizer;

      const auto scores = pk::stage(s, k, [&] { team.multiply(s, q.tile(), pk::transposed(k.tile())); }).holding(q);
      const auto weights = [&](int step) {
        elements.apply_options(s, step);
        softmax.update(team, s);
        if (C::dropout) elements.drop_out(s, step);
      };
      const auto values = pk::stage(o, v, [&] { team.mma(o, p, v.tile()); }).after([&](bool is_first) {
        if (!is_first) softmax.rescale(team, o);
        team.to_operand(p, s);
      });
      pk::software_pipeline(team, job.tiles.count, scores, weights, values,
                            [&] { normalizer = elements.finish(softmax); });

      team.write(job.output(args), o, [&](float x, pk::Position at) { return x * normalizer[at]; });
    });
  }
};

}  // namespace attention
