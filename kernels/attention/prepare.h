// Before the backward pass: each query's statistics, and a cleared sum for its gradient. A block takes a tile.
//
// Config: Element, queries, sinks; and that of statistics.h.
#pragma once
#include "attention/statistics.h"
#include "lib/compensated_sum.h"

namespace attention {

template <class C> struct Prepare {
  using Element = typename C::Element;
  using Shared = pk::NoShared;
  static constexpr int resident = 1;
  static constexpr int threads = 128, lanes_per_row = 8, width = pk::vector_size<Element>;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const Element, 4> out, out_gradient;  // [B, H, Tq, Dv], in whole, aligned vectors
      pk::Tensor<const float, 3> lse, residual, lse_gradient;
      pk::Tensor<const float, 1> sinks;
      pk::Tensor<float, 4> statistics;     // [B, H, slots x rows, queries]
      pk::Tensor<float, 4> query_sums;     // [B, H, slots, floats]
      pk::Tensor<float, 3> sink_gradient;  // [B, H, Tq]: each query's part
      Sequences<C> sequences;
    )
    static constexpr bool pk_starts_early = true;
  };

  // Delta is subtracted from numbers that are nearly the same.
  using Dot = pk::CompensatedSum<sizeof(Element) == 4>;

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const pk::uint32 heads = args.query_sums.size[1], slots = args.query_sums.size[2], block = pk::block_index();
    const int head = block % heads, slot = block / heads % slots, batch = block / heads / slots;
    const Slot<C> place = args.sequences.query_slot(batch, slot, C::queries);

    float* sums = args.query_sums.at(batch, head, slot);
    for (int i = 4 * pk::thread_index(); i < args.query_sums.size[3]; i += 4 * threads)
      pk::store_vector(sums + i, pk::Vector<float, 4>{});

    constexpr int at_once = threads / lanes_per_row, passes = C::queries / at_once;
    const int lane = pk::thread_index() % lanes_per_row, first = pk::thread_index() / lanes_per_row;
    const auto query_of = [&](int pass) { return place.tile * C::queries + pass * at_once + first; };
    const bool is_lone = sees_lone_keys(args.sequences, place.sequence);
    Dot deltas[passes] = {};
    for (int col = lane * width; col < args.out.size[3] && !is_lone; col += lanes_per_row * width)
      PK_UNROLL for (int pass = 0; pass < passes; ++pass) {
        const int row = pk::min(place.sequence.query_row(query_of(pass)), args.sequences.queries - 1);
        const auto out = pk::load_vector<width>(args.out.at(batch, head, row) + col);
        const auto gradient = pk::load_vector<width>(args.out_gradient.at(batch, head, row) + col);
        PK_UNROLL for (int e = 0; e < width; ++e) deltas[pass].add(out.as_float(e), gradient.as_float(e));
      }

    // Lane n of a row's lanes finishes pass n.
    static_assert(passes <= lanes_per_row);
    float delta = 0.0f;
    PK_UNROLL for (int pass = 0; pass < passes; ++pass) {
      const float total = deltas[pass].over_lanes(lanes_per_row);
      if (pass == lane) delta = total;
    }
    if (lane >= passes) return;

    const int row = place.sequence.query_row(query_of(lane));
    const bool exists = query_of(lane) < place.sequence.queries;
    const float lse = exists ? *args.lse.at(batch, head, row) : -pk::infinity();
    const bool has_weights = lse != -pk::infinity();
    const float residual = C::keeps_residual && has_weights ? *args.residual.at(batch, head, row) : 0.0f;
    if (!has_weights) delta = 0.0f;
    else if (args.lse_gradient.data) delta -= *args.lse_gradient.at(batch, head, row);

    float* statistics = args.statistics.at(batch, head, slot * statistic_rows<C>, lane * at_once + first);
    statistics[offset_row * C::queries] = has_weights ? -lse * (C::scale_first ? 1.0f : pk::log2_e) : -pk::infinity();
    statistics[delta_row * C::queries] = delta;
    if (C::keeps_residual) statistics[residual_row * C::queries] = residual;
    if (C::sinks && exists)
      *args.sink_gradient.at(batch, head, row) =
          has_weights ? -delta * pk::exp(*args.sinks.at(head) - lse - residual) : 0.0f;
  }
};

}  // namespace attention
