// A whole linear layer for a few rows, where reading the weights sets the pace. Each block quantises all of x for
// itself, into shared memory, while its first weights arrive. A wave then takes a few lines of the weights at a time,
// straight into registers.
//
// Config: that of row_quantizer.h; Element, Weights, Bias; quantizes, or else x stays in floats;
// rows, at most; threads; lines, that a wave takes at a time; ahead, the loads of each that a lane has on their way;
// grouped, if each group of x's rows has weights of its own: a block then takes some rows of one; Offset.
#pragma once
#include "int8/row_quantizer.h"
#include "lib/groups.h"
#include "lib/weights.h"

namespace int8 {

template <class C> struct FewRows {
  using Run = pk::FloatRun;
  using Bytes = pk::Vector<pk::int8, Run::size>;
  using Floats = pk::Vector<float, 4>;
  using Weights = typename C::Weights;
  static constexpr int threads = C::threads, resident = 1, waves = threads / pk::wave_size;
  static constexpr int runs = Weights::runs, span = runs * Run::size;                          // of one load
  static constexpr int planes = C::quantizes ? 1 + C::high_plane : Run::size / Floats::size;  // vectors for each run
  static constexpr bool is_exact = C::quantizes && C::block == 0 && !Weights::has_scale;      // over a whole row
  static_assert(C::rows * C::lines <= pk::wave_size, "each result needs a lane to write it");
  static_assert(C::rows <= waves, "each row needs a wave to prepare it");

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Element, 2> x;  // [M, K]
      Weights weights;
      pk::Tensor<const typename C::Bias, 2> bias;  // [groups, N], optional
      pk::Tensor<const typename C::Offset, 1> offsets;
      pk::Tensor<typename C::Element, 2> out;      // [M, N]
      int block_lines;                             // that each block takes
    )
    static constexpr bool pk_starts_early = true;
  };

  struct alignas(16) Shared {
    RowQuantizer<C, threads, pk::wave_size> quantizer;
  };

  // In the shared memory that follows: [rows, planes, runs] vectors, and then [rows, blocks] scales.
  struct Activations {
    pk::int8* vectors;
    int depth, blocks;

    // Runs that a lane loads together lie apart, so that neighbouring lanes read neighbouring vectors.
    PK_DEVICE pk::int8* at(int row, int plane, pk::uint32 col) const {
      const int place = runs == 1 ? col : col / span * Run::size + col / Run::size % runs * (depth / runs);
      return vectors + (row * planes + plane) * depth + place;
    }
    PK_DEVICE float* floats(int row, int plane, int col) const { return reinterpret_cast<float*>(at(row, plane, col)); }
    PK_DEVICE float& scale(int row, int block) const { return floats(C::rows, 0, 0)[row * blocks + block]; }
  };

  // What a lane has on its way: of each of its wave's lines, `ahead` spans that are a wave's width apart. They are all
  // loaded and then all used, since a wait for one load is a wait for every later one too.
  struct Batch {
    static constexpr int apart = pk::wave_size * span;
    int line, first;
    typename Weights::template Loaded<runs> loaded[C::ahead][C::lines];
    float scale;
    typename C::Bias bias;  // converting it would wait for it

    PK_DEVICE int col(int n) const { return first + n * apart + pk::lane_index() * span; }
    PK_DEVICE int line_to_write() const { return line + pk::lane_index() % C::lines; }

    PK_DEVICE void advance(int depth) {
      first += C::ahead * apart;
      if (first >= depth) first = 0, line += waves * C::lines;
    }

    // What lies past an end is loaded from the end, and never counts.
    PK_DEVICE void load(const Weights& weights, const pk::Tensor<const typename C::Bias, 2>& biases, int end_line) {
      if (line >= end_line) return;
      PK_UNROLL for (int l = 0; l < C::lines; ++l) {
        const int own = pk::min(line + l, end_line - 1);
        PK_UNROLL for (int n = 0; n < C::ahead; ++n)
          loaded[n][l] = weights.template load<runs>(own, pk::min(col(n), weights.depth() - span));
      }
      const int written = pk::min(line_to_write(), end_line - 1);
      scale = weights.line_scale(written);
      if (biases.size[1] != 0) bias = *biases.at(0, written);
    }
  };

  template <class Loaded>
  static PK_DEVICE void prepare(const Args& args, Shared& shared, pk::GroupTile tile, const Activations& to,
                                Loaded loaded) {
    constexpr int sharers = threads / C::rows;
    const int row = pk::thread_index() / sharers;
    const RowShare share{tile.row + pk::min(row, tile.rows - 1), to.depth, row, sharers};
    if constexpr (C::quantizes) {
      const auto put_scale = [&](int block, float scale) { to.scale(row, block) = scale; };
      const auto put = [&](int plane, int col, const Bytes& bytes) { pk::store_vector(to.at(row, plane, col), bytes); };
      shared.quantizer.run(args.x, share, loaded, put_scale, put);
    } else {
      PK_ROLLED for (int first = 0; first < to.depth; first += sharers * Run::size) {
        const int col = first + share.thread() * Run::size;
        Run run = Run::load<C::whole>(args.x, share.row, col);
        loaded(first);
        if (C::rotate) run.rotate();
        PK_UNROLL for (int p = 0; p < planes; ++p)
          if (col < to.depth)
            pk::store_vector(to.floats(row, p, col), Floats::of([&](int i) { return run.x[p * Floats::size + i]; }));
      }
    }
    pk::sync_block();
  }

  using Sum = pk::Select<is_exact && !C::high_plane, int, float>;

  static PK_DEVICE Sum product(const pk::WeightRun& w, const Activations& x, int row, pk::uint32 col) {
    pk::Select<C::quantizes, int, float> sum = 0, of_x = 0;
    if constexpr (C::quantizes) {
      PK_UNROLL for (int p = planes - 1; p >= 0; --p) {
        const Bytes bytes = pk::load_vector<Run::size>(x.at(row, p, col));
        sum = pk::dot(w.values, bytes, 128 * sum);
        if (Weights::has_offset) of_x = pk::dot(Bytes::of([](int) { return 1; }), bytes, 128 * of_x);
      }
    } else {
      PK_UNROLL for (int p = 0; p < planes; ++p) {
        const Floats part = pk::load_vector<Floats::size>(x.floats(row, p, col));
        PK_UNROLL for (int i = 0; i < Floats::size; ++i)
          sum = pk::fma(Weights::has_offset ? w[4 * p + i] : pk::byte_as_float(w.values.word[p], i), part[i], sum);
      }
      if (Weights::has_offset) return sum;
    }
    if constexpr (Weights::has_offset) return pk::fma(float(sum), w.scale, float(of_x) * w.offset);
    else if constexpr (Weights::has_scale) return sum * w.scale;
    else return sum;
  }

  static PK_DEVICE void add(Sum (&sums)[C::rows][C::lines], const Batch& w, int n, const Activations& x) {
    const pk::uint32 col = pk::min(w.col(n), x.depth - span) / pk::uint32(span) * span;
    PK_UNROLL for (int row = 0; row < C::rows; ++row)
      PK_UNROLL for (int l = 0; l < C::lines; ++l) {
        const auto of_run = [&](int r) {
          return product(Weights::decode(w.loaded[n][l], col, r), x, row, col + r * Run::size);
        };
        Sum term = of_run(0);
        PK_UNROLL for (int r = 1; r < runs; ++r) term += of_run(r);
        if constexpr (C::block != 0) term *= x.scale(row, col / C::block);
        if (w.col(n) < x.depth) sums[row][l] += term;
      }
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const pk::uint32 across = C::grouped ? pk::ceil_div(args.weights.lines(), args.block_lines) : 1;
    const int depth = args.weights.depth(), lane = pk::lane_index();
    const int first_line = (C::grouped ? pk::block_index() % across : pk::block_index()) * args.block_lines;
    const int end_line = pk::min(first_line + args.block_lines, args.weights.lines());
    const int blocks = C::block ? pk::ceil_div(depth, pk::max(C::block, 1)) : 1;
    const Activations x{reinterpret_cast<pk::int8*>(&shared + 1), depth, blocks};
    Batch batch{first_line + pk::uniform(pk::wave_index()) * C::lines};
    pk::await_earlier_kernels();

    pk::GroupTile tile{0, 0, int(args.x.size[0])};
    if constexpr (C::grouped) tile = pk::group_tile(args.offsets, tile.rows, C::rows, pk::block_index() / across);
    const pk::View<typename C::Element> out{args.out.at(tile.row), args.out.stride[0], tile.rows, end_line};
    if (tile.group < 0) return pk::write_zeros<threads>(out.from(0, first_line), args.block_lines);
    const auto load = [&] { batch.load(args.weights.group(tile.group), args.bias.from(tile.group), end_line); };
    prepare(args, shared, tile, x, [&](int first) {  // not before x's loads, which would wait behind them
      if (first == 0) load();
    });

    Sum sums[C::rows][C::lines] = {};
    PK_ROLLED while (batch.line < end_line) {
      PK_UNROLL for (int n = 0; n < C::ahead; ++n) add(sums, batch, n, x);
      const int row = lane / C::lines, line = batch.line_to_write();
      const float weight_scale = batch.scale, bias = float(batch.bias);
      batch.advance(depth);
      load();
      if (batch.first != 0) continue;

      Sum mine = 0;
      PK_UNROLL for (int n = 0; n < C::rows * C::lines; ++n) {
        Sum& sum = sums[n / C::lines][n % C::lines];
        const Sum total = pk::wave_reduce(sum, pk::Add{});
        mine = n == lane ? total : mine, sum = 0;
      }
      if (row >= out.rows || line >= end_line) continue;
      const float row_scale = C::quantizes && C::block == 0 ? x.scale(row, 0) : 1.0f;
      *out.at(row, line) = typename C::Element(pk::fma(float(mine) * row_scale, weight_scale, bias));
    }
  }
};

}  // namespace int8
