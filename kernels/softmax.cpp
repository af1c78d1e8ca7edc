// Softmax along the last dimension. A row is shared by anything from one lane to the whole block.
// Each lane holds a batch of the row in registers; only what does not fit is read twice.
//
// Parameters: INPUT, OUTPUT; RANK; THREADS, RESIDENT; VECTORS, a batch's size; CONTIGUOUS, if rows are.
#include <portakern.h>

constexpr int width = pk::vector_size<INPUT>, waves = THREADS / pk::wave_size;

struct Args {
  pk::Tensor<const INPUT, RANK> x;
  pk::Tensor<OUTPUT, RANK> y;
  pk::int64 rows;
  int log2_lanes;  // of the lanes that share a row
};

struct Shared {
  float tops[waves], totals[waves];
};

using Batch = float[VECTORS * width];

// One lane's view of a row. Vectors are counted from the aligned address at or before the row's start,
// so a row of any width moves in whole vectors but for its two ends.
class Row {
 public:
  PK_DEVICE Row(const Args& args, pk::int64 row, int lane, int lanes)
      : x_(args.x.at_flat<RANK - 1>(row)), y_(args.y.at_flat<RANK - 1>(row)),
        x_stride_(CONTIGUOUS ? 1 : args.x.stride[RANK - 1]), y_stride_(CONTIGUOUS ? 1 : args.y.stride[RANK - 1]),
        size_(row < args.rows ? int(args.x.size[RANK - 1]) : 0), step_(lanes * width) {
    const int lead = CONTIGUOUS ? reinterpret_cast<pk::uint64>(x_) / sizeof(INPUT) % width : 0;
    start_ = lane * width - lead;
    batches = pk::max(1, int(pk::ceil_div<pk::uint32>(size_ + lead, step_ * VECTORS)));
  }

  int batches;

  // What lies outside the row loads as minus infinity.
  PK_DEVICE void load(Batch& values, int batch) const {
    pk::Vector<INPUT, width> parts[VECTORS];
    PK_UNROLL for (int v = 0; v < VECTORS; ++v)
      if (is_whole(first(batch, v))) parts[v] = pk::load_vector<width>(x_ + first(batch, v));
    PK_UNROLL for (int v = 0; v < VECTORS; ++v) {
      const int at = first(batch, v);
      if (!is_whole(at))
        parts[v] = parts[v].of([&](int i) { return has(at + i) ? x_[(at + i) * x_stride_] : INPUT(-pk::infinity()); });
      PK_UNROLL for (int i = 0; i < width; ++i) values[v * width + i] = as_output(parts[v].as_float(i));
    }
  }

  PK_DEVICE void store(const Batch& values, float factor, int batch) const {
    const bool aligned = pk::is_aligned(y_ + start_, alignof(pk::Vector<OUTPUT, width>));
    PK_UNROLL for (int v = 0; v < VECTORS; ++v) {
      const int at = first(batch, v);
      const auto part = pk::Vector<OUTPUT, width>::of([&](int i) { return values[v * width + i] * factor; });
      if (aligned && is_whole(at)) {
        pk::store_vector(y_ + at, part);
      } else if (at < size_) {
        PK_UNROLL for (int i = 0; i < width; ++i)
          if (has(at + i)) y_[(at + i) * y_stride_] = part[i];
      }
    }
  }

 private:
  PK_DEVICE int first(int batch, int vector) const { return start_ + (batch * VECTORS + vector) * step_; }
  PK_DEVICE bool has(int index) const { return pk::uint32(index) < pk::uint32(size_); }
  PK_DEVICE bool is_whole(int at) const { return CONTIGUOUS && at >= 0 && at + width <= size_; }

  // The input is cast to the output's type before anything else.
  static PK_DEVICE float as_output(float x) { return pk::is_same<INPUT, OUTPUT> ? x : float(pk::convert<OUTPUT>(x)); }

  const INPUT* x_;
  OUTPUT* y_;
  pk::int64 x_stride_, y_stride_;
  int size_, step_, start_;
};

// A 16-bit result cannot show what the shorter way loses.
PK_DEVICE float exp_below(float x, float top) {
  return sizeof(OUTPUT) == 4 ? pk::exp_of_difference(x, top) : pk::exp2((x - top) * pk::log2_e);
}

PK_DEVICE float highest(const Batch& values, float top) {
  PK_UNROLL for (float x : values) top = pk::max(top, x);
  return top;
}

// Replaces each value by exp(value - top), and returns their sum.
PK_DEVICE float exponentiate(Batch& values, float top) {
  float sums[4] = {};
  PK_UNROLL for (int i = 0; i < VECTORS * width; ++i) sums[i % 4] += values[i] = exp_below(values[i], top);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <class Op> PK_DEVICE float reduce_row(float value, Op op, int lanes, float (&of_wave)[waves]) {
  value = pk::wave_reduce(value, op, lanes);
  if (lanes <= pk::wave_size) return value;
  const int wave = pk::thread_index() / pk::wave_size, lane = pk::thread_index() % pk::wave_size;
  const int sharers = lanes / pk::wave_size;
  if (lane == 0) of_wave[wave] = value;
  pk::sync_block();
  return pk::wave_reduce(of_wave[(wave & -sharers) + (lane & (sharers - 1))], op, sharers);
}

PK_KERNEL(softmax, Args, Shared, THREADS, RESIDENT) {
  const int lanes = 1 << args.log2_lanes;
  const pk::int64 thread = pk::int64(pk::block_index()) * pk::block_size() + pk::thread_index();
  const Row row(args, thread >> args.log2_lanes, pk::thread_index() & (lanes - 1), lanes);
  const int last = row.batches - 1;

  Batch values;
  float top = -pk::infinity(), total = 0.0f;
  PK_ROLLED for (int batch = 0; batch < last; ++batch) {
    row.load(values, batch);
    const float before = top;
    top = highest(values, top);
    const float finite_top = top == -pk::infinity() ? 0.0f : top;
    total = total * exp_below(before, finite_top) + exponentiate(values, finite_top);
  }

  row.load(values, last);
  const float row_top = reduce_row(highest(values, top), pk::Max{}, lanes, shared.tops);
  total = total * exp_below(top, row_top) + exponentiate(values, row_top);
  const float share = pk::reciprocal(reduce_row(total, pk::Add{}, lanes, shared.totals));
  row.store(values, share, last);

  // Backwards, because what was read last is likeliest to be in the cache.
  PK_ROLLED for (int batch = last - 1; batch >= 0; --batch) {
    row.load(values, batch);
    exponentiate(values, row_top);
    row.store(values, share, batch);
  }
}
