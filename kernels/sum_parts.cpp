// Sums the partial results of jobs that shared one.
//
// Parameters: INPUT, OUTPUT; WIDTH, the neighbouring elements that a thread takes: 1, or 4 where rows allow vectors.
#include <portakern.h>

struct Args {
  pk::Tensor<const INPUT, 3> parts;  // [rows, parts, cols]
  pk::Tensor<OUTPUT, 2> sum;
};

using Total = pk::Select<pk::is_same<INPUT, pk::int32>, pk::int32, float>;

template <int Width> struct Elements {
  Total x[Width] = {};

  PK_DEVICE void load(const INPUT* from) {
    if constexpr (Width == 1) {
      x[0] = pk::convert<Total>(*from);
    } else {
      const auto vector = pk::load_vector<Width>(from);
      PK_UNROLL for (int i = 0; i < Width; ++i) x[i] = pk::convert<Total>(vector[i]);
    }
  }

  PK_DEVICE void store(OUTPUT* to) const {
    if constexpr (Width == 1) *to = pk::convert<OUTPUT>(x[0]);
    else pk::store_vector(to, pk::Vector<OUTPUT, Width>::of([&](int i) { return x[i]; }));
  }
};

PK_KERNEL(sum_parts, Args, pk::NoShared, 256, 1) {
  const pk::uint64 first = (pk::uint64(pk::block_index()) * pk::block_size() + pk::thread_index()) * WIDTH;
  const pk::int64 row = first / args.sum.size[1], col = first % args.sum.size[1];
  if (row >= args.sum.size[0]) return;

  constexpr int at_once = 4;
  Elements<WIDTH> sum;
  PK_ROLLED for (int part = 0; part < args.parts.size[1]; part += at_once) {
    Elements<WIDTH> terms[at_once];
    PK_UNROLL for (int n = 0; n < at_once; ++n)
      if (part + n < args.parts.size[1]) terms[n].load(args.parts.at(row, part + n, col));
    PK_UNROLL for (const auto& term : terms)
      PK_UNROLL for (int i = 0; i < WIDTH; ++i) sum.x[i] += term.x[i];
  }
  sum.store(args.sum.at(row, col));
}
