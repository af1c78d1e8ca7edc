// The kinds of factor that a pk::Product takes. A factor is a matrix of lines, each with K elements: the result's rows
// on the left, and its columns on the right. Each kind has these members:
//
//   Source, Rings, Shared     its kernel argument, the rings that it loads, and what else it keeps in shared memory
//   Element, lines, depth     of what one step multiplies
//   planes, block, converts   as for QuantizedFactor; whether it is decoded on its way, as DecodedFactor is
//   has_depth_along_rows      whether the tile that is multiplied is [lines, depth]
//   all_lines(), all_depth()  the Source's sizes
//   load(source, line, k, steps, f)   calls f with a walk for each of its rings, if it has any
//   matrix<Side, Plane>(rings)        one step's part of it, from its rings' newest tiles
#pragma once
#include "lib/weights.h"

namespace pk {

template <class... Rings> struct RingList { static constexpr int count = sizeof...(Rings); };

namespace detail {

template <class... A, class... B> PK_DEVICE RingList<A..., B...> join(RingList<A...>, RingList<B...>);
template <class A, class B> using Joined = decltype(join(A{}, B{}));
template <bool Wanted, class RingType> using RingIf = Select<Wanted, RingList<RingType>, RingList<>>;

// A tile as the product wants it on that side.
template <Side S, bool AlongRows, class Tile> PK_DEVICE decltype(auto) oriented(const Tile& tile) {
  if constexpr ((S == Side::left) == AlongRows) return (tile);
  else return transposed(tile);
}

}  // namespace detail

// A matrix of [lines, K], or with Transposed of [K, lines], that is multiplied as it is.
template <class RingType, bool Transposed = false> struct Factor {
  using Tile = typename RingType::Tile;
  using Element = typename Tile::Element;
  using Source = pk::Source<Tile, 2>;
  using Rings = RingList<RingType>;
  using Shared = NoShared;
  static constexpr int lines = Transposed ? Tile::cols : Tile::rows, depth = Transposed ? Tile::rows : Tile::cols;
  static constexpr int planes = 1, block = 0;
  static constexpr bool converts = false, has_depth_along_rows = !Transposed;

  static PK_DEVICE int all_lines(const Source& source) { return source.size(Transposed); }
  static PK_DEVICE int all_depth(const Source& source) { return source.size(!Transposed); }

  static PK_DEVICE auto walk(const Source& source, int line, int k, int steps) {
    if constexpr (Transposed) return source.tile_at(k, line).down(steps);
    else return source.tile_at(line, k).across(steps);
  }

  template <class F> static PK_DEVICE auto load(const Source& source, int line, int k, int steps, F f) {
    return f(walk(source, line, k, steps));
  }

  template <Side S, int Plane, class Readers> static PK_DEVICE decltype(auto) matrix(Readers rings) {
    return detail::oriented<S, !Transposed>(rings.template tile<Plane>());
  }
};

// int8 values of [lines, K]. Two Planes stand for values + 128 high, and only on the left. With a Block, each run of
// that many elements has a scale, in a matrix of [blocks, lines] of which ScaleRing loads those that a step meets.
template <class RingType, int Planes = 1, int Block = 0, class ScaleRing = void>
struct QuantizedFactor : Factor<RingType> {
  using Values = Factor<RingType>;
  using Rings = detail::Joined<detail::Joined<RingList<RingType>, detail::RingIf<Planes == 2, RingType>>,
                               detail::RingIf<Block != 0, ScaleRing>>;
  using ScaleTile = typename Select<Block != 0, ScaleRing, RingType>::Tile;
  static constexpr int planes = Planes, block = Block;

  struct Source {
    PK_FIELDS(
      typename Values::Source values;
      Select<Planes == 2, typename Values::Source, const void*> high;
      Select<Block != 0, pk::Source<ScaleTile, 2>, const void*> scales;
    )
  };

