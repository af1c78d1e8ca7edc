// A product of the logits' gradient, [rows, V]: with the weight, which is x's gradient; or, transposed, with the rows
// of x, which is a chunk's share of the weight's.
//
// Between chunks, a whole tile of the weight's gradient is parked in the order in which the lanes hold it, so that it
// moves in vectors and needs no rearranging. Only the last chunk writes its sums in their places.
//
// Config: LeftRing, RightRing, Output; wave_rows, wave_cols; tf32; transposed;
// loads_early, if there are registers to hold the earlier sums while the product runs.
#pragma once
#include "lib/product.h"
#include "lib/short_run.h"
#include "linear_loss/chunk.h"

namespace linear_loss {

template <class C> struct Gradient {
  using Team = pk::Team<C::wave_rows, C::wave_cols>;
  using Left = pk::Factor<typename C::LeftRing, C::transposed>;
  using Right = pk::Factor<typename C::RightRing, true>;
  using Shared = pk::Product<Team, Left, Right, sizeof(typename Left::Element) == 4>;
  using Output = typename C::Output;
  using Run = pk::Vector<Output, pk::vector_size<Output>>;
  static constexpr int threads = Shared::threads, resident = 1;

  struct Args {
    PK_FIELDS(
      typename Left::Source terms;
      typename Right::Source other;
      Chunk chunk;
      const float* scale;         // of the whole product, or null
      pk::Tensor<Output, 3> out;  // [splits of the depth, lines, K]
      int ends;                   // whether this is the last chunk
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  // Jobs that run together take the same split, and so share their factors in the cache.
  static PK_DEVICE pk::ProductJob job(const Args& args, pk::uint32 number, int live) {
    const int splits = args.out.size[0], lines = args.out.size[1], cols = args.out.size[2];
    const pk::uint32 tiles = args.jobs.count / splits, split = number / tiles;
    const int depth = C::transposed ? live : args.other.size(0);
    pk::ProductJob job = Shared::job(number % tiles, pk::ceil_div(lines, +Shared::rows), cols, depth);
    const int share = pk::ceil_div(job.steps, splits);
    job.split = split, job.first_step = split * share;
    job.steps = C::transposed || job.row < live ? pk::clamp(job.steps - job.first_step, 0, share) : 0;
    return job;
  }

  static PK_DEVICE void run(const Args& args, Shared& product) {
    pk::await_earlier_kernels();
    const int live = args.chunk.live();
    if (live == 0 && (!C::transposed || (args.chunk.first > 0 && !args.ends))) return;
    const auto describe = [&](int number) { return job(args, number, live); };
    product.run(args.jobs, describe, args.terms, args.other, [&](const pk::ProductJob& job, Team& team, auto multiply) {
      const auto out = args.out.matrix(job.split).from(job.row, job.col);
      team.allow_tf32(C::tf32);
      if constexpr (C::transposed) accumulate(args, team, out, multiply);
      else team.write(out, multiply());
    });
  }

  // This lane's n-th run of sums, between chunks.
  static PK_DEVICE Output* parked(const pk::View<Output>& out, int n) {
    constexpr int per_row = Shared::cols / Run::size;
    const pk::uint32 slot = n * Team::threads + pk::opaque(pk::thread_index()) % Team::threads;
    return out.at(slot / per_row, slot % per_row * Run::size);
  }

  template <class Multiply>
  static PK_DEVICE void accumulate(const Args& args, Team& team, const pk::View<Output>& out, Multiply multiply) {
    constexpr int runs = Shared::rows * Shared::cols / Team::threads / Run::size;
    const bool adds = args.chunk.first > 0;
    const bool is_whole = out.is_vectorised() && out.rows >= Shared::rows && out.cols >= Shared::cols;
    const float scale = args.scale ? *args.scale : 1.0f;
    Run earlier[runs] = {};
    if (C::loads_early && adds && is_whole)
      PK_UNROLL for (int n = 0; n < runs; ++n) earlier[n] = pk::load_vector<Run::size>(parked(out, n));

    auto sums = multiply();
    int next = 0;
    team.for_each(sums, [&](float& x, pk::Position) {
      const int n = next / Run::size, i = next++ % Run::size;
      if (!C::loads_early && i == 0 && adds && is_whole) earlier[n] = pk::load_vector<Run::size>(parked(out, n));
      x = pk::fma(x, scale, earlier[n].as_float(i));
    });
    pk::settle(team, sums);

    if (is_whole && !args.ends) {
      float run[Run::size];
      next = 0;
      team.for_each(sums, [&](float x, pk::Position) {
        run[next++ % Run::size] = x;
        if (next % Run::size == 0) pk::store_run<Run::size>(parked(out, next / Run::size - 1), run);
      });
    } else if (is_whole || !adds) {
      if (is_whole && adds) team.sync();  // every lane has its parked sums, which this overwrites
      team.write(out, sums);
    } else {
      team.write(out, sums, [&](float x, pk::Position at) {
        return at.row < out.rows && at.col < out.cols ? x + float(*out.at(at.row, at.col)) : x;
      });
    }
  }
};

}  // namespace linear_loss
