// The backward pass's arguments, and what one job loads.
//
// A job keeps one tile of keys, and passes the queries of every head in its group. Many jobs then add to each query's
// gradient, in no fixed order. For repeatable bits there are two launches instead: one for_keys alone, and one
// for_queries alone, whose jobs keep a tile of queries and pass the keys.
//
// Config: for_keys, for_queries; group, the query heads to a key head; parts, the jobs that share a group, each
// with a head of its own in the keys' gradients; slice and value_slice, the columns of dK and of dV in one job;
// wave_cols, the columns of waves that share those; piece, those of dQ that are summed at once;
// stages_mask, if the mask comes through a ring; whole_vectors, if the gradients' rows are made of those.
#pragma once
#include "attention/statistics.h"

namespace attention {

template <class C> struct BackwardArgs {
  PK_FIELDS(
    pk::Source<typename C::KeyRing::Tile, 4> k;  // [B, Hkv, Tk, D]
    pk::Source<typename C::ValueRing::Tile, 4> v;
    pk::Source<typename C::QueryRing::Tile, 4> q;  // [B, H, Tq, D]
    pk::Source<typename C::GradientRing::Tile, 4> out_gradient;
    pk::Source<typename C::StatisticsRing::Tile, 4> statistics;  // [B, H, slots x rows, queries]
    pk::Source<typename C::MaskRing::Tile, 4> staged_mask;
    pk::Tensor<typename C::Element, 4> k_gradient, v_gradient;
    pk::Tensor<float, 4> query_sums;      // [B, H, slots, floats]
    pk::Tensor<float, 5> mask_gradient;   // [B, H, Tq, Tk], perhaps broadcast, of a CompensatedSum's one or two floats
    pk::Tensor<const int, 4> mask_lists;  // [B, heads of jobs, kept tiles, list]
    Sequences<C> sequences;
    Scoring<C> scoring;
    Schedule schedule;
    pk::Jobs jobs;
  )
  static constexpr bool pk_starts_early = true;

  PK_DEVICE void prefetch() const {
    q.prefetch(), out_gradient.prefetch(), statistics.prefetch(), k.prefetch(), v.prefetch();
  }
};

struct BackwardStep {
  int head, first_query, first_key, slot;
  bool reads_mask;
};

template <class C> struct BackwardJob {
  using Args = BackwardArgs<C>;
  using Step = BackwardStep;
  static constexpr int queries = C::QueryRing::Tile::rows, keys = C::KeyRing::Tile::rows;
  static constexpr int slices = C::KeyRing::Tile::cols / C::slice, heads_in_job = C::for_keys ? C::group / C::parts : 1;

  Sequence<C> sequence;
  int head, kept_tile, slice, first_slot, key_capacity;
  TileRange<C> tiles;

  static PK_DEVICE BackwardJob describe(const Args& args, pk::uint32 number) {
    const Sequences<C>& sequences = args.sequences;
    number = pk::by_chiplet<slices>(number, args.jobs.count);
    const auto turn = args.schedule.turn(number / slices);
    const Slot<C> slot = C::for_keys ? sequences.key_slot(turn.batch, turn.rank, keys)
                                     : sequences.query_slot(turn.batch, args.schedule.slots - 1 - turn.rank, queries);
    const Sequence<C>& sequence = slot.sequence;
    BackwardJob job{sequence, turn.head, slot.tile, int(number % slices), sequences.first_query_slot(sequence, queries),
                    sequences.key_capacity(sequence)};

    constexpr int kept = C::for_keys ? keys : queries, passed = C::for_keys ? queries : keys;
    const int first = slot.tile * kept;
    const int last = pk::min(first + kept, C::for_keys ? sequence.keys : sequence.queries) - 1;
    if (last < first) return job;
    const Span rows =
        C::for_keys ? sequences.queries_that_see(sequence, first, last) : sequences.keys_seen(sequence, first, last);
    job.tiles = TileRange<C>::over(rows, passed, job.mask_list(args));
    return job;
  }

  // With whatever all jobs share taken from the arguments, which need no registers.
  PK_DEVICE BackwardJob lightened(const Args& args) const {
    BackwardJob job = *this;
    if (!C::packed && !C::key_counts) job.sequence = args.sequences.query_slot(sequence.number, 0, 1).sequence;
    if (!C::packed) job.key_capacity = args.sequences.keys;
    return job.slice = slices > 1 ? slice : 0, job;
  }

  PK_DEVICE int steps() const { return tiles.count * heads_in_job; }

  // From the last queries back, so that causal jobs that start together read the same tiles together.
  PK_DEVICE Step step(const Args& args, pk::uint32 n) const {
    const VisibleTile tile = tiles.at(tiles.count - 1 - n / heads_in_job, mask_list(args));
    const int query_tile = C::for_keys ? tile.number : kept_tile, key_tile = C::for_keys ? kept_tile : tile.number;
    return {int(head * heads_in_job + n % heads_in_job), query_tile * queries, key_tile * keys,
            (C::packed ? first_slot : 0) + query_tile, tile.reads_mask};
  }

  PK_DEVICE auto loads(const Args& args) const {
    const Sequence<C> s = sequence;
    const auto key = [s](Step at) { return pk::corner(s.batch(), at.head / C::group, s.key_row(at.first_key), 0); };
    const auto query = [s](Step at) { return pk::corner(s.batch(), at.head, s.query_row(at.first_query), 0); };
    const auto statistics = [s](Step at) { return pk::corner(s.batch(), at.head, at.slot * statistic_rows<C>, 0); };
    const auto entries = [s](Step at) { return pk::corner(s.number, at.head, at.first_query, at.first_key); };
    const auto all_and = [&](auto... mask) {
      return pk::loads(walk<!C::for_keys>(args, args.q, s.query_row(s.queries), query),
                       walk<!C::for_keys>(args, args.out_gradient, s.query_row(s.queries), query),
                       walk<!C::for_keys>(args, args.statistics, args.statistics.size(2), statistics),
                       walk<C::for_keys>(args, args.k, s.key_row(s.keys), key),
                       walk<C::for_keys>(args, args.v, s.key_row(s.keys), key), mask...);
    };
    if constexpr (C::stages_mask) return all_and(walk<false>(args, args.staged_mask, s.queries, entries));
    else return all_and();
  }

  PK_DEVICE float* query_sum(const Args& args, Step at, int piece) const {
    const int first_col = (slices > 1 ? slice * C::slice : 0) + piece * C::piece;
    return args.query_sums.at(sequence.batch(), at.head, at.slot) + first_col * queries;
  }

  // Keys that are not in use get zeros.
  template <class T> PK_DEVICE auto rows_of(const pk::Tensor<T, 4>& gradient, int width) const {
    pk::View<T> view = gradient.matrix(sequence.batch(), head).from(sequence.key_row(0), 0);
    view.rows = key_capacity;
    return pk::in_whole_vectors<C::whole_vectors>(view.from(kept_tile * keys, slices > 1 ? slice * width : 0));
  }

 private:
  PK_DEVICE const int* mask_list(const Args& args) const {
    return args.mask_lists.at(sequence.number, head, kept_tile);
  }

  // The tiles at corner_of(Step) for every step, or with Kept for the first alone.
  template <bool Kept, class Source, class F>
  PK_DEVICE auto walk(const Args& args, const Source& source, int end_row, F corner_of) const {
    const auto all =
        source.tiles(steps(), [&args, job = *this, corner_of](int n) { return corner_of(job.step(args, n)); });
    const auto cut = [&] {
      if constexpr (C::packed || C::key_counts) return all.before_row(end_row);
      else return all;
    }();
    if constexpr (Kept) return cut.once(steps() > 0);
    else return cut;
  }
};

}  // namespace attention
