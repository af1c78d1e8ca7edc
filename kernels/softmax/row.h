// Where a row lies in its tensors, and which of its elements a lane takes.
//
// Parameters: FIRST, SECOND and OUTPUT, the operands' types, with HAS_SECOND; RANK, with rows along the last dimension;
// WIDTH, a run's elements; FIRST_IN_STEP and SECOND_IN_STEP, if that input's runs are aligned where the output's are;
// RUNS, that a lane loads at once; EDGES, the single elements that it may have at each end of a row;
// LONG, if a row may take several batches;
// SPLIT, if several blocks share it, and CLUSTER, their number if they form one;
// ACROSS, if neighbouring threads take neighbouring rows.
#pragma once

struct Rows {
  pk::Tensor<const FIRST, RANK> first;
  pk::Tensor<const SECOND, RANK> second;
  pk::Tensor<OUTPUT, RANK> out;
  pk::int64 count;
  int log2_lanes, log2_rows;  // a block has that many rows, and that many lanes for each
  int parts;                  // blocks that share a row
  int kept;                   // batches that wait in shared memory

  PK_DEVICE int size() const { return int(first.size[RANK - 1]); }
};

struct Span {
  int begin, end;
};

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

// A thread's row, and its place among those that share the row.
struct Place {
  pk::int64 row, index[RANK - 1];
  int row_in_block, lane, lanes, part, parts;
  bool exists;

  PK_DEVICE explicit Place(const Rows& rows)
      : lanes(1 << rows.log2_lanes), parts(CLUSTER > 1 || !SPLIT ? CLUSTER : rows.parts) {
    const pk::uint32 block = pk::block_index(), thread = pk::thread_index();
    row_in_block = ACROSS ? thread & ((1 << rows.log2_rows) - 1) : thread >> rows.log2_lanes;
    lane = ACROSS ? thread >> rows.log2_rows : thread & (lanes - 1);
    part = block % parts;
    row = (pk::int64(block / parts) << rows.log2_rows) + row_in_block;
    exists = row < rows.count;
    if (!exists) row = 0;
    pk::uint64 rest = row;
    PK_UNROLL for (int dim = RANK - 2; dim > 0; --dim) {
      const pk::uint64 size = rows.first.size[dim];
      const pk::uint64 outer = rows.count >> 31 ? rest / size : pk::uint32(rest) / pk::uint32(size);
      index[dim] = rest - outer * size;
      rest = outer;
    }
    index[0] = rest;
  }

  PK_DEVICE bool leads() const { return exists && lane == 0 && part == 0; }

  template <class T> PK_DEVICE T* start_in(const pk::Tensor<T, RANK>& tensor) const {
    pk::int64 offset = 0;
    PK_UNROLL for (int dim = 0; dim < RANK - 1; ++dim) offset += index[dim] * tensor.stride[dim];
    // Or else the product is worked out anew for each run.
    const pk::uint64 bytes = offset * sizeof(T);
    const pk::uint64 settled = pk::uint64(pk::opaque(bytes >> 32)) << 32 | pk::opaque(bytes);
    using Byte = pk::Select<pk::is_same<T, const T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(tensor.data) + settled);
  }
};

// One row of one operand.
template <class T, bool Dense> struct Line {
  T* start;
  pk::int64 stride;

  PK_DEVICE T* at(pk::uint32 col) const { return Dense ? start + col : start + col * stride; }
};

struct Lines {
  Line<const FIRST, FIRST_IN_STEP> first;
  Line<const SECOND, SECOND_IN_STEP> second;
  Line<OUTPUT, !ACROSS> out;
};

template <int First, int Count, class F> PK_DEVICE float sum_in_pairs(F term) {
  if constexpr (Count == 1) return term(First);
  else return sum_in_pairs<First, Count / 2>(term) + sum_in_pairs<First + Count / 2, Count - Count / 2>(term);
}

