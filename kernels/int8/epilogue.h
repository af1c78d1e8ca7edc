// Writes a product's tile, with its scales and bias unless the output is int32. They are loaded before the product,
// whose time hides their latency, and the columns' then go through shared memory to the lanes that need them.
//
// Config: Output, Bias, split and swapped, as in matmul.h; Columns, a scale and a bias for each column;
// whole_vectors, if the output's rows are made of those.
#pragma once
#include "lib/product.h"

namespace int8 {

template <class C, class Team, int Rows, int Cols> class ScaleAndBias {
  using Output = typename C::Output;
  static constexpr bool scales = !pk::is_same<Output, pk::int32>;
  static constexpr int held = pk::ceil_div(Cols, Team::threads);

 public:
  struct Args {
    PK_FIELDS(
      pk::Tensor<const float, 1> scale_a, scale_b;  // each contiguous, and optional
      pk::Tensor<const typename C::Bias, 1> bias;   // likewise
      pk::Tensor<Output, 3> out;                    // [splits, M, N]
    )
  };

  PK_DEVICE ScaleAndBias(Team& team, const Args& args, const pk::ProductJob& job) {
    if (!scales) return;
    const auto bias_at = [&](int index) { return job.split == 0 ? entry(args.bias, index, 0.0f) : 0.0f; };
    team.for_each_row(row_scale_, [&](pk::Position at) {
      row_scale_[at] = entry(args.scale_a, job.row + at.row, 1.0f);
      if (C::swapped) row_bias_[at] = bias_at(job.row + at.row);
    });
    PK_UNROLL for (int n = 0; n < held; ++n) {
      col_scale_[n] = entry(args.scale_b, job.col + col(n), 1.0f);
      col_bias_[n] = C::swapped ? 0.0f : bias_at(job.col + col(n));
    }
  }

  // `to` is the output from the job's corner on.
  template <class Tile>
  PK_DEVICE void write(Team& team, typename C::Columns& columns, const pk::View<Output>& to, const Tile& sums) const {
    if (scales) {
      team.sync();  // the last job's are read
      PK_UNROLL for (int n = 0; n < held; ++n)
        if (col(n) < Cols) columns[col(n)] = columns[0].of([&](int i) { return i ? col_bias_[n] : col_scale_[n]; });
      team.sync();
    }
    const auto result = [&](auto x, pk::Position at) {
      [[maybe_unused]] const auto& column = columns[at.col];
      if constexpr (!scales) return x;
      else if constexpr (C::swapped) return pk::fma(float(x) * column[0], row_scale_[at], row_bias_[at]);
      else return pk::fma(float(x) * row_scale_[at], column[0], column[1]);
    };
    if constexpr (C::swapped) {  // the output is small beside the weights, so single elements will do
      team.for_each(sums, [&](auto x, pk::Position at) {
        if (at.col < to.rows && at.row < to.cols) *to.at(at.col, at.row) = pk::convert<Output>(result(x, at));
      });
    } else {
      team.write(pk::in_whole_vectors<C::whole_vectors>(to), sums, result);
    }
  }

 private:
  static PK_DEVICE int col(int n) { return n * Team::threads + pk::thread_index(); }

  // Past the end, any entry will do: that result is never stored.
  template <class T> static PK_DEVICE float entry(const pk::Tensor<const T, 1>& values, int index, float if_missing) {
    return values.data ? float(values.data[pk::min(index, int(values.size[0]) - 1)]) : if_missing;
  }

  pk::PerRowOf<Team, Rows> row_scale_, row_bias_;
  float col_scale_[held], col_bias_[held];
};

}  // namespace int8
