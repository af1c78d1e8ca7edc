// Quantises rows, perhaps after a rotation. A block takes a row, and reads it once if it fits.
//
// Config: Element; rotate; block, the elements that share a scale, or 0 for the row; high_plane, for two planes;
// threads at most, each holding `held` runs; is_long, if that is less than a row;
// whole, if rows are contiguous, aligned and made of whole runs;
// row_threads, if rows are so narrow that a block takes several, with that many threads for each; or else 0.
#pragma once
#include "lib/quantizer.h"

namespace int8 {

template <class C> struct Quantize {
  using Run = pk::FloatRun;
  using Quantizer = pk::Quantizer<1 + C::high_plane, !C::rotate>;
  static constexpr int threads = C::threads, resident = 1;
  static constexpr int group = C::row_threads ? Run::rotation / Run::size : pk::wave_size;  // lanes with the same row

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Element, 2> x;
      pk::Tensor<pk::int8, 2> low, high;  // rows of whole runs, at least as long as x's
      pk::Tensor<float, 2> scales;        // [rows, blocks]
      int ahead;                          // about how many rows the device works on at once
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared {
    pk::uint32 of_group[threads / group];
  };

  static PK_DEVICE void store(const Args& args, const Run& run, int row, int col, float scale) {
    if (col >= args.low.size[1]) return;
    Quantizer::quantize(run, scale, [&](int plane, const typename Quantizer::Bytes& bytes) {
      pk::store_vector((plane ? args.high : args.low).at(row) + col, bytes);
    });
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    const int sharers = C::row_threads ? C::row_threads : pk::block_size(), rows = args.x.size[0];
    const int place = C::row_threads ? pk::thread_index() / sharers : 0, thread = pk::thread_index() - place * sharers;
    // Threads that are left over repeat the last row, bit for bit.
    const int row =
        C::row_threads ? pk::min(pk::block_index() * (threads / sharers) + place, rows - 1) : pk::block_index();
    const int step = sharers * Run::size, mine = thread * Run::size, end = args.low.size[1];
    const auto load = [&](int first) { return Run::load<C::whole>(args.x, row, first + mine); };
    const auto turned = [](Run run) {
      if (C::rotate) run.rotate();
      return run;
    };

    // A block loads and then computes, so the memory would be idle half the time if it did not fetch for a later one.
    const auto fetch_ahead = [&](int first) {
      if (C::whole && args.ahead < rows - row && first + mine < args.x.size[1])
        pk::prefetch(args.x.at(row + args.ahead) + first + mine);
    };

    if constexpr (C::block != 0) {
      PK_ROLLED for (int first = 0; first < end; first += step) {
        const Run loaded = load(first);
        fetch_ahead(first);
        const Run run = turned(loaded);
        const float scale = Quantizer::scale_for(pk::wave_reduce(run.absmax(), pk::Max{}, C::block / Run::size));
        const int col = first + mine;
        if (col < end && col % C::block == 0) *args.scales.at(row, col / C::block) = scale;
        store(args, run, row, col, scale);
      }
    } else {
      Run held[C::held];
      pk::uint32 absmax = 0;
      PK_UNROLL for (int n = 0; n < C::held; ++n) held[n] = load(n * step);
      PK_UNROLL for (int n = 0; n < C::held; ++n) fetch_ahead(n * step);
      PK_UNROLL for (Run& run : held) absmax = (run = turned(run)).absmax(absmax);
      PK_ROLLED for (int first = C::held * step; C::is_long && first < end; first += step)
        absmax = turned(load(first)).absmax(absmax);

      const int lane = pk::lane_index() % group, groups = sharers / group;
      absmax = pk::wave_reduce(absmax, pk::Max{}, group);
      if (lane == 0) shared.of_group[pk::thread_index() / group] = absmax;
      pk::sync_block();
      PK_ROLLED for (int n = lane; n < groups; n += group)
        absmax = pk::max(absmax, shared.of_group[place * groups + n]);
      const float scale = Quantizer::scale_for(pk::wave_reduce(absmax, pk::Max{}, group));
      if (thread == 0) *args.scales.at(row) = scale;

      PK_UNROLL for (int n = 0; n < C::held; ++n) store(args, held[n], row, n * step + mine, scale);
      PK_ROLLED for (int first = C::held * step; C::is_long && first < end; first += step)
        store(args, turned(load(first)), row, first + mine, scale);
    }
  }
};

}  // namespace int8
