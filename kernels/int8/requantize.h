// Turns packed weights into rotated int8 with a scale for each line. A block takes a line. Arithmetic sets the pace,
// so a thread takes half of a rotation's runs, of which only one stage then needs another lane.
//
// Config: Weights; threads, at most; is_long, if those take less than a line.
#pragma once
#include "lib/quantizer.h"
#include "lib/weights.h"

namespace int8 {

template <class C> struct Requantize {
  using Run = pk::FloatRun;
  using Weights = typename C::Weights;
  using Quantizer = pk::Quantizer<1, false>;
  static constexpr int threads = C::threads, resident = 1, held = Run::rotation / Run::size / 2;

  struct Args {
    PK_FIELDS(
      Weights weights;
      pk::Tensor<pk::int8, 2> out;  // [groups x lines, K padded for the rotation], contiguous
      pk::Tensor<float, 1> out_scales;
      int ahead;  // about as many lines as the device works on at once
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared { pk::uint32 of_wave[threads / pk::wave_size]; };

  // Two neighbouring threads take a rotation's runs in turn, so that their stores fill whole sectors.
  static PK_DEVICE int col(int first, int n) {
    const pk::uint32 thread = pk::thread_index();
    return first + thread / 2 * Run::rotation + (2 * n + thread % 2) * Run::size;
  }

  // Without the rotation's normalizer, which goes into the line's scale.
  static PK_DEVICE void load_rotated(Run (&runs)[held], const Weights& weights, int first) {
    PK_UNROLL for (int n = 0; n < held; ++n) {
      const int k = pk::min(col(first, n), weights.depth() - Run::size);
      pk::WeightRun run = Weights::decode(weights.template load<1>(0, k), k, 0);
      if (k != col(first, n)) run.scale = run.offset = 0.0f;
      PK_UNROLL for (int i = 0; i < Run::size; ++i) runs[n].x[i] = run.roughly<Weights::middle>(i);
    }
    PK_UNROLL for (Run& run : runs) run.mix(), run.mix_with_lane(1);
    PK_UNROLL for (int span = 1; span < held; span *= 2)
      PK_UNROLL for (int n = 0; n < held; ++n)
        if (!(n & span)) runs[n].mix_with(runs[n + span]);
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const pk::uint32 row = pk::block_index(), lines = args.weights.lines();
    const Weights weights = args.weights.line(row / lines, row % lines);
    const int step = pk::block_size() * held * Run::size, end = args.out.size[1];
    constexpr int share = held * Run::size;
    if (row % lines + args.ahead < lines)
      weights.template prefetch<share, 1>(args.ahead, pk::thread_index() * share, 0);
    pk::await_earlier_kernels();

    Run runs[held];
    pk::uint32 absmax = 0;
    int first = 0;
    PK_ROLLED for (;; first += step) {
      load_rotated(runs, weights, first);
      float top = 0.0f;
      PK_UNROLL for (const Run& run : runs)
        PK_UNROLL for (float x : run.x) top = fmaxf(top, fabsf(x));
      absmax = pk::max(absmax, pk::bit_cast<pk::uint32>(pk::abs(top + 0.0f * runs[0].x[0])));  // a NaN is in them all
      if (!C::is_long || first + step >= end) break;
    }
    absmax = pk::wave_reduce(absmax, pk::Max{});
    if (pk::lane_index() == 0) shared.of_wave[pk::wave_index()] = absmax;
    pk::sync_block();
    PK_ROLLED for (int n = 0; n < pk::block_size() / pk::wave_size; ++n) absmax = pk::max(absmax, shared.of_wave[n]);
    const float scale = Quantizer::scale_for(absmax);
    if (pk::thread_index() == 0) *args.out_scales.at(row) = scale * Run::normalizer;

    PK_ROLLED for (;; load_rotated(runs, weights, first -= step)) {
      PK_UNROLL for (int n = 0; n < held; ++n)
        Quantizer::quantize(runs[n], scale, [&](int, const auto& bytes) {
          if (col(first, 0) < end) pk::store_vector(args.out.at(row) + col(first, n), bytes);
        });
      if (!C::is_long || first == 0) break;
    }
  }
};

}  // namespace int8
