// Adds up losses and the counts of their rows, in a fixed order. Each block gives one of each.
#include <portakern.h>

constexpr int threads = 256, waves = threads / pk::wave_size;

struct Args {
  const float *losses, *counts;
  float *loss_sums, *count_sums;
  int size, averages;
};

// A sum that keeps what its additions round away.
struct Total {
  float rounded = 0.0f, lost = 0.0f;

  PK_DEVICE void add(float x) {
    const float sum = rounded + x, moved = sum - rounded;
    if (pk::abs(sum) < pk::infinity()) lost += (rounded - (sum - moved)) + (x - moved);
    rounded = sum;
  }

  PK_DEVICE void share_in_wave(int lanes) {
    for (int mask = 1; mask < lanes; mask *= 2) {
      const float theirs = pk::shuffle_xor(rounded, mask);
      lost += pk::shuffle_xor(lost, mask);
      add(theirs);
    }
  }
};

struct Shared {
  Total losses[waves], counts[waves];
};

PK_DEVICE float block_sum(Total mine, Total (&of_wave)[waves]) {
  mine.share_in_wave(pk::wave_size);
  if (pk::thread_index() % pk::wave_size == 0) of_wave[pk::thread_index() / pk::wave_size] = mine;
  pk::sync_block();
  mine = of_wave[pk::thread_index() % waves];
  mine.share_in_wave(waves);
  return mine.rounded + mine.lost;
}

PK_KERNEL(softmax_loss_total, Args, Shared, threads, 1) {
  Total losses, counts;
  for (int at = pk::block_index() * threads + pk::thread_index(); at < args.size; at += pk::block_count() * threads)
    losses.add(args.losses[at]), counts.add(args.counts[at]);
  const float loss = block_sum(losses, shared.losses), count = block_sum(counts, shared.counts);
  if (pk::thread_index() > 0) return;
  args.loss_sums[pk::block_index()] = args.averages ? loss / count : loss;
  args.count_sums[pk::block_index()] = count;
}
