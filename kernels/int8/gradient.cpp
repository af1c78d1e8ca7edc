// out = g (w scales): a linear layer's gradient to its input. The int8 weights become floats a tile at a time.
//
// Parameters: ELEMENT, OUTPUT; ROWS, COLS and DEPTH, the tiles' sides; WAVE_ROWS, STAGES.
#include <portakern.h>

#include "int8/job.h"

using Team = pk::Team<WAVE_ROWS>;
using GradientTile = pk::SharedTile<ELEMENT, ROWS, DEPTH>;
using WeightTile = pk::SharedTile<pk::int8, DEPTH, COLS>;
using Pipeline = pk::Pipeline<Team, pk::Ring<GradientTile, STAGES>, pk::Ring<WeightTile, STAGES>>;

struct Args {
  pk::Source<GradientTile, 2> g;      // [M, N]
  pk::Source<WeightTile, 2> w;        // [N, K]
  pk::Tensor<const float, 2> scales;  // [N, blocks]
  pk::Tensor<OUTPUT, 2> out;          // [M, K]
  int block;
  pk::Jobs jobs;
};

struct Shared {
  pk::SharedTile<ELEMENT, DEPTH, COLS> floats[2];  // one is filled while the other is multiplied
  Pipeline pipeline;
};

template <class Tile> PK_DEVICE void convert(Tile& to, const WeightTile& from, const Args& args, int row, int col) {
  constexpr int width = pk::vector_size<ELEMENT>, per_row = COLS / width;
  PK_ROLLED for (pk::uint32 i = pk::thread_index(); i < DEPTH * per_row; i += Team::threads) {
    const int r = i / per_row, c = i % per_row * width;
    const bool exists = row + r < args.w.size(0) && col + c < args.w.size(1);
    const float scale = exists ? *args.scales.at(row + r, (col + c) / args.block) : 0.0f;
    const auto bytes = pk::load_vector<width>(from.at(r, c));
    pk::store_vector(to.at(r, c), pk::Vector<ELEMENT, width>::of([&](int e) { return bytes.as_float(e) * scale; }));
  }
}

PK_KERNEL(int8_gradient, Args, Shared, Pipeline::threads, 1) {
  const auto describe = [&](int n) { return Job::describe(n, args.out.size[0], args.out.size[1], args.w.size(0)); };
  const auto plan = [&](const Job& job) {
    return pk::loads(args.g.tile_at(job.row, 0).across(job.steps), args.w.tile_at(0, job.col).down(job.steps));
  };
  pk::uint32 tiles_made = 0;

  shared.pipeline.run(args.jobs, describe, plan, [&](const Job& job, Team& team, auto g, auto w) {
    Team::Tile<float, ROWS, COLS> sum = {};
    PK_ROLLED for (int step = 0; step < job.steps; ++step) {
      auto& floats = shared.floats[tiles_made++ % 2];
      pk::acquire(w);
      convert(floats, w.tile(), args, step * DEPTH, job.col);
      pk::release(w);
      team.wait(sum);
      if (step > 0) pk::release(g);
      team.sync();
      pk::acquire(g);
      team.mma(sum, g.tile(), floats);
    }
    team.wait(sum);
    if (job.steps > 0) pk::release(g);
    team.write(args.out.matrix().from(job.row, job.col), sum);
  });
}
