// out = (a b^T) scale_a scale_b + bias, summed exactly in int32.
//
// Parameters: OUTPUT; ROWS, COLS and DEPTH, the tiles' sides; WAVE_ROWS, WAVE_COLS, STAGES, RESIDENT.
#include <portakern.h>

using Team = pk::Team<WAVE_ROWS, WAVE_COLS>;
using LeftTile = pk::SharedTile<pk::int8, ROWS, DEPTH>;
using RightTile = pk::SharedTile<pk::int8, COLS, DEPTH>;
using Pipeline = pk::Pipeline<Team, pk::Ring<LeftTile, STAGES>, pk::Ring<RightTile, STAGES>>;

struct Args {
  pk::Source<LeftTile, 2> a;                          // [M, K]
  pk::Source<RightTile, 2> b;                         // [N, K]
  pk::Tensor<const float, 1> scale_a, scale_b, bias;  // each contiguous, and optional
  pk::Tensor<OUTPUT, 2> out;
  pk::Jobs jobs;
};

// Jobs sweep a band of rows column by column, so that those running together share their operands in the cache.
struct Job {
  static constexpr pk::uint32 band = 2048 / ROWS;
  int row, col, steps;

  static PK_DEVICE Job describe(const Args& args, pk::uint32 number) {
    const pk::uint32 down = pk::ceil_div(args.a.size(0), ROWS), across = pk::ceil_div(args.b.size(0), COLS);
    const pk::uint32 first = number / (band * across) * band, within = number - first * across;
    const pk::uint32 height = pk::min(+band, down - first);
    return {int(first + within % height) * ROWS, int(within / height) * COLS, pk::ceil_div(args.a.size(1), DEPTH)};
  }
};

// Past the end, any entry will do: that result is never stored.
PK_DEVICE float entry(const pk::Tensor<const float, 1>& values, int index, float if_missing) {
  return values.data ? values.data[pk::min(index, int(values.size[0]) - 1)] : if_missing;
}

PK_KERNEL(int8_matmul, Args, Pipeline, Pipeline::threads, RESIDENT) {
  const auto describe = [&](int number) { return Job::describe(args, number); };
  const auto plan = [&](const Job& job) {
    return pk::loads(args.a.tile_at(job.row, 0).across(job.steps), args.b.tile_at(job.col, 0).across(job.steps));
  };

  shared.run(args.jobs, describe, plan, [&](const Job& job, Team& team, auto a, auto b) {
    Team::Tile<pk::int32, ROWS, COLS> sum = {};

    // An asynchronous product stays in flight while the next one starts, and holds its tiles that much longer.
    constexpr int lag = Team::asynchronous && STAGES > 1;
    for (int step = 0; step < job.steps; ++step) {
      pk::acquire(a, b);
      team.mma(sum, a.tile(), pk::transposed(b.tile()));
      team.wait<lag>();
      if (step >= lag) pk::release(a, b);
    }
    team.wait(sum);
    if (lag && job.steps > 0) pk::release(a, b);

    const auto out = args.out.matrix().from(job.row, job.col);
    if constexpr (pk::is_same<OUTPUT, pk::int32>) {
      team.write(out, sum);
    } else {
      Team::PerRow<ROWS> row_scale;
      team.for_each_row(row_scale,
                        [&](pk::Position at) { row_scale[at] = entry(args.scale_a, job.row + at.row, 1.0f); });
      team.write(out, sum, [&](pk::int32 x, pk::Position at) {
        const int col = job.col + at.col;
        return pk::fma(float(x) * row_scale[at], entry(args.scale_b, col, 1.0f), entry(args.bias, col, 0.0f));
      });
    }
  });
}
