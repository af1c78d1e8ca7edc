// Attention's forward pass. A job takes one tile of queries past the keys, with the softmax done online.
//
// Parameters: ELEMENT; HEAD_SIZE, which the real head sizes are padded to; QUERIES and KEYS, the tiles' rows;
// WAVES, QUERY_STAGES, STAGES, RESIDENT; SCALE_FIRST, for a scale that does not keep the scores' order.
#include <portakern.h>

using Team = pk::Team<WAVES>;
using QueryTile = pk::SharedTile<ELEMENT, QUERIES, HEAD_SIZE>;
using KeyTile = pk::SharedTile<ELEMENT, KEYS, HEAD_SIZE>;
using Pipeline = pk::Pipeline<Team, pk::Ring<QueryTile, QUERY_STAGES>, pk::Ring<KeyTile, STAGES>, pk::Ring<KeyTile, STAGES>>;
using Scores = Team::Tile<float, QUERIES, KEYS>;
using Output = Team::Tile<float, QUERIES, HEAD_SIZE>;
using PerQuery = Team::PerRow<QUERIES>;

struct Args {
  pk::Source<QueryTile, 4> q;  // [B, H, Tq, D]
  pk::Source<KeyTile, 4> k, v;
  pk::Tensor<ELEMENT, 4> out;
  pk::Tensor<float, 3> lse;  // optional
  float scale;
  int diagonal;  // query i sees keys up to i + diagonal
  int section;   // heads whose keys and values fit in the cache together
  pk::Jobs jobs;
};

// Jobs go through the heads a section at a time, and within a section the longest go first.
struct Job {
  int batch, head, first_query, steps;

  PK_DEVICE Job(const Args& args, pk::uint32 number) {
    const pk::uint32 heads = args.q.size(1), tiles = pk::ceil_div(args.q.size(2), QUERIES);
    const pk::uint32 first = number / (args.section * tiles) * args.section, within = number - first * tiles;
    const pk::uint32 width = pk::min<pk::uint32>(args.section, args.q.size(0) * heads - first);
    batch = (first + within % width) / heads;
    head = (first + within % width) % heads;
    first_query = (tiles - 1 - within / width) * QUERIES;
    steps = pk::ceil_div(visible_keys(args, pk::min(first_query + QUERIES, args.q.size(2)) - 1), KEYS);
  }

  static PK_DEVICE int visible_keys(const Args& args, int query) {
    return pk::clamp(query + args.diagonal + 1, 0, args.k.size(2));
  }
};

struct OnlineSoftmax {
  float to_log2;                  // what turns a score into a power of two
  PerQuery top{-pk::infinity()};  // the highest score so far
  PerQuery total;                 // this lane's share of the weights so far
  PerQuery shrink;                // what the last absorb() did to earlier weights

  // Turns scores into weights.
  PK_DEVICE void absorb(Team& team, Scores& scores) {
    PerQuery highest = top, offset;
    team.for_each(scores, [&](float s, pk::Position at) { highest[at] = pk::max(highest[at], s); });
    team.reduce_rows(highest, pk::Max{});
    bool huge = false;
    team.for_each_row(top, [&](pk::Position at) {
      const float before = top[at];
      top[at] = highest[at];
      if (highest[at] == -pk::infinity()) highest[at] = 0.0f;
      shrink[at] = pk::exp2((before - highest[at]) * to_log2);
      total[at] *= shrink[at];
      offset[at] = -highest[at] * to_log2;
      huge |= pk::abs(offset[at]) > 256.0f;
    });
    if (huge) {  // the offset's rounding would show, so spend an instruction on subtracting first
      team.for_each(scores, [&](float& s, pk::Position at) { s -= highest[at]; });
      offset = PerQuery();
    }
    team.for_each(scores, [&](float& s, pk::Position at) { total[at] += s = pk::exp2(pk::fma(s, to_log2, offset[at])); });
  }
};

PK_KERNEL(attention, Args, Pipeline, Pipeline::threads, RESIDENT) {
  const auto plan = [&](int number) {
    const Job job(args, number);
    const int kv_head = job.head / (args.q.size(1) / args.k.size(1));
    return pk::loads(args.q.tile_at(job.batch, job.head, job.first_query, 0).down(job.steps > 0),
                     args.k.tile_at(job.batch, kv_head, 0, 0).down(job.steps),
                     args.v.tile_at(job.batch, kv_head, 0, 0).down(job.steps));
  };

  shared.run(args.jobs, plan, [&](int number, Team& team, auto q, auto k, auto v) {
    const Job job(args, number);
    OnlineSoftmax softmax{SCALE_FIRST ? pk::log2_e : args.scale * pk::log2_e};
    Scores scores;
    Team::Operand<ELEMENT, QUERIES, KEYS> weights;
    Output out = {};

    const auto score = [&] { team.multiply(scores, q.tile(), pk::transposed(k.tile())); };
    const auto gather = [&] { team.mma(out, weights, v.tile()); };
    const auto weigh = [&](int first_key) {
      if (SCALE_FIRST) team.for_each(scores, [&](float& s, pk::Position) { s *= args.scale; });
      if (first_key + KEYS > Job::visible_keys(args, job.first_query))
        team.for_each(scores, [&](float& s, pk::Position at) {
          if (at.col >= Job::visible_keys(args, job.first_query + at.row) - first_key) s = -pk::infinity();
        });
      softmax.absorb(team, scores);
    };

    if (job.steps > 0) {
      pk::acquire(q, k);
      team.in_turn(score);
      team.wait(scores);
      pk::release(k);
      weigh(0);
      team.to_operand(weights, scores);

      // One tile's values are gathered while the next tile's scores are weighed.
      for (int step = 1; step < job.steps; ++step) {
        pk::acquire(k, v);
        team.in_turn([&] {
          if (Team::asynchronous) score(), gather();
          else gather(), score();  // frees the weights' registers first
        });
        team.wait<1>(scores);
        pk::release(k);
        weigh(step * KEYS);
        team.wait(out);
        pk::release(v);
        team.for_each(out, [&](float& x, pk::Position at) { x *= softmax.shrink[at]; });
        team.to_operand(weights, scores);
      }

      pk::release(q);
      pk::acquire(v);
      gather();
      team.wait(out);
      pk::release(v);
    }

    PerQuery share;
    team.reduce_rows(softmax.total, pk::Add{});
    team.for_each_row(share, [&](pk::Position at) {
      const float total = softmax.total[at];
      share[at] = total == 0.0f ? 0.0f : pk::reciprocal(total);
      if (args.lse.data && at.col == 0 && job.first_query + at.row < args.q.size(2))
        *args.lse.at(job.batch, job.head, job.first_query + at.row) =
            softmax.top[at] * (SCALE_FIRST ? 1.0f : args.scale) + pk::log2(total) * pk::ln_2;
    });
    team.write(args.out.matrix(job.batch, job.head).from(job.first_query, 0), out,
               [&](float x, pk::Position at) { return x * share[at]; });
  });
}
