// Symmetric quantising to nearest even, perhaps after a rotation. A block takes a row, and reads it once if it fits.
//
// Parameters: ELEMENT; ROTATE; BLOCK, the elements that share a scale, or 0 for the row; HIGH_PLANE, for two planes
// that stand for low + 128 high; THREADS at most, each holding HELD runs; LONG, if that is less than a row;
// WHOLE, if rows are contiguous, aligned and made of whole runs;
// ROW_THREADS, if rows are so narrow that a block takes several, with that many threads for each; or else 0.
#include <portakern.h>

#include "int8/run.h"

constexpr float largest = HIGH_PLANE ? 127 * 128 : 127;
constexpr int group = ROW_THREADS ? Run::rotation / Run::size : pk::wave_size;  // so many lanes have the same row

struct Args {
  pk::Tensor<const ELEMENT, 2> x;
  pk::Tensor<pk::int8, 2> low, high;  // rows of whole runs, at least as long as x's
  pk::Tensor<float, 2> scales;        // [rows, blocks]
  int ahead;                          // about how many rows the device works on at once
};

struct Shared {
  pk::uint32 of_group[THREADS / group];
};

// As bits, which order as the magnitudes do and put a NaN above them all.
PK_DEVICE pk::uint32 magnitude(const Run& run, pk::uint32 so_far = 0) {
  PK_UNROLL for (float value : run.x) so_far = pk::max(so_far, pk::bit_cast<pk::uint32>(pk::abs(value)));
  return so_far;
}

// A quotient as a division would round it, from the divisor's reciprocal.
PK_DEVICE float divided(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  return pk::fma(pk::fma(-estimate, divisor, x), reciprocal, estimate);
}

PK_DEVICE float scale_for(pk::uint32 magnitude) {
  const float top = pk::bit_cast<float>(magnitude);
  return top < 0x1p-100f ? (top == 0.0f ? 0.0f : 0x1p-100f / largest) : divided(top, largest, 1.0f / largest);
}

// Beside 1.5 x 2^23, a float's last place is one.
PK_DEVICE int nearest(float x, float factor) { return pk::bit_cast<int>(pk::fma(x, factor, 12582912.0f)) - 0x4b400000; }

PK_DEVICE void store(const Args& args, const Run& run, int row, int col, float scale) {
  using Bytes = pk::Vector<pk::int8, Run::size>;
  if (col >= args.low.size[1]) return;
  const float reciprocal = pk::reciprocal(scale);
  // The rotation has rounded already, so no tie needs an exact quotient.
  const auto whole = [&](int i) {
    return ROTATE ? nearest(run.x[i], reciprocal) : nearest(divided(run.x[i], scale, reciprocal), 1.0f);
  };
  const auto high = [&](int i) { return HIGH_PLANE ? (whole(i) + 64) >> 7 : 0; };
  const auto plane = [&](auto value) { return scale > 0.0f ? Bytes::of(value) : Bytes{}; };  // a NaN stays in the scale
  pk::store_vector(args.low.at(row) + col, plane([&](int i) { return whole(i) - 128 * high(i); }));
  if (HIGH_PLANE) pk::store_vector(args.high.at(row) + col, plane(high));
}

PK_KERNEL(int8_quantize, Args, Shared, THREADS, 1) {
  const int threads = ROW_THREADS ? ROW_THREADS : pk::block_size(), rows = args.x.size[0];
  const int place = ROW_THREADS ? pk::thread_index() / threads : 0, thread = pk::thread_index() - place * threads;
  // Threads that are left over repeat the last row, bit for bit.
  const int row = ROW_THREADS ? pk::min(pk::block_index() * (THREADS / threads) + place, rows - 1) : pk::block_index();
  const int step = threads * Run::size, mine = thread * Run::size, end = args.low.size[1];
  const auto load = [&](int first) { return Run::load<WHOLE>(args.x, row, first + mine); };
  const auto turned = [](Run run) {
    if (ROTATE) run.rotate();
    return run;
  };

  // A block loads and then computes, so the memory would be idle half the time if it did not fetch for a later one.
  const auto fetch_ahead = [&](int first) {
    if (WHOLE && args.ahead < rows - row && first + mine < args.x.size[1])
      pk::prefetch(args.x.at(row + args.ahead) + first + mine);
  };

  if constexpr (BLOCK != 0) {
    PK_ROLLED for (int first = 0; first < end; first += step) {
      const Run loaded = load(first);
      fetch_ahead(first);
      const Run run = turned(loaded);
      const float scale = scale_for(pk::wave_reduce(magnitude(run), pk::Max{}, BLOCK / Run::size));
      const int col = first + mine;
      if (col < end && col % pk::max(BLOCK, 1) == 0) *args.scales.at(row, col / pk::max(BLOCK, 1)) = scale;
      store(args, run, row, col, scale);
    }
    return;
  }

  Run held[HELD];
  pk::uint32 top = 0;
  PK_UNROLL for (int n = 0; n < HELD; ++n) held[n] = load(n * step);
  PK_UNROLL for (int n = 0; n < HELD; ++n) fetch_ahead(n * step);
  PK_UNROLL for (Run& run : held) top = magnitude(run = turned(run), top);
  PK_ROLLED for (int first = HELD * step; LONG && first < end; first += step) top = magnitude(turned(load(first)), top);

  const int lane = pk::lane_index() % group, groups = threads / group;
  top = pk::wave_reduce(top, pk::Max{}, group);
  if (lane == 0) shared.of_group[pk::thread_index() / group] = top;
  pk::sync_block();
  PK_ROLLED for (int n = lane; n < groups; n += group) top = pk::max(top, shared.of_group[place * groups + n]);
  top = pk::wave_reduce(top, pk::Max{}, group);
  const float scale = scale_for(top);
  if (thread == 0) *args.scales.at(row) = scale;

  PK_UNROLL for (int n = 0; n < HELD; ++n) store(args, held[n], row, n * step + mine, scale);
  PK_ROLLED for (int first = HELD * step; LONG && first < end; first += step)
    store(args, turned(load(first)), row, first + mine, scale);
}
