// As matmul.h with a scale for each row, where each group of a's rows has a b of its own.
//
// Config: that of matmul.h, with no blocks, planes, split or swap; Offset.
#pragma once
#include "int8/epilogue.h"

namespace int8 {

template <class C> struct GroupedMatmul {
  using Team = pk::Team<C::wave_rows, C::wave_cols>;
  using Left = pk::Factor<typename C::LeftRing>;
  using Right = pk::Factor<typename C::RightRing>;
  using Product = pk::Product<Team, Left, Right>;
  using Epilogue = ScaleAndBias<C, Team, Product::rows, Product::cols>;
  static constexpr int threads = Product::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      typename Left::Source a;   // [M, K]
      typename Right::Source b;  // [groups x N, K], as are the scales and the bias
      typename Epilogue::Args epilogue;
      pk::Tensor<const typename C::Offset, 1> offsets;
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    Product product;
    typename C::Columns columns;
  };

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    const int N = args.epilogue.out.size[2];
    const auto describe = [&](int number) {
      pk::GroupedJob job = Product::grouped_job(number, args.jobs, args.offsets, args.a.size(0), N, args.a.size(1));
      job.col += pk::max(job.group, 0) * N;
      return job;
    };
    shared.product.run(args.jobs, describe, args.a, args.b, [&](const pk::GroupedJob& job, Team& team, auto multiply) {
      const Epilogue epilogue(team, args.epilogue, job);
      const auto& sums = multiply();
      pk::View<typename C::Output> out = args.epilogue.out.matrix(0).from(job.row, job.col % N);
      out.rows = job.rows;
      if (job.group >= 0) epilogue.write(team, shared.columns, out, sums);
      else pk::write_zeros<Team::threads>(out, Product::cols);
    });
  }
};

}  // namespace int8
