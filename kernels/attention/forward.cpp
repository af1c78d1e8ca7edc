// Attention's forward pass, as in FlashAttention. A job keeps one tile of queries, and for each tile of keys:
//   S = Q K^T,   P = exp(S - top),   O = shrink O + P V,
// where `top` is each row's highest score so far, and `shrink` makes up for its rise. Then O is divided by P's total.
//
// Parameters: ELEMENT, TF32; HEAD_SIZE and VALUE_SIZE, which the real sizes are padded to; QUERIES and KEYS, the tiles'
// rows; QUERY_STAGES, STAGES, RESIDENT; and those of the headers beside this file.
#include <portakern.h>

#include "attention/forward_elements.h"

using Pipeline =
    pk::Pipeline<Team, pk::Ring<KeyTile, STAGES>, pk::Ring<ValueTile, STAGES>, pk::Ring<QueryTile, QUERY_STAGES>>;

// Where products are asynchronous, P V lags by a step, and runs under the next step's softmax.
constexpr bool lags = Team::asynchronous && sizeof(ELEMENT) == 2;

PK_KERNEL(attention_forward, Args, Pipeline, Pipeline::threads, RESIDENT) {
  const auto describe = [&](int number) { return Job::describe(args, number); };
  const auto plan = [&](const Job& job) { return job.loads(args); };

  shared.run(args.jobs, describe, plan, [&](const Job& job, Team& team, auto k, auto v, auto q) {
    team.allow_tf32(TF32);
    Softmax softmax{SCALE_FIRST ? pk::log2_e : args.scoring.scale * pk::log2_e, sizeof(ELEMENT) == 4};
    if ((KEY_COUNTS && job.has_lost_keys) || (PAGE_SIZE && job.has_bad_page(args)))
      softmax.total = Softmax::PerRow(pk::not_a_number());
    Scores s;
    Team::Operand<ELEMENT, QUERIES, KEYS> p;
    Team::Tile<float, QUERIES, VALUE_SIZE> o = {};

    const auto start_pv = [&] { pk::acquire(v), team.mma(o, p, v.tile()); };
    const auto finish_pv = [&] { team.wait(o), pk::release(v); };
    const auto take_step = [&](int step, auto owes_pv) {
      pk::acquire(k);
      team.in_turn([&] {
        team.multiply(s, q.tile(), pk::transposed(k.tile()));
        if (owes_pv) start_pv();
      });
      team.wait<decltype(owes_pv)::value>(s);
      pk::release(k);

      const Elements elements(team, args, job, step);
      elements.adjust(s);
      softmax.absorb(team, s);
      if (DROPOUT) elements.drop_out(s);

      if (owes_pv) finish_pv();
      if (owes_pv || !lags) team.for_each(o, [&](float& x, pk::Position at) { x *= softmax.shrink[at]; });
      team.to_operand(p, s);
      if (!lags) start_pv(), finish_pv();
    };

    if (job.route.count > 0) {
      pk::acquire(q);
      if (lags) take_step(0, pk::Constant<false>{});
      PK_ROLLED for (int step = lags; step < job.route.count; ++step) take_step(step, pk::Constant<lags>{});
      pk::release(q);
      if (lags) start_pv();
    }
    const auto share = normalise(team, softmax, args, job);  // under the last product
    if (lags) team.wait(o);
    if (lags && job.route.count > 0) pk::release(v);
    team.write(job.output(args), o, [&](float x, pk::Position at) { return x * share[at]; });
  });
}
