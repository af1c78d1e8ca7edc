// Which of a row's elements a lane takes, and how it holds them.
//
// Config: width, a run's elements; runs, that a lane loads at once; is_long, if a row may take several such batches;
// edges, the single elements that a lane may have at each end of a row.
#pragma once
#include "softmax/row.h"

namespace softmax {

// Neighbouring elements, still packed as they are in memory.
template <class T, int N> struct Run {
  pk::Vector<T, N> packed;

  PK_DEVICE float operator[](int i) const { return packed.as_float(i); }

  template <bool InStep> PK_DEVICE void load(const T* from, pk::int64 stride) {
    if constexpr (InStep) packed = pk::load_vector<N>(from);
    else packed = packed.of([&](int i) { return from[i * stride]; });
  }

  template <class F> static PK_DEVICE void store(T* to, F f) { pk::store_vector(to, pk::Vector<T, N>::of(f)); }

  // Unpacking twice is cheaper than the registers that floats would take.
  PK_DEVICE void forget_floats() {
    PK_UNROLL for (pk::uint32& word : packed.word) word = pk::opaque(word);
  }
};

template <class T> struct Run<T, 1> {
  T value;

  PK_DEVICE float operator[](int) const { return float(value); }
  template <bool> PK_DEVICE void load(const T* from, pk::int64) { value = *from; }
  template <class F> static PK_DEVICE void store(T* to, F f) { *to = T(f(0)); }
  PK_DEVICE void forget_floats() {}
};

template <int First, int Count, class F> PK_DEVICE float sum_in_pairs(F term) {
  if constexpr (Count == 1) return term(First);
  else return sum_in_pairs<First, Count / 2>(term) + sum_in_pairs<First + Count / 2, Count - Count / 2>(term);
}

// Up to Count runs of N elements from each input. A column below zero marks a run that is not there.
template <class C, int Count, int N> struct Batch {
  Run<typename C::First, N> first[Count];
  Run<typename C::Second, N> second[Count];
  int col[Count];

  PK_DEVICE void load(const Lines<C>& from) {
    for_each_run([&](int r) {
      first[r].template load<C::first_in_step>(from.first.at(col[r]), from.first.stride);
      if constexpr (C::has_second)
        second[r].template load<C::second_in_step>(from.second.at(col[r]), from.second.stride);
    });
  }

  // Calls f(first's element, second's).
  template <class F> PK_DEVICE void for_each(F f) const {
    for_each_run([&](int r) {
      PK_UNROLL for (int i = 0; i < N; ++i) f(first[r][i], C::has_second ? second[r][i] : 0.0f);
    });
  }

  // The sum of the same, in pairs: a large term then takes few roundings.
  template <class F> PK_DEVICE float sum(F f) const {
    float of_run[Count] = {};
    for_each_run([&](int r) {
      of_run[r] = sum_in_pairs<0, N>([&](int i) { return f(first[r][i], C::has_second ? second[r][i] : 0.0f); });
    });
    return sum_in_pairs<0, Count>([&](int r) { return of_run[r]; });
  }

  // Stores f(first's element, second's, column).
  template <class F> PK_DEVICE void store(const Lines<C>& to, F f) {
    for_each_run([&](int r) {
      first[r].forget_floats();
      if constexpr (C::has_second) second[r].forget_floats();
      const auto result = [&](int i) { return f(first[r][i], C::has_second ? second[r][i] : 0.0f, col[r] + i); };
      Run<typename C::Output, N>::store(to.out.at(col[r]), result);
    });
  }

  template <class F> PK_DEVICE void for_each_run(F f) const {
    PK_UNROLL for (int r = 0; r < Count; ++r)
      if (col[r] >= 0) f(r);
  }
};

template <class C> using Body = Batch<C, C::runs, C::width>;
template <class C> using Edges = Batch<C, 2 * pk::max(C::edges, 1), 1>;

// Batches that wait in shared memory. Each thread reads only what it wrote.
template <class C> class SharedBatches {
  using FirstRun = Run<typename C::First, C::width>;
  using SecondRun = Run<typename C::Second, C::width>;

 public:
  PK_DEVICE SharedBatches(void* memory, int batches)
      : first_(static_cast<FirstRun*>(memory)),
        second_(reinterpret_cast<SecondRun*>(first_ + batches * C::runs * pk::block_size())) {}

  PK_DEVICE void put(const Body<C>& body, int batch) const {
    body.for_each_run([&](int r) {
      first_[slot(batch, r)] = body.first[r];
      if constexpr (C::has_second) second_[slot(batch, r)] = body.second[r];
    });
  }

  PK_DEVICE void take(Body<C>& body, int batch) const {
    body.for_each_run([&](int r) {
      body.first[r] = first_[slot(batch, r)];
      if constexpr (C::has_second) body.second[r] = second_[slot(batch, r)];
    });
  }

 private:
  static PK_DEVICE int slot(int batch, int r) { return (batch * C::runs + r) * pk::block_size() + pk::thread_index(); }

  FirstRun* first_;
  SecondRun* second_;
};

// Counted from the tensor's first run, so that the order of a sum does not depend on where the tensor was allocated.
template <class C, class T> PK_DEVICE pk::uint32 phase_of(T* row, T* tensor) {
  const pk::uint32 first_run = reinterpret_cast<pk::uint64>(tensor) & -(C::width * sizeof(T));
  return (pk::uint32(reinterpret_cast<pk::uint64>(row)) - first_run) / sizeof(T);
}

// Cuts a span into aligned runs, which the parts share evenly, and the single elements before and after them.
template <class C> class Cut {
 public:
  // `phase` is the number of elements that the row starts past an aligned address.
  PK_DEVICE Cut(Span span, pk::uint32 phase, const Place<C>& place) : span_(span), lanes_(place.lanes) {
    const int head = C::edges ? pk::min<int>(-(phase + span.begin) % C::width, span.end - span.begin) : 0;
    const int runs = pk::uint32(span.end - span.begin - head) / C::width;
    body_ = {span.begin + head, span.begin + head + runs * C::width};
    mine_ = body_, lane_ = place.lane, has_edges_ = place.part == 0;
    origin_ = body_.begin;
    if constexpr (C::split || C::is_long) {
      // Waves start at the borders of cache lines, so that no two of them write parts of one.
      constexpr pk::uint32 line = C::width > 1 ? 8 * C::width : 1;
      origin_ -= (phase + origin_) % line;
      const int share = pk::ceil_div<pk::uint32>(body_.end - origin_, line * place.parts) * line;
      origin_ += place.part * share;
      mine_ = {pk::max(origin_, body_.begin), pk::min(origin_ + share, body_.end)};
    }
  }

  PK_DEVICE int batches() const {
    return C::is_long ? pk::max(pk::ceil_div(mine_.end - origin_, lanes_ * C::runs * C::width), 1) : 1;
  }

  PK_DEVICE void place(Body<C>& body, int batch) const {
    PK_UNROLL for (int r = 0; r < C::runs; ++r) {
      const int col = origin_ + ((batch * C::runs + r) * lanes_ + lane_) * C::width;
      body.col[r] = col < mine_.end && (r > 0 || col >= mine_.begin) ? col : -1;
    }
  }

  PK_DEVICE void place(Edges<C>& edges) const {
    PK_UNROLL for (int e = 0; e < pk::max(C::edges, 1); ++e) {
      const int before = span_.begin + e * lanes_ + lane_, after = body_.end + e * lanes_ + lane_;
      edges.col[2 * e] = C::edges && has_edges_ && before < body_.begin ? before : -1;
      edges.col[2 * e + 1] = C::edges && has_edges_ && after < span_.end ? after : -1;
    }
  }

 private:
  Span span_, body_, mine_;
  int origin_, lane_, lanes_;
  bool has_edges_;
};

template <class C>
PK_DEVICE void write_zeros(const Lines<C>& lines, Span span, pk::uint32 phase, const Place<C>& place) {
  if (span.begin >= span.end) return;
  const Cut<C> cut(span, phase, place);
  const auto zero = [](int) { return 0.0f; };
  Edges<C> edges;
  cut.place(edges);
  edges.for_each_run([&](int r) { Run<typename C::Output, 1>::store(lines.out.at(edges.col[r]), zero); });
  PK_ROLLED for (int batch = cut.batches() - 1; batch >= 0; --batch) {
    Body<C> body;
    cut.place(body, batch);
    body.for_each_run([&](int r) { Run<typename C::Output, C::width>::store(lines.out.at(body.col[r]), zero); });
  }
}

}  // namespace softmax