// Up to Count runs of N elements from each input. A column below zero marks a run that is not there.
template <int Count, int N> struct Batch {
  Run<FIRST, N> first[Count];
  Run<SECOND, N> second[Count];
  int col[Count];

  PK_DEVICE void load(const Lines& from) {
    for_each_run([&](int r) {
      first[r].template load<FIRST_IN_STEP>(from.first.at(col[r]), from.first.stride);
      if constexpr (HAS_SECOND) second[r].template load<SECOND_IN_STEP>(from.second.at(col[r]), from.second.stride);
    });
  }

  // Calls f(first's element, second's).
  template <class F> PK_DEVICE void for_each(F f) const {
    for_each_run([&](int r) {
      PK_UNROLL for (int i = 0; i < N; ++i) f(first[r][i], HAS_SECOND ? second[r][i] : 0.0f);
    });
  }

  // The sum of the same, in pairs: a large term then takes few roundings.
  template <class F> PK_DEVICE float sum(F f) const {
    float of_run[Count] = {};
    for_each_run([&](int r) {
      of_run[r] = sum_in_pairs<0, N>([&](int i) { return f(first[r][i], HAS_SECOND ? second[r][i] : 0.0f); });
    });
    return sum_in_pairs<0, Count>([&](int r) { return of_run[r]; });
  }

  // Stores f(first's element, second's, column).
  template <class F> PK_DEVICE void store(const Lines& to, F f) {
    for_each_run([&](int r) {
      first[r].forget_floats();
      if constexpr (HAS_SECOND) second[r].forget_floats();
      const auto result = [&](int i) { return f(first[r][i], HAS_SECOND ? second[r][i] : 0.0f, col[r] + i); };
      Run<OUTPUT, N>::store(to.out.at(col[r]), result);
    });
  }

  template <class F> PK_DEVICE void for_each_run(F f) const {
    PK_UNROLL for (int r = 0; r < Count; ++r)
      if (col[r] >= 0) f(r);
  }
};

using Body = Batch<RUNS, WIDTH>;
using Edges = Batch<2 * pk::max(EDGES, 1), 1>;

// Cuts a span into aligned runs, which the parts share evenly, and the single elements before and after them.
class Cut {
 public:
  // `phase` is the number of elements that the row starts past an aligned address.
  PK_DEVICE Cut(Span span, pk::uint32 phase, const Place& place) : span_(span), lanes_(place.lanes) {
    const int head = EDGES ? pk::min<int>(-(phase + span.begin) % WIDTH, span.end - span.begin) : 0;
    const int runs = pk::uint32(span.end - span.begin - head) / WIDTH;
    body_ = {span.begin + head, span.begin + head + runs * WIDTH};
    mine_ = body_, lane_ = place.lane, has_edges_ = place.part == 0;
    origin_ = body_.begin;
    if constexpr (SPLIT || LONG) {
      // Waves start at the borders of cache lines, so that no two of them write parts of one.
      constexpr pk::uint32 line = WIDTH > 1 ? 8 * WIDTH : 1;
      origin_ -= (phase + origin_) % line;
      const int share = pk::ceil_div<pk::uint32>(body_.end - origin_, line * place.parts) * line;
      origin_ += place.part * share;
      mine_ = {pk::max(origin_, body_.begin), pk::min(origin_ + share, body_.end)};
    }
  }

  PK_DEVICE int batches() const {
    return LONG ? pk::max(pk::ceil_div(mine_.end - origin_, lanes_ * RUNS * WIDTH), 1) : 1;
  }

  PK_DEVICE void place(Body& body, int batch) const {
    PK_UNROLL for (int r = 0; r < RUNS; ++r) {
      const int col = origin_ + ((batch * RUNS + r) * lanes_ + lane_) * WIDTH;
      body.col[r] = col < mine_.end && (r > 0 || col >= mine_.begin) ? col : -1;
    }
  }

  PK_DEVICE void place(Edges& edges) const {
    PK_UNROLL for (int e = 0; e < pk::max(EDGES, 1); ++e) {
      const int before = span_.begin + e * lanes_ + lane_, after = body_.end + e * lanes_ + lane_;
      edges.col[2 * e] = EDGES && has_edges_ && before < body_.begin ? before : -1;
      edges.col[2 * e + 1] = EDGES && has_edges_ && after < span_.end ? after : -1;
    }
  }

 private:
  Span span_, body_, mine_;
  int origin_, lane_, lanes_;
  bool has_edges_;
};