  static PK_DEVICE int all_lines(const Source& source) { return Values::all_lines(source.values); }
  static PK_DEVICE int all_depth(const Source& source) { return Values::all_depth(source.values); }

  template <class F> static PK_DEVICE auto load(const Source& source, int line, int k, int steps, F f) {
    const auto with_scales = [&](auto... walks) {
      const auto corner_of = [=](int step) { return corner((k + step * Values::depth) / max(Block, 1), line); };
      if constexpr (Block == 0) return f(walks...);
      else return f(walks..., source.scales.tiles(steps, corner_of));
    };
    const auto values = Values::walk(source.values, line, k, steps);
    if constexpr (Planes == 2) return with_scales(values, Values::walk(source.high, line, k, steps));
    else return with_scales(values);
  }

  // Of element k of the newest step.
  template <class Readers> static PK_DEVICE float scale(Readers rings, int line, int k) {
    return *rings.template tile<Planes>().at(k / Block, line);
  }
};

// A right factor of lib/weights.h, which goes through registers into one of two Buffers while the other is multiplied.
// It is transposed: its lines are the product's K.
template <class Weights, class Buffers> struct DecodedFactor {
  using Buffer = Plain<decltype(unevaluated<Buffers&>()[0])>;
  using Element = typename Buffer::Element;
  using Source = Weights;
  using Rings = RingList<>;
  using Shared = Buffers;
  static constexpr int lines = Buffer::cols, depth = Buffer::rows, planes = 1, block = 0;
  static constexpr bool converts = true, has_depth_along_rows = false;

  static PK_DEVICE int all_lines(const Source& source) { return source.depth(); }
  static PK_DEVICE int all_depth(const Source& source) { return source.lines(); }

  // A thread's share of one step, on its way.
  template <int Threads> class Decoder {
    static constexpr int runs = Weights::runs, span = runs * WeightRun::size, per_row = Buffer::cols / span;
    static constexpr int pieces = Buffer::rows * per_row, count = ceil_div(pieces, Threads);
    static constexpr int width = vector_size<Element>;

    struct Piece {
      typename Weights::template Loaded<runs> loaded;
      float line_scale;
    };

    // Calls f(piece, its row and column in a buffer, its line and k in the weights).
    template <class F> PK_DEVICE void for_each(int k, F f) {
      PK_UNROLL for (int n = 0; n < count; ++n) {
        const uint32 number = n * Threads + thread_index() % Threads;
        const int row = number / per_row, col = number % per_row * span;
        if (pieces % Threads == 0 || number < pieces) f(pieces_[n], row, col, k + row, line_ + col);
      }
    }

    const Weights weights_;
    const int line_;
    Piece pieces_[count];

   public:
    PK_DEVICE Decoder(const Weights& weights, int line) : weights_(weights), line_(line) {}

    // What lies past an end is loaded from the end.
    PK_DEVICE void fetch(int k) {
      for_each(k, [&](Piece& piece, int, int, int line, int col) {
        line = min(line, weights_.lines() - 1), col = min(col, weights_.depth() - span);
        piece = {weights_.template load<runs>(line, col), weights_.line_scale(line)};
      });
    }

    PK_DEVICE void store(Buffer& to, int k) {
      for_each(k, [&](const Piece& piece, int row, int col, int line, int own_col) {
        const bool exists = line < weights_.lines() && own_col < weights_.depth();
        PK_UNROLL for (int n = 0; n < runs; ++n) {
          WeightRun run = Weights::decode(piece.loaded, own_col, n);
          run.scale = exists ? run.scale * piece.line_scale : 0.0f, run.offset = exists ? run.offset : 0.0f;
          PK_UNROLL for (int first = 0; first < run.size; first += width) {
            const auto floats = Vector<Element, width>::of([&](int e) { return run[first + e]; });
            store_vector(to.at(row, col + n * run.size + first), floats);
          }
        }
      });
    }
  };
};

}  // namespace pk
