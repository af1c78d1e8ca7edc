// Threads that share a row load it, perhaps rotate it, and quantise it. They read it once if it fits their registers.
//
// Config: rotate; block, the elements that share a scale, or 0 for the row; high_plane, for two planes;
// held, the runs in a thread's registers; is_long, if those are less than a row;
// whole, if rows are contiguous, aligned and made of whole runs.
#pragma once
#include "lib/quantizer.h"

namespace int8 {

// This thread is one of `sharers` neighbours, which take the row up to `end`. They are whole groups of Group lanes.
struct RowShare {
  int row, end, place, sharers;  // `place` numbers them among the block's
  PK_DEVICE int thread() const { return pk::thread_index() - place * sharers; }
};

// Part of a kernel's Shared. Every thread of the block calls it.
template <class C, int Threads, int Group> struct RowQuantizer {
  using Run = pk::FloatRun;
  using Quantizer = pk::Quantizer<1 + C::high_plane, !C::rotate>;

  pk::uint32 of_group[Threads / Group];

  // Calls loaded(first) once the runs from that column are on their way,
  // put_scale(block, scale), and put(plane, col, bytes).
  template <class X, class Loaded, class PutScale, class Put>
  PK_DEVICE void run(const X& x, RowShare share, Loaded loaded, PutScale put_scale, Put put) {
    const int step = share.sharers * Run::size, mine = share.thread() * Run::size, end = share.end;
    const auto load = [&](int first) { return Run::load<C::whole>(x, share.row, first + mine); };
    const auto turned = [](Run run) {
      if (C::rotate) run.rotate();
      return run;
    };
    const auto store = [&](const Run& run, int col, float scale) {
      if (col < end) Quantizer::quantize(run, scale, [&](int plane, const auto& bytes) { put(plane, col, bytes); });
    };

    if constexpr (C::block != 0) {
      PK_ROLLED for (int first = 0; first < end; first += step) {
        const int col = first + mine;
        const Run given = load(first);
        loaded(first);
        const Run run = turned(given);
        const float scale = Quantizer::scale_for(pk::wave_reduce(run.absmax(), pk::Max{}, C::block / Run::size));
        if (col < end && col % C::block == 0) put_scale(col / C::block, scale);
        store(run, col, scale);
      }
    } else {
      Run held[C::held];
      pk::uint32 absmax = 0;
      PK_UNROLL for (int n = 0; n < C::held; ++n) held[n] = load(n * step);
      PK_UNROLL for (int n = 0; n < C::held; ++n) loaded(n * step);
      PK_UNROLL for (Run& run : held) absmax = (run = turned(run)).absmax(absmax);
      PK_ROLLED for (int first = C::held * step; C::is_long && first < end; first += step)
        absmax = turned(load(first)).absmax(absmax);

      const int lane = pk::lane_index() % Group, groups = share.sharers / Group;
      absmax = pk::wave_reduce(absmax, pk::Max{}, Group);
      if (lane == 0) of_group[pk::thread_index() / Group] = absmax;
      pk::sync_block();
      PK_ROLLED for (int n = lane; n < groups; n += Group) absmax = pk::max(absmax, of_group[share.place * groups + n]);
      const float scale = Quantizer::scale_for(pk::wave_reduce(absmax, pk::Max{}, Group));
      if (mine == 0) put_scale(0, scale);

      PK_UNROLL for (int n = 0; n < C::held; ++n) store(held[n], n * step + mine, scale);
      PK_ROLLED for (int first = C::held * step; C::is_long && first < end; first += step)
        store(turned(load(first)), first + mine, scale);
    }
  }
};

}  // namespace int8
