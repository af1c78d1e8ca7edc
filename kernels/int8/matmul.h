// out = (a b^T) scale_a scale_b + bias, with int8 factors. Sums are exact in int32 for as long as the scales hold.
//
// Config: Output, Bias; LeftRing, RightRing; LeftScaleRing and RightScaleRing, or void; wave_rows, wave_cols, resident;
// a_block and b_block, the K elements that share a scale: a power of two from 32, or 0 for the whole row;
// high_plane, if the left factor is a + 128 a_high; split, if jobs share K and write partial results;
// swapped, if the weights are the left factor, since tiles can be narrower than they can be low: out is then b a^T.
#pragma once
#include "int8/epilogue.h"

namespace int8 {

template <class C> struct Matmul {
  using Team = pk::Team<C::wave_rows, C::wave_cols>;
  using Left = pk::QuantizedFactor<typename C::LeftRing, 1 + C::high_plane, C::a_block, typename C::LeftScaleRing>;
  using Right = pk::QuantizedFactor<typename C::RightRing, 1, C::b_block, typename C::RightScaleRing>;
  using Product = pk::Product<Team, Left, Right>;
  using Epilogue = ScaleAndBias<C, Team, Product::rows, Product::cols>;
  static constexpr int threads = Product::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      typename Left::Source a;   // [M, K]
      typename Right::Source b;  // [N, K]
      typename Epilogue::Args epilogue;
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    Product product;
    typename C::Columns columns;
  };

  // A tile that is moved back from an edge writes some of its neighbour's results again, bit for bit.
  static PK_DEVICE pk::ProductJob job(const Args& args, int number) {
    pk::ProductJob job = Product::job(number, args.a, args.b, C::split ? args.epilogue.out.size[0] : 1);
    job.row = args.a.values.fastest_start(job.row, 4), job.col = args.b.values.fastest_start(job.col, 16);
    return job;
  }

  // The weights start on their way while the activations are being quantised. More would hold those up.
  static PK_DEVICE void prefetch(const Args& args) {
    args.a.values.prefetch(), args.b.values.prefetch();
    const pk::ProductJob first = job(args, pk::block_index());
    if ((C::swapped ? first.col : first.row) != 0) return;
    PK_ROLLED for (int step = first.first_step; step < first.first_step + pk::min(first.steps, 2); ++step) {
      if (C::swapped) args.a.values.prefetch(first.row, step * Product::depth);
      else args.b.values.prefetch(first.col, step * Product::depth);
    }
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    if (pk::thread_index() == threads - 1) prefetch(args);
    const auto describe = [&](int number) { return job(args, number); };
    shared.product.run(args.jobs, describe, args.a, args.b, [&](const pk::ProductJob& job, Team& team, auto multiply) {
      const Epilogue epilogue(team, args.epilogue, job);
      const auto write = [&](const auto& sums) {
        const auto out = args.epilogue.out.matrix(C::split ? job.split : 0);
        const auto to = C::swapped ? out.from(job.col, job.row) : out.from(job.row, job.col);
        epilogue.write(team, shared.columns, to, sums);
      };
      // If the path with no steps joined the other, an assembler would here wait after every product.
      if constexpr (C::swapped && pk::is_same<typename C::Output, pk::int32>)
        if (job.steps <= 0) return write(typename Product::Sums{});
      write(multiply());
    });
  }
};

}  // namespace int8
