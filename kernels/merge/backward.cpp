// The gradient of a merge. With w a part's weight and a = d out . its out:
//   d its out = w d out,   d its lse = w (d lse + a - the weighted mean of a).
// A wave takes one row.
//
// Parameters: ELEMENT.
#include <portakern.h>

#include "careful_sum.h"

struct Args {
  pk::Tensor<const ELEMENT, 5> outs;  // [B, H, T, parts, D]
  pk::Tensor<const float, 4> lses;    // [B, H, T, parts]
  pk::Tensor<const ELEMENT, 4> out_gradient;
  pk::Tensor<const float, 3> lse_gradient;
  pk::Tensor<ELEMENT, 5> outs_gradient;
  pk::Tensor<float, 4> lses_gradient;
  pk::int64 rows;
};

PK_KERNEL(merge_backward, Args, pk::NoShared, 128, 1) {
  const pk::int64 row = (pk::int64(pk::block_index()) * pk::block_size() + pk::thread_index()) / pk::wave_size;
  if (row >= args.rows) return;
  const int parts = args.lses.size[3], lane = pk::lane_index();
  const auto lse = [&](int part) { return args.lses.at_flat<3>(row)[part * args.lses.stride[3]]; };
  const auto lse_gradient = [&](int part) -> float& {
    return args.lses_gradient.at_flat<3>(row)[part * args.lses_gradient.stride[3]];
  };

  float top = -pk::infinity();
  for (int part = 0; part < parts; ++part) top = pk::max(top, lse(part));
  const auto unshared = [&](int part) {
    return lse(part) == -pk::infinity() ? 0.0f : pk::exp_of_difference(lse(part), top);
  };
  CarefulSum<true> shares = {};
  for (int part = lane; part < parts; part += pk::wave_size) shares.add(unshared(part));
  const float total = shares.over_lanes(pk::wave_size);
  const auto weight = [&](int part) { return total == 0.0f ? 0.0f : unshared(part) / total; };

  const ELEMENT* gradient = args.out_gradient.at_flat<3>(row);
  for (int part = 0; part < parts; ++part) {
    const ELEMENT* out = args.outs.at_flat<3>(row) + part * args.outs.stride[3];
    ELEMENT* to = args.outs_gradient.at_flat<3>(row) + part * args.outs_gradient.stride[3];
    const float w = weight(part);
    CarefulSum<sizeof(ELEMENT) == 4> dot = {};
    for (int col = lane; col < args.outs.size[4]; col += pk::wave_size) {
      const float g = float(gradient[col * args.out_gradient.stride[3]]);
      to[col] = ELEMENT(w * g);
      if (w != 0.0f) dot.add(g, float(out[col * args.outs.stride[4]]));
    }
    const float agreement = dot.over_lanes(pk::wave_size);
    if (lane == 0) lse_gradient(part) = agreement;
  }
  if (lane != 0) return;

  // A heavy part nearly cancels the mean, so a second round takes out what the weights' rounding left of it.
  for (int round = 0; round < 2; ++round) {
    CarefulSum<true> mean = {};
    for (int part = 0; part < parts; ++part) mean.add(weight(part), lse_gradient(part));
    for (int part = 0; part < parts; ++part) lse_gradient(part) -= mean.value();
  }
  for (int part = 0; part < parts; ++part)
    lse_gradient(part) = weight(part) * (lse_gradient(part) + *args.lse_gradient.at_flat<3>(row));
}
