// The two passes that softmax, cross-entropy and their gradients all make: summarise a row, then write it.
// In between, a lane's last batch waits in registers and its first ones in shared memory. Only the rest is read again.
//
// Args begins with `rows` and ends with `summaries`, which carries each part's from one launch to the next.
// An op is made from (args, place), and has:
//   exponentiates, sums     whether it needs Summary's top and total of score(a, b), and its sum of term(a, b)
//   writes, hides           whether it has an output, and whether `visible` may be less than the row
//   visible                 the columns that are read; the output is zero in the others
//   finish(summary, place)  called between the passes
//   result(a, b, col)       the output, from the two inputs' elements
//
// Parameters: those of row.h; THREADS, RESIDENT; PASS.
#pragma once
#include "softmax/row.h"
#include "softmax/summary.h"

// A row that is split among blocks which cannot talk takes two launches.
enum class Pass { both, first, second };
constexpr Pass pass = Pass::PASS;

// Batches in the shared memory that follows the exchange. Each thread reads only what it wrote.
class Shelf {
 public:
  PK_DEVICE Shelf(Exchange& exchange, int batches)
      : first_(reinterpret_cast<Run<FIRST, WIDTH>*>(&exchange + 1)),
        second_(reinterpret_cast<Run<SECOND, WIDTH>*>(first_ + batches * RUNS * pk::block_size())) {}

  PK_DEVICE void put(const Body& body, int batch) const {
    body.for_each_run([&](int r) {
      first_[slot(batch, r)] = body.first[r];
      if constexpr (HAS_SECOND) second_[slot(batch, r)] = body.second[r];
    });
  }

  PK_DEVICE void take(Body& body, int batch) const {
    body.for_each_run([&](int r) {
      body.first[r] = first_[slot(batch, r)];
      if constexpr (HAS_SECOND) body.second[r] = second_[slot(batch, r)];
    });
  }

 private:
  static PK_DEVICE int slot(int batch, int r) { return (batch * RUNS + r) * pk::block_size() + pk::thread_index(); }

  Run<FIRST, WIDTH>* first_;
  Run<SECOND, WIDTH>* second_;
};

PK_DEVICE Lines lines_of(const Rows& rows, const Place& place) {
  const auto stride = [](const auto& tensor) { return tensor.stride[RANK - 1]; };
  return {{place.start_in(rows.first), stride(rows.first)},
          {HAS_SECOND ? place.start_in(rows.second) : nullptr, stride(rows.second)},
          {place.start_in(rows.out), stride(rows.out)}};
}

// Counted from the tensor's first run, so that the order of a sum does not depend on where the tensor was allocated.
template <class T> PK_DEVICE pk::uint32 phase_of(T* row, T* tensor) {
  const pk::uint32 first_run = reinterpret_cast<pk::uint64>(tensor) & -(WIDTH * sizeof(T));
  return (pk::uint32(reinterpret_cast<pk::uint64>(row)) - first_run) / sizeof(T);
}

PK_DEVICE void write_zeros(const Lines& lines, Span span, pk::uint32 phase, const Place& place) {
  if (span.begin >= span.end) return;
  const Cut cut(span, phase, place);
  const auto zero = [](int) { return 0.0f; };
  Edges edges;
  cut.place(edges);
  edges.for_each_run([&](int r) { Run<OUTPUT, 1>::store(lines.out.at(edges.col[r]), zero); });
  PK_ROLLED for (int batch = cut.batches() - 1; batch >= 0; --batch) {
    Body body;
    cut.place(body, batch);
    body.for_each_run([&](int r) { Run<OUTPUT, WIDTH>::store(lines.out.at(body.col[r]), zero); });
  }
}

template <class Op, class Args> PK_DEVICE void sweep(const Args& args, Exchange& exchange) {
  constexpr bool summarises = Op::exponentiates || Op::sums, reads_first = summarises && pass != Pass::second;
  const pk::Cluster<CLUSTER> cluster;
  const Rows& rows = args.rows;
  const Place place(rows);
  const Lines lines = lines_of(rows, place);
  const Shelf shelf(exchange, rows.kept);
  Op op(args, place);
  const pk::uint32 phase =
      Op::writes ? phase_of(lines.out.start, rows.out.data) : phase_of(lines.first.start, rows.first.data);
  const Cut cut(place.exists ? op.visible : Span{0, 0}, phase, place);
  const int last = cut.batches() - 1, kept = reads_first && Op::writes ? rows.kept : 0;

  Summary summary = Summary::of_nothing();
  Body body;
  Edges edges;
  cut.place(edges);
  edges.load(lines);
  PK_ROLLED for (int batch = 0; reads_first && batch < last; ++batch) {
    cut.place(body, batch);
    body.load(lines);
    summary.add(op, body);
    if (batch < kept) shelf.put(body, batch);
  }
  cut.place(body, last);
  body.load(lines);
  if constexpr (reads_first) summary.add(op, body, edges);

  Summary* of_parts = reinterpret_cast<Summary*>(args.summaries) + place.row * place.parts;
  if constexpr (pass == Pass::second)
    for (int part = place.lane; part < place.parts; part += place.lanes) summary.merge(of_parts[part]);
  if constexpr (summarises) share_in_block<Op>(summary, rows, place, exchange);
  if constexpr (pass == Pass::first) {
    if (place.exists && place.lane == 0) of_parts[place.part] = summary;
    return;
  }
  if constexpr (CLUSTER > 1) {
    cluster.gather(exchange.in_cluster, summary);
    summary = exchange.in_cluster[place.lane % CLUSTER];
    summary.share_in_wave<Op>(CLUSTER);
  }
  op.finish(summary, place);

  if constexpr (Op::writes) {
    const auto result = [&](float a, float b, int col) { return op.result(a, b, col); };
    body.store(lines, result);
    edges.store(lines, result);
    // Backwards, because what was read last is likeliest to be in the cache.
    PK_ROLLED for (int batch = last - 1; batch >= 0; --batch) {
      cut.place(body, batch);
      if (batch < kept) shelf.take(body, batch);
      else body.load(lines);
      body.store(lines, result);
    }
    if (Op::hides && place.exists) {
      write_zeros(lines, {0, op.visible.begin}, phase, place);
      write_zeros(lines, {op.visible.end, rows.size()}, phase, place);
    }
  }
}

#if CLUSTER > 1
#define SWEEP_CLUSTERS(name) PK_CLUSTERS(name, Args, CLUSTER)
#else
#define SWEEP_CLUSTERS(name)
#endif

#define SWEEP_KERNEL(name, Op) \
  SWEEP_CLUSTERS(name) PK_KERNEL(name, Args, Exchange, THREADS, RESIDENT) { sweep<Op>(args, shared); }
