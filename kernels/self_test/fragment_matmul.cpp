// c += a b^T with the fragment level alone, written as one would for a vendor's wmma library.
// It tests that level on every target, and is the shortest example of it. A block is one wave, with a 16 x 16 result.
//
// Parameters: ELEMENT.
#include <portakern.h>

namespace wmma = pk::wmma;
using Total = pk::Sum<ELEMENT>;
constexpr int depth = pk::wmma_k<ELEMENT>;

struct Args {
  pk::Tensor<const ELEMENT, 2> a, b;  // [M, K] and [N, K], with K a multiple of 32
  pk::Tensor<Total, 2> c;             // [M, N], both multiples of 16
  pk::Tensor<Total, 2> copy;          // gets c again, element by element
};

struct alignas(32) Shared {
  ELEMENT a[2][16 * depth], b[2][16 * depth];
};

PK_KERNEL(fragment_matmul, Args, Shared, pk::wave_size, 1) {
  const int row = 16 * pk::block_index(0), col = 16 * pk::block_index(1), steps = args.a.size[1] / depth;
  const auto fetch = [&](int step) {
    if (step < steps) {
      pk::memcpy_async(shared.a[step % 2], depth, args.a.at(row, step * depth), args.a.stride[0], 16, depth);
      pk::memcpy_async(shared.b[step % 2], depth, args.b.at(col, step * depth), args.b.stride[0], 16, depth);
    }
    pk::memcpy_commit();
  };

  wmma::fragment<wmma::matrix_a, 16, 16, depth, ELEMENT, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, depth, ELEMENT, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, depth, Total> sum, before;
  wmma::fill_fragment(sum, Total(0));
  fetch(0);
  for (int step = 0; step < steps; ++step) {
    fetch(step + 1);
    pk::memcpy_wait<1>();
    wmma::load_matrix_sync(a, shared.a[step % 2], depth);
    wmma::load_matrix_sync(b, shared.b[step % 2], depth);
    wmma::mma_sync(sum, a, b, sum);
    pk::sync_block();
  }

  wmma::load_matrix_sync(before, args.c.at(row, col), args.c.stride[0], wmma::mem_row_major);
  const pk::Coordinates<decltype(sum)> where;
  PK_UNROLL for (int e = 0; e < int(sum.num_elements); ++e)
    *args.copy.at(row + where.row(e), col + where.col(e)) = sum.x[e] += before.x[e];
  wmma::store_matrix_sync(args.c.at(row, col), sum, args.c.stride[0], wmma::mem_row_major);
}
