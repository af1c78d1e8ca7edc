// Writes a product's tile, with its scales and bias unless the output is int32. They are loaded before the product,
// whose time hides their latency, and the columns' then go through shared memory to the lanes that need them.
#pragma once
#include "int8/job.h"

template <class Team> class Epilogue {
  using Scales = pk::Tensor<const float, 1>;
  static constexpr bool scales = !pk::is_same<OUTPUT, pk::int32>;
  static constexpr int held = pk::ceil_div(COLS, Team::threads);

 public:
  struct alignas(16) Columns {
    struct alignas(8) {
      float scale, bias;
    } at[COLS];
  };

  PK_DEVICE Epilogue(Team& team, const Scales& of_rows, const Scales& of_cols, const pk::Tensor<const BIAS, 1>& bias,
                     const Job& job) {
    if (!scales) return;
    const auto bias_at = [&](int index) { return job.split == 0 ? entry(bias, index, 0.0f) : 0.0f; };
    team.for_each_row(row_scale_, [&](pk::Position at) {
      row_scale_[at] = entry(of_rows, job.row + at.row, 1.0f);
      if (SWAPPED) row_bias_[at] = bias_at(job.row + at.row);
    });
    PK_UNROLL for (int n = 0; n < held; ++n) {
      col_scale_[n] = entry(of_cols, job.col + col(n), 1.0f);
      col_bias_[n] = SWAPPED ? 0.0f : bias_at(job.col + col(n));
    }
  }

  template <class Tile>
  PK_DEVICE void write(Team& team, Columns& columns, const pk::View<OUTPUT>& out, const Job& job, const Tile& sums) {
    if (scales) {
      team.sync();  // the last job's are read
      PK_UNROLL for (int n = 0; n < held; ++n)
        if (col(n) < COLS) columns.at[col(n)] = {col_scale_[n], col_bias_[n]};
      team.sync();
    }
    const auto result = [&](auto x, pk::Position at) {
      const auto& column = columns.at[at.col];
      if constexpr (!scales) return x;
      else if constexpr (SWAPPED) return pk::fma(float(x) * column.scale, row_scale_[at], row_bias_[at]);
      else return pk::fma(float(x) * row_scale_[at], column.scale, column.bias);
    };
    if constexpr (SWAPPED) {  // the output is small beside the weights, so single elements will do
      const auto to = out.from(job.col, job.row);
      team.for_each(sums, [&](auto x, pk::Position at) {
        if (at.col < to.rows && at.row < to.cols) *to.at(at.col, at.row) = pk::convert<OUTPUT>(result(x, at));
      });
    } else {
      team.write(out.from(job.row, job.col), sums, result);
    }
  }

 private:
  static PK_DEVICE int col(int n) { return n * Team::threads + pk::thread_index(); }

  // Past the end, any entry will do: that result is never stored.
  template <class T> static PK_DEVICE float entry(const pk::Tensor<const T, 1>& values, int index, float if_missing) {
    return values.data ? float(values.data[pk::min(index, int(values.size[0]) - 1)]) : if_missing;
  }

  typename Team::template PerRow<ROWS> row_scale_, row_bias_;
  float col_scale_[held], col_bias_[held];
};
