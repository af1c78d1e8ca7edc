// Copies a chunk's rows of x, or zeros for the ignored, and notes each one's target and its logit. A wave takes a row.
//
// Config: Element, Target.
#pragma once
#include "lib/compensated_sum.h"
#include "linear_loss/chunk.h"

namespace linear_loss {

template <class C> struct Gather {
  using T = typename C::Element;
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 1, width = pk::vector_size<T>;

  struct Args {
    PK_FIELDS(
      Chunk chunk;
      const int* order;                   // from the chunk's first row on
      pk::Tensor<const T, 2> x, weight;   // their rows are whole, aligned vectors
      pk::Tensor<const typename C::Target, 1> targets;
      const float* bias;
      float softcap;
      pk::Tensor<T, 2> rows;
      int* cols;      // -1 for a target that is no class
      float* chosen;  // and then NaN
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const int row = pk::block_index() * (threads / pk::wave_size) + pk::wave_index();
    if (row >= args.chunk.size) return;
    const bool is_live = row < args.chunk.live();
    const int from = args.order[row];
    const pk::int64 target = *args.targets.at(from);
    const bool is_known = is_live && target >= 0 && target < args.weight.size[0];
    const int col = is_known ? int(target) : 0;

    pk::CompensatedSum<sizeof(T) == 4> dot = {};
    for (int k = pk::lane_index() * width; k < args.rows.size[1]; k += pk::wave_size * width) {
      pk::Vector<T, width> x = {};
      if (is_live) x = pk::load_vector<width>(args.x.at(from) + k);
      const auto w = pk::load_vector<width>(args.weight.at(col) + k);
      pk::store_vector(args.rows.at(row) + k, x);
      PK_UNROLL for (int i = 0; i < width; ++i) dot.add(x.as_float(i), w.as_float(i));
    }
    float logit = dot.over_lanes(pk::wave_size) + (args.bias ? args.bias[col] : 0.0f);
    if (args.softcap > 0.0f) logit = Softcap(args.softcap)(logit);
    if (pk::lane_index() > 0) return;
    args.cols[row] = is_known ? col : -1;
    args.chosen[row] = is_known ? logit : is_live ? pk::not_a_number() : 0.0f;
  }
};

}  // namespace linear_loss
