// The two passes that softmax, cross-entropy and their gradients all make: summarise a row, then write it.
// In between, a lane's last batch waits in registers and its first ones in shared memory. Only the rest is read again.
//
// An op is made from (its own Args, rows, place), and has:
//   exponentiates, sums     whether it needs Summary's row_max and row_sum of score(a, b), and its sum of term(a, b)
//   writes, hides           whether it has an output, and whether `visible` may be less than the row
//   visible                 the columns that are read; the output is zero in the others
//   finish(summary, place)  called between the passes
//   result(a, b, col)       the output, from the two inputs' elements
//
// Config: that of row.h and batch.h; threads, resident; pass.
#pragma once
#include "softmax/batch.h"
#include "softmax/summary.h"

namespace softmax {

// A row that is split among blocks which cannot talk takes two launches.
enum Pass { both_passes, first_pass, second_pass };

template <class C, class Op> struct Sweep {
  using Shared = Exchange<C>;
  static constexpr int threads = C::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      Rows<C> all;
      typename Op::Args op;
      float* summaries;  // each part's, from one launch to the next
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& exchange) {
    pk::await_earlier_kernels();
    constexpr bool summarises = Op::exponentiates || Op::sums, reads_first = summarises && C::pass != second_pass;
    const pk::Cluster<C::cluster> cluster;
    const Rows<C>& rows = args.all;
    const Place<C> place(rows);
    const Lines<C> lines = lines_of(rows, place);
    const SharedBatches<C> stored(&exchange + 1, rows.kept);
    Op op(args.op, rows, place);
    const pk::uint32 phase =
        Op::writes ? phase_of<C>(lines.out.start, rows.out.data) : phase_of<C>(lines.first.start, rows.first.data);
    const Cut<C> cut(place.exists ? op.visible : Span{0, 0}, phase, place);
    const int last = cut.batches() - 1, kept = reads_first && Op::writes ? rows.kept : 0;

    auto summary = Summary<C>::of_nothing();
    Body<C> body;
    Edges<C> edges;
    cut.place(edges);
    edges.load(lines);
    PK_ROLLED for (int batch = 0; reads_first && batch < last; ++batch) {
      cut.place(body, batch);
      body.load(lines);
      summary.add(op, body);
      if (batch < kept) stored.put(body, batch);
    }
    cut.place(body, last);
    body.load(lines);
    if constexpr (reads_first) summary.add(op, body, edges);

    auto* of_parts = reinterpret_cast<Summary<C>*>(args.summaries) + place.row * place.parts;
    if constexpr (C::pass == second_pass)
      for (int part = place.lane; part < place.parts; part += place.lanes) summary.merge(of_parts[part]);
    if constexpr (summarises) share_in_block<Op>(summary, rows, place, exchange);
    if constexpr (C::pass == first_pass) {
      if (place.exists && place.lane == 0) of_parts[place.part] = summary;
      return;
    }
    if constexpr (C::cluster > 1) {
      cluster.gather(exchange.in_cluster, summary);
      summary = exchange.in_cluster[place.lane % C::cluster];
      summary.template share_in_wave<Op>(C::cluster);
    }
    op.finish(summary, place);

    if constexpr (Op::writes) {
      const auto result = [&](float a, float b, int col) { return op.result(a, b, col); };
      body.store(lines, result);
      edges.store(lines, result);
      // Backwards, because what was read last is likeliest to be in the cache.
      PK_ROLLED for (int batch = last - 1; batch >= 0; --batch) {
        cut.place(body, batch);
        if (batch < kept) stored.take(body, batch);
        else body.load(lines);
        body.store(lines, result);
      }
      if (Op::hides && place.exists) {
        write_zeros(lines, {0, op.visible.begin}, phase, place);
        write_zeros(lines, {op.visible.end, rows.size()}, phase, place);
      }
    }
  }
};

}  // namespace softmax
