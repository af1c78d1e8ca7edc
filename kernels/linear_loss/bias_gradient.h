// A chunk's share of the bias's gradient: the sums of its scaled rows of terms. A block takes a strip of columns.
//
// Config: Element.
#pragma once
#include "lib/compensated_sum.h"
#include "linear_loss/chunk.h"

namespace linear_loss {

template <class C> struct BiasGradient {
  using T = typename C::Element;
  static constexpr int threads = 256, resident = 1, width = pk::vector_size<T>;
  static constexpr int strip = 128 / sizeof(T), across = strip / width, down = threads / across;

  struct Args {
    PK_FIELDS(
      Chunk chunk;
      pk::Tensor<const T, 2> terms;
      const float* scales;
      pk::Tensor<float, 1> out;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared { float sums[down][strip + 1]; };

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    const int thread = pk::thread_index(), first = pk::block_index() * strip, col = thread % across * width;
    const int live = first + col < args.terms.size[1] ? args.chunk.live() : 0;
    pk::CompensatedSum<sizeof(T) == 4> sums[width] = {}, total = {};
    for (int row = thread / across; row < live; row += down) {
      const auto run = pk::load_vector<width>(args.terms.at(row) + first + col);
      PK_UNROLL for (int i = 0; i < width; ++i) sums[i].add(run.as_float(i), args.scales[row]);
    }
    PK_UNROLL for (int i = 0; i < width; ++i) shared.sums[thread / across][col + i] = sums[i].value();
    pk::sync_block();
    if (thread >= strip || first + thread >= args.out.size[0]) return;
    for (int part = 0; part < down; ++part) total.add(shared.sums[part][thread]);
    if (args.chunk.first > 0) total.add(*args.out.at(first + thread));
    *args.out.at(first + thread) = total.value();
  }
};

}  // namespace linear_loss
