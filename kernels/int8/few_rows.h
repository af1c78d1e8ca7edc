// A whole linear layer for a few rows, where reading the weights sets the pace. Each block quantises all of x for
// itself, into shared memory, while its first weights arrive. A wave then takes a few lines of the weights at a time,
// straight into registers.
//
// Config: that of row_quantizer.h; Element, Bias; quantizes, or else x stays in floats; weight_block, or 0;
// rows, at most; threads;
// lines, that a wave takes at a time; ahead, the vectors of each that a lane has on their way.
#pragma once
#include "int8/row_quantizer.h"

namespace int8 {

template <class C> struct FewRows {
  using Run = pk::FloatRun;
  using Bytes = pk::Vector<pk::int8, Run::size>;
  using Floats = pk::Vector<float, 4>;
  static constexpr int threads = C::threads, resident = 1, waves = threads / pk::wave_size;
  static constexpr int planes = C::quantizes ? 1 + C::high_plane : Run::size / Floats::size;  // vectors for each run
  static constexpr bool is_exact = C::quantizes && C::block == 0 && C::weight_block == 0;     // over a whole row
  static_assert(C::rows * C::lines <= pk::wave_size, "each result needs a lane to write it");
  static_assert(C::rows <= waves, "each row needs a wave to prepare it");

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Element, 2> x;  // [M, K]
      pk::Tensor<const pk::int8, 2> values;        // [N, K], in whole, aligned runs
      pk::Tensor<const float, 2> scales;           // [N, blocks]
      pk::Tensor<const typename C::Bias, 1> bias;  // optional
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

    PK_DEVICE pk::int8* at(int row, int plane, int col) const { return vectors + (row * planes + plane) * depth + col; }
    PK_DEVICE float* floats(int row, int plane, int col) const { return reinterpret_cast<float*>(at(row, plane, col)); }
    PK_DEVICE float& scale(int row, int block) const { return floats(C::rows, 0, 0)[row * blocks + block]; }
  };

  // What a lane has on its way: of each of its wave's lines, `ahead` runs that are a wave's width apart. They are all
  // loaded and then all used, since a wait for one load is a wait for every later one too.
  struct Batch {
    static constexpr int apart = pk::wave_size * Run::size;
    int line, first;
    Bytes bytes[C::ahead][C::lines];
    float block_scales[C::ahead][C::lines], scale;
    typename C::Bias bias;  // converting it would wait for it

    PK_DEVICE int col(int n) const { return first + n * apart + pk::lane_index() * Run::size; }
    PK_DEVICE int line_to_write() const { return line + pk::lane_index() % C::lines; }

    PK_DEVICE void advance(int depth) {
      first += C::ahead * apart;
      if (first >= depth) first = 0, line += waves * C::lines;
    }

    // What lies past an end is loaded from the end, and never counts.
    PK_DEVICE void load(const Args& args, int end_line) {
      if (line >= end_line) return;
      PK_UNROLL for (int l = 0; l < C::lines; ++l) {
        const int own = pk::min(line + l, end_line - 1);
        PK_UNROLL for (int n = 0; n < C::ahead; ++n) {
          const pk::uint32 k = pk::min(col(n), int(args.values.size[1]) - Run::size);
          bytes[n][l] = pk::load_vector<Run::size>(args.values.at(own) + k);
          if constexpr (C::weight_block != 0) block_scales[n][l] = *args.scales.at(own, k / C::weight_block);
        }
      }
      const int written = pk::min(line_to_write(), end_line - 1);
      scale = C::weight_block == 0 ? *args.scales.at(written) : 1.0f;
      if (args.bias.data) bias = *args.bias.at(written);
    }
  };

  template <class Loaded>
  static PK_DEVICE void prepare(const Args& args, Shared& shared, const Activations& to, Loaded loaded) {
    constexpr int sharers = threads / C::rows;
    const int row = pk::thread_index() / sharers;
    const RowShare share{pk::min(row, int(args.x.size[0]) - 1), to.depth, row, sharers};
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

  static PK_DEVICE void add(Sum (&sums)[C::lines], const Batch& w, int n, const Activations& x, int row) {
    const pk::uint32 col = pk::min(w.col(n), x.depth - Run::size);
    PK_UNROLL for (int l = 0; l < C::lines; ++l) {
      pk::Select<C::quantizes, int, float> sum = 0;
      if constexpr (C::quantizes) {
        PK_UNROLL for (int p = planes - 1; p >= 0; --p)
          sum = pk::dot(w.bytes[n][l], pk::load_vector<Run::size>(x.at(row, p, col)), 128 * sum);
      } else {
        PK_UNROLL for (int p = 0; p < planes; ++p) {
          const Floats part = pk::load_vector<Floats::size>(x.floats(row, p, col));
          PK_UNROLL for (int i = 0; i < Floats::size; ++i)
            sum = pk::fma(pk::byte_as_float(w.bytes[n][l].word[p], i), part[i], sum);
        }
      }
      Sum term = sum;
      if constexpr (C::weight_block != 0) term *= w.block_scales[n][l];
      if constexpr (C::block != 0) term *= x.scale(row, col / C::block);
      if (w.col(n) < x.depth) sums[l] += term;
    }
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const int depth = args.values.size[1], first_line = pk::block_index() * args.block_lines;
    const int end_line = pk::min(first_line + args.block_lines, int(args.values.size[0])), lane = pk::lane_index();
    const int blocks = C::block ? pk::ceil_div(depth, pk::max(C::block, 1)) : 1;
    const Activations x{reinterpret_cast<pk::int8*>(&shared + 1), depth, blocks};
    Batch batch{first_line + pk::uniform(pk::wave_index()) * C::lines};
    pk::await_earlier_kernels();
    prepare(args, shared, x, [&](int first) {  // not before x's loads, which would wait behind them
      if (first == 0) batch.load(args, end_line);
    });

    Sum sums[C::rows][C::lines] = {};
    PK_ROLLED while (batch.line < end_line) {
      PK_UNROLL for (int n = 0; n < C::ahead; ++n)
        PK_UNROLL for (int row = 0; row < C::rows; ++row) add(sums[row], batch, n, x, row);
      const int row = lane / C::lines, line = batch.line_to_write();
      const float weight_scale = batch.scale, bias = float(batch.bias);
      batch.advance(depth);
      batch.load(args, end_line);
      if (batch.first != 0) continue;

      Sum mine = 0;
      PK_UNROLL for (int n = 0; n < C::rows * C::lines; ++n) {
        Sum& sum = sums[n / C::lines][n % C::lines];
        const Sum total = pk::wave_reduce(sum, pk::Add{});
        mine = n == lane ? total : mine, sum = 0;
      }
      if (row >= int(args.x.size[0]) || line >= end_line) continue;
      const float row_scale = C::quantizes && C::block == 0 ? x.scale(row, 0) : 1.0f;
      *args.out.at(row, line) = typename C::Element(pk::fma(float(mine) * row_scale, weight_scale, bias));
    }
  }
};

}  // namespace int8
