// The backward pass's arguments, and what one job loads.
//
// A job keeps one tile of keys, and passes the queries of every head in its group. Many jobs then add to each query's
// gradient, in no fixed order. For repeatable bits there are two launches instead: one FOR_KEYS alone, and one
// FOR_QUERIES alone, whose jobs keep a tile of queries and pass the keys.
//
// Parameters: FOR_KEYS, FOR_QUERIES; GROUP, the query heads to a key head; PARTS, the jobs that share a group, each
// with a head of its own in the keys' gradients; SLICE, the gradients' columns in one job.
#pragma once
#include "attention/statistics.h"

constexpr int slices = HEAD_SIZE / SLICE, heads_in_job = FOR_KEYS ? GROUP / PARTS : 1;

using QueryTile = pk::SharedTile<ELEMENT, QUERIES, HEAD_SIZE>;
using KeyTile = pk::SharedTile<ELEMENT, KEYS, HEAD_SIZE>;
using Statistics = pk::SharedRows<float, statistic_rows, QUERIES>;

struct Args {
  pk::Source<KeyTile, 4> k, v;                // [B, Hkv, Tk, D]
  pk::Source<QueryTile, 4> q, out_gradient;   // [B, H, Tq, D]
  pk::Source<Statistics, 4> statistics;       // [B, H, slots x rows, QUERIES]
  pk::Tensor<ELEMENT, 4> k_gradient, v_gradient;
  pk::Tensor<float, 4> query_sums;            // [B, H, slots, floats]
  pk::Tensor<float, 4> mask_gradient;         // [B, H, Tq, Tk], perhaps broadcast
  pk::Tensor<const int, 4> mask_lists;        // [B, heads of jobs, kept tiles, list]
  Sequences sequences;
  Scoring scoring;
  Schedule schedule;
  pk::Jobs jobs;

  PK_DEVICE void pk_hints() const {
    if (pk::thread_index() != 0) return;
    q.prefetch(), out_gradient.prefetch(), statistics.prefetch(), k.prefetch(), v.prefetch();
  }
};

struct Step {
  int head, first_query, first_key, slot;
  bool reads_mask;
};

struct Job {
  Sequence sequence;
  int head, kept_tile, slice, first_slot, key_capacity;
  Route route;

  static PK_DEVICE Job describe(const Args& args, pk::uint32 number) {
    const Sequences& sequences = args.sequences;
    number = pk::by_chiplet<slices>(number, args.jobs.count);
    const auto turn = args.schedule.turn(number / slices);
    const Slot slot = FOR_KEYS ? sequences.key_slot(turn.batch, turn.rank, KEYS)
                               : sequences.query_slot(turn.batch, args.schedule.slots - 1 - turn.rank, QUERIES);
    const Sequence& sequence = slot.sequence;
    Job job{sequence, turn.head, slot.tile, int(number % slices), sequences.first_query_slot(sequence, QUERIES),
            sequences.key_capacity(sequence)};

    constexpr int kept = FOR_KEYS ? KEYS : QUERIES;
    const int first = slot.tile * kept, last = pk::min(first + kept, FOR_KEYS ? sequence.keys : sequence.queries) - 1;
    if (last < first) return job;
    if (FOR_KEYS)
      job.route = Route::over(sequences.queries_that_see(sequence, first, last), QUERIES, job.mask_list(args));
    else job.route = Route::over(sequences.keys_seen(sequence, first, last), KEYS, job.mask_list(args));
    return job;
  }

  PK_DEVICE int steps() const { return route.count * heads_in_job; }

  // From the last queries back, so that causal jobs that start together read the same tiles together.
  PK_DEVICE Step step(const Args& args, pk::uint32 n) const {
    const Route::Stop stop = route.stop(route.count - 1 - n / heads_in_job, mask_list(args));
    const int query_tile = FOR_KEYS ? stop.tile : kept_tile, key_tile = FOR_KEYS ? kept_tile : stop.tile;
    return {int(head * heads_in_job + n % heads_in_job), query_tile * QUERIES, key_tile * KEYS,
            (PACKED ? first_slot : 0) + query_tile, stop.reads_mask};
  }

  // The tiles at corner_of(Step) for every step, or with Kept for the first alone.
  template <bool Kept, class Source, class F>
  PK_DEVICE auto walk(const Args& args, const Source& source, int end_row, F corner_of) const {
    const auto all =
        source.tiles(steps(), [&args, job = *this, corner_of](int n) { return corner_of(job.step(args, n)); });
    const auto cut = all.before_row(PACKED || KEY_COUNTS ? end_row : all.end_row);
    if constexpr (Kept) return cut.once(steps() > 0);
    else return cut;
  }

  PK_DEVICE auto loads(const Args& args) const {
    const Sequence s = sequence;
    const auto keys = [s](Step at) { return pk::corner(s.batch(), at.head / GROUP, s.key_row(at.first_key), 0); };
    const auto queries = [s](Step at) { return pk::corner(s.batch(), at.head, s.query_row(at.first_query), 0); };
    const auto statistics = [s](Step at) { return pk::corner(s.batch(), at.head, at.slot * statistic_rows, 0); };
    return pk::loads(walk<!FOR_KEYS>(args, args.q, s.query_row(s.queries), queries),
                     walk<!FOR_KEYS>(args, args.out_gradient, s.query_row(s.queries), queries),
                     walk<!FOR_KEYS>(args, args.statistics, args.statistics.size(2), statistics),
                     walk<FOR_KEYS>(args, args.k, s.key_row(s.keys), keys),
                     walk<FOR_KEYS>(args, args.v, s.key_row(s.keys), keys));
  }

  PK_DEVICE float* query_sum(const Args& args, Step at) const {
    return args.query_sums.at(sequence.batch(), at.head, at.slot) + (slices > 1 ? slice * QUERIES * SLICE : 0);
  }

  // Keys that are not in use get zeros.
  PK_DEVICE pk::View<ELEMENT> rows_of(const pk::Tensor<ELEMENT, 4>& gradient) const {
    pk::View<ELEMENT> view = gradient.matrix(sequence.batch(), head).from(sequence.key_row(0), 0);
    view.rows = key_capacity;
    return view.from(kept_tile * KEYS, slices > 1 ? slice * SLICE : 0);
  }

 private:
  PK_DEVICE const int* mask_list(const Args& args) const {
    return args.mask_lists.at(sequence.number, head, kept_tile);
  }
};
