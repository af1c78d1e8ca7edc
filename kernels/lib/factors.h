// The kinds of factor that a pk::Product takes. A factor is a matrix of lines, each with K elements: the result's rows
// on the left, and its columns on the right. Each kind has these members:
//
//   Source, Rings, Shared     its kernel argument, the rings that it loads, and what else it keeps in shared memory
//   Element, lines, depth     of what one step multiplies
//   planes, block, converts   as for QuantizedFactor and ConvertedFactor
//   has_depth_along_rows      whether the tile that is multiplied is [lines, depth]
//   all_lines(), all_depth()  the Source's sizes
//   load(source, line, k, steps, f)   calls f with a walk for each of its rings
//   matrix<Side, Plane>(rings)        one step's part of it, from its rings' newest tiles
#pragma once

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

// A right factor that is stored in another form, and becomes one of two Buffers while the other is multiplied.
// The Decoder is a struct of arguments, with which decoder(tile, row, col, corner) gives the 16-byte vector of a buffer
// that starts at (row, col). `corner` is that of the stored tile, which is RingType's.
template <class RingType, class Buffers, class Decoder, bool Transposed = false> struct ConvertedFactor {
  using Stored = Factor<RingType, Transposed>;
  using Buffer = Plain<decltype(unevaluated<Buffers&>()[0])>;
  using Element = typename Buffer::Element;
  using Rings = RingList<RingType>;
  using Shared = Buffers;
  static constexpr int lines = Stored::lines, depth = Stored::depth, planes = 1, block = 0;
  static constexpr bool converts = true, has_depth_along_rows = !Transposed;

  struct Source {
    PK_FIELDS(typename Stored::Source values; Decoder decoder;)
  };

  static PK_DEVICE int all_lines(const Source& source) { return Stored::all_lines(source.values); }
  static PK_DEVICE int all_depth(const Source& source) { return Stored::all_depth(source.values); }

  template <class F> static PK_DEVICE auto load(const Source& source, int line, int k, int steps, F f) {
    return Stored::load(source.values, line, k, steps, f);
  }

  template <int Threads, class Readers>
  static PK_DEVICE void convert(Buffer& to, Readers ring, const Source& source, int line, int k) {
    constexpr int width = vector_size<Element>, per_row = Buffer::cols / width;
    const auto first = Transposed ? corner(k, line) : corner(line, k);
    PK_ROLLED for (uint32 i = thread_index(); i < Buffer::rows * per_row; i += Threads) {
      const int row = i / per_row, col = i % per_row * width;
      store_vector(to.at(row, col), source.decoder(ring.tile(), row, col, first));
    }
  }

  static PK_DEVICE decltype(auto) matrix(const Buffer& buffer) {
    return detail::oriented<Side::right, !Transposed>(buffer);
  }
};

}  // namespace pk
