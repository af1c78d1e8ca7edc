// Attention's forward pass. A job takes one tile of queries past the keys, with the softmax done online.
//
// Parameters: ELEMENT, TF32; HEAD_SIZE and VALUE_SIZE, which the real sizes are padded to; QUERIES and KEYS, the tiles'
// rows; WAVES, QUERY_STAGES, STAGES, RESIDENT; SINKS; and those of the headers beside this file.
#include <portakern.h>

#include "attention/forward_job.h"
#include "attention/online_softmax.h"

using Team = pk::Team<WAVES>;
using Pipeline =
    pk::Pipeline<Team, pk::Ring<KeyTile, STAGES>, pk::Ring<ValueTile, STAGES>, pk::Ring<QueryTile, QUERY_STAGES>>;
using Scores = Team::Tile<float, QUERIES, KEYS>;
using Sums = Team::Tile<float, QUERIES, VALUE_SIZE>;
using Softmax = OnlineSoftmax<Team, QUERIES>;

// Turns the products of one step into its weights.
PK_DEVICE void weigh(Team& team, Scores& scores, Softmax& softmax, const Args& args, const Job& job, int step) {
  const Sequence& sequence = job.sequence;
  const Route::Stop stop = job.stop(args, step);
  const int first_key = job.first_key(stop);
  const auto for_each_pair = [&](auto f) {
    team.for_each(scores, [&](float& s, pk::Position at) {
      f(s, Pair{job.head(at.row), job.query(at.row), first_key + at.col});
    });
  };

  float unused;
  if (SCALE_FIRST) for_each_pair([&](float& s, Pair pair) { s = args.scoring.rescored(s, sequence, pair, unused); });
  if (stop.reads_mask) for_each_pair([&](float& s, Pair pair) { s = args.scoring.masked(s, sequence, pair); });
  if (!args.sequences.all_see(sequence, job.query(0), job.query(QUERIES - 1), {first_key, first_key + KEYS}))
    team.for_each(scores, [&](float& s, pk::Position at) {
      const Span seen = args.sequences.keys_seen(sequence, job.query(at.row), job.query(at.row));
      if (at.col >= seen.end - first_key || (WINDOW && at.col < seen.begin - first_key)) s = -pk::infinity();
    });
  softmax.absorb(team, scores);
  const Dropout dropout(args.scoring, sequence);
  if (DROPOUT) for_each_pair([&](float& weight, Pair pair) { weight = dropout.keeps(pair) ? weight : 0.0f; });
}

// Writes the lse, and gives what each row's sums are to be multiplied by.
PK_DEVICE Softmax::PerRow normalise(Team& team, Softmax& softmax, const Args& args, const Job& job) {
  Softmax::PerRow share, lse, residual;
  team.reduce_rows(softmax.total, pk::Add{});
  team.for_each_row(share, [&](pk::Position at) {
    const float top = softmax.top[at] * (SCALE_FIRST ? 1.0f : args.scoring.scale);
    const float sink = SINKS && job.split == 0 ? *args.sinks.at(job.head(at.row)) : -pk::infinity();
    const auto end = Normaliser::of(top, softmax.total[at], sink);
    share[at] = DROPOUT ? end.share * args.scoring.kept_scale : end.share;
    lse[at] = end.lse, residual[at] = end.residual;
  });
  team.for_each_row(share, [&](pk::Position at) {
    if (at.col != 0 || at.row >= job.rows() || (SLICES > 1 && job.slice > 0)) return;
    const int head = job.head(at.row), row = job.sequence.query_row(job.query(at.row));
    *args.lse.at(job.output_batch(args), head, row) = lse[at];
    if (keeps_residual || SPLIT) *args.residual.at(job.output_batch(args), head, row) = residual[at];
  });
  return share;
}

PK_KERNEL(attention_forward, Args, Pipeline, Pipeline::threads, RESIDENT) {
  const auto describe = [&](int number) { return Job::describe(args, number); };
  const auto plan = [&](const Job& job) { return job.loads(args); };

  shared.run(args.jobs, describe, plan, [&](const Job& job, Team& team, auto k, auto v, auto q) {
    team.allow_tf32(TF32);
    Softmax softmax{SCALE_FIRST ? pk::log2_e : args.scoring.scale * pk::log2_e, sizeof(ELEMENT) == 4};
    if (PAGE_SIZE && job.has_bad_page(args)) softmax.total = Softmax::PerRow(pk::not_a_number());
    Scores scores;
    Team::Operand<ELEMENT, QUERIES, KEYS> weights;
    Sums sums = {};

    const auto score = [&] { team.multiply(scores, q.tile(), pk::transposed(k.tile())); };
    const auto rescale = [&] { team.for_each(sums, [&](float& x, pk::Position at) { x *= softmax.shrink[at]; }); };
    const auto gather = [&] {
      pk::acquire(v);
      team.mma(sums, weights, v.tile());
    };
    const auto gathered = [&] {
      team.wait(sums);
      pk::release(v);
    };

    // Where products are asynchronous, a step's values are gathered during the next step's softmax.
    constexpr bool overlaps = Team::asynchronous && sizeof(ELEMENT) == 2;
    const auto take_step = [&](int step, auto gathers_last) {
      pk::acquire(k);
      team.in_turn([&] {
        score();
        if (gathers_last) gather();
      });
      team.wait<decltype(gathers_last)::value>(scores);
      pk::release(k);
      weigh(team, scores, softmax, args, job, step);
      if (gathers_last) gathered();
      if (gathers_last || !overlaps) rescale();
      team.to_operand(weights, scores);
      if (!overlaps) gather(), gathered();
    };

    if (job.route.count > 0) {
      pk::acquire(q);
      if (overlaps) take_step(0, pk::Constant<0>{});
      PK_ROLLED for (int step = overlaps; step < job.route.count; ++step) take_step(step, pk::Constant<overlaps>{});
      pk::release(q);
      if (overlaps) gather();
    }
    const auto share = normalise(team, softmax, args, job);  // under the last product
    if (overlaps) team.wait(sums);
    if (overlaps && job.route.count > 0) pk::release(v);
    team.write(job.output(args), sums, [&](float x, pk::Position at) { return x * share[at]; });
  });
}
