// A whole linear layer for a few rows, where reading the weights sets the pace. Each block quantises all of x for
// itself, into shared memory, while its first weights arrive. A wave then takes a few lines of the weights at a time,
// straight into registers.
//
// Config: that of row_quantizer.h; Element, Bias; quantizes, or else x stays in floats; weight_block, or 0;
// rows at most; together, how many of them the block prepares at once; threads, resident;
// lines, that a wave takes at a time; ahead, the vectors of each that a lane has on their way.
#pragma once
#include "int8/row_quantizer.h"

namespace int8 {

template <class C> struct FewRows {
  using Run = pk::FloatRun;
  using Bytes = pk::Vector<pk::int8, Run::size>;
  using Floats = pk::Vector<float, 4>;
  static constexpr int threads = C::threads, resident = C::resident, waves = threads / pk::wave_size;
  static constexpr int planes = C::quantizes ? 1 + C::high_plane : Run::size / Floats::size;  // vectors for each run
  static constexpr bool is_exact = C::quantizes && C::block == 0 && C::weight_block == 0;     // over a whole row
  static_assert(C::rows * C::lines <= pk::wave_size, "each result needs a lane to write it");

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Element, 2> x;  // [M, K]
      pk::Tensor<const pk::int8, 2> values;        // [N, K], in whole, aligned runs
      pk::Tensor<const float, 2> scales;           // [N, blocks]
      pk::Tensor<const typename C::Bias, 1> bias;  // optional
      pk::Tensor<typename C::Element, 2> out;      // [M, N]
      int block_lines;                             // that each block takes
      int early;                                   // bytes of each wave's first lines that are fetched before x exists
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

  // Where a lane is: at these lines, and at `ahead` runs that are a wave's width apart.
  struct Place {
    int line, first;
    static constexpr int apart = pk::wave_size * Run::size;

    PK_DEVICE int col(int n) const { return first + n * apart + pk::lane_index() * Run::size; }
    PK_DEVICE Place next(int depth) const {
      return first + C::ahead * apart < depth ? Place{line, first + C::ahead * apart} : Place{line + waves * C::lines, 0};
    }
  };

  struct Weights {
    Bytes bytes[C::lines];
    float scales[C::lines];  // of their blocks
  };

  static PK_DEVICE void load(Weights& to, const Args& args, int line, int col, int end_line) {
    if (line >= end_line || col >= int(args.values.size[1])) return;
    PK_UNROLL for (int l = 0; l < C::lines; ++l) {
      const int own = pk::min(line + l, end_line - 1);
      to.bytes[l] = pk::load_vector<Run::size>(args.values.at(own) + col);
      if constexpr (C::weight_block != 0) to.scales[l] = *args.scales.at(own, col / C::weight_block);
    }
  }

  template <class Loaded>
  static PK_DEVICE void prepare(const Args& args, Shared& shared, const Activations& to, Loaded loaded) {
    constexpr int sharers = threads / C::together;
    const int place = pk::thread_index() / sharers;
    PK_ROLLED for (int first_row = 0; first_row < C::rows; first_row += C::together) {
      const int row = first_row + place;
      const RowShare share{pk::min(row, int(args.x.size[0]) - 1), to.depth, place, sharers};
      const auto once = [&](int col) {
        if (first_row == 0 && col == share.thread() * Run::size) loaded();
      };
      if constexpr (C::quantizes) {
        const auto put = [&](int plane, int col, const Bytes& bytes) { pk::store_vector(to.at(row, plane, col), bytes); };
        shared.quantizer.run(args.x, share, once, [&](int block, float scale) { to.scale(row, block) = scale; }, put);
      } else {
        PK_ROLLED for (int first = 0; first < to.depth; first += sharers * Run::size) {
          const int col = first + share.thread() * Run::size;
          Run run = Run::load<C::whole>(args.x, share.row, col);
          once(col);
          if (C::rotate) run.rotate();
          PK_UNROLL for (int p = 0; p < planes; ++p)
            if (col < to.depth)
              pk::store_vector(to.floats(row, p, col), Floats::of([&](int i) { return run.x[p * Floats::size + i]; }));
        }
      }
      pk::sync_block();
    }
  }

  using Sum = pk::Select<is_exact && !C::high_plane, int, float>;

  static PK_DEVICE void add(Sum (&sums)[C::lines], const Weights& w, const Activations& x, int row, int col) {
    PK_UNROLL for (int l = 0; l < C::lines; ++l) {
      pk::Select<C::quantizes, int, float> sum = 0;
      if constexpr (C::quantizes) {
        PK_UNROLL for (int p = planes - 1; p >= 0; --p)
          sum = pk::dot(w.bytes[l], pk::load_vector<Run::size>(x.at(row, p, col)), 128 * sum);
      } else {
        PK_UNROLL for (int p = 0; p < planes; ++p) {
          const Floats part = pk::load_vector<Floats::size>(x.floats(row, p, col));
          PK_UNROLL for (int i = 0; i < Floats::size; ++i)
            sum = pk::fma(pk::byte_as_float(w.bytes[l].word[p], i), part[i], sum);
        }
      }
      Sum term = sum;
      if constexpr (C::weight_block != 0) term *= w.scales[l];
      if constexpr (C::block != 0) term *= x.scale(row, col / C::block);
      sums[l] += term;
    }
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const int depth = args.values.size[1], first_line = pk::block_index() * args.block_lines;
    const int end_line = pk::min(first_line + args.block_lines, int(args.values.size[0])), lane = pk::lane_index();
    Place place{first_line + pk::wave_index() * C::lines, 0};
    PK_ROLLED for (int l = 0; l < C::lines && place.line + l < end_line; ++l)
      PK_ROLLED for (int col = 128 * lane; col < pk::min(args.early, depth); col += 128 * pk::wave_size)
        pk::prefetch(args.values.at(place.line + l) + col);
    pk::await_earlier_kernels();

    Weights held[C::ahead] = {};
    const int blocks = C::block ? pk::ceil_div(depth, pk::max(C::block, 1)) : 1;
    const Activations x{reinterpret_cast<pk::int8*>(&shared + 1), depth, blocks};
    prepare(args, shared, x, [&] {
      PK_UNROLL for (int n = 0; n < C::ahead; ++n) load(held[n], args, place.line, place.col(n), end_line);
    });

    const int my_row = lane / C::lines;
    PK_ROLLED while (place.line < end_line) {
      const int my_line = place.line + lane % C::lines;
      const bool writes = my_row < int(args.x.size[0]) && my_line < end_line;
      const float weight_scale = writes && C::weight_block == 0 ? *args.scales.at(my_line) : 1.0f;
      const float bias = writes && args.bias.data ? float(*args.bias.at(my_line)) : 0.0f;

      Sum sums[C::rows][C::lines] = {};
      PK_ROLLED do {
        const Place next = place.next(depth);
        PK_UNROLL for (int n = 0; n < C::ahead; ++n) {
          if (place.col(n) < depth) {
            PK_UNROLL for (int row = 0; row < C::rows; ++row) add(sums[row], held[n], x, row, place.col(n));
          }
          load(held[n], args, next.line, next.col(n), end_line);
        }
        place = next;
      } while (place.first != 0);

      Sum mine = 0;
      PK_UNROLL for (int n = 0; n < C::rows * C::lines; ++n) {
        const Sum total = pk::wave_reduce(sums[n / C::lines][n % C::lines], pk::Add{});
        if (n == lane) mine = total;
      }
      if (!writes) continue;
      const float row_scale = C::quantizes && C::block == 0 ? x.scale(my_row, 0) : 1.0f;
      *args.out.at(my_row, my_line) = typename C::Element(pk::fma(float(mine) * row_scale, weight_scale, bias));
    }
  }
};

}  // namespace int8
