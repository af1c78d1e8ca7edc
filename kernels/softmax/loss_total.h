// Adds up losses and the counts of their rows, in a fixed order. Each block gives one of each.
#pragma once
#include "lib/compensated_sum.h"

namespace softmax {

template <class C> struct LossTotal {
  static constexpr int resident = 1;
  using Total = pk::CompensatedSum<true>;
  static constexpr int threads = 256, waves = threads / pk::wave_size;

  struct Args {
    PK_FIELDS(
      const float *losses, *counts;
      float *loss_sums, *count_sums;
      int size, averages;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    Total losses[waves], counts[waves];
  };

  static PK_DEVICE float block_sum(Total mine, Total (&of_wave)[waves]) {
    mine.over_lanes(pk::wave_size);
    if (pk::thread_index() % pk::wave_size == 0) of_wave[pk::thread_index() / pk::wave_size] = mine;
    pk::sync_block();
    mine = of_wave[pk::thread_index() % waves];
    return mine.over_lanes(waves);
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    Total losses = {}, counts = {};
    for (int at = pk::block_index() * threads + pk::thread_index(); at < args.size; at += pk::block_count() * threads)
      losses.add(args.losses[at]), counts.add(args.counts[at]);
    const float loss = block_sum(losses, shared.losses), count = block_sum(counts, shared.counts);
    if (pk::thread_index() > 0) return;
    args.loss_sums[pk::block_index()] = args.averages ? loss / count : loss;
    args.count_sums[pk::block_index()] = count;
  }
};

}  // namespace softmax
