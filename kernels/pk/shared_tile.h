// Matrices in shared memory.
#pragma once

namespace pk {
namespace detail {

// Which bits of an address a row flips. Pieces of Grain bytes stay whole, and a column of them is spread over all
// the banks' 128 bytes. Rows that are Apart, a power of two or 0, fall in opposite halves of those.
template <int Grain, int Apart = 0> struct Swizzle {
  static constexpr int grain = Grain;

  template <class T, int RowBytes> static PK_DEVICE constexpr uint32 flips(uint32 row) {
    constexpr uint32 pieces = 128 / Grain, other_half = 64 & ~(Apart % pieces * RowBytes / 128 * Grain);
    // Along K, rows 0-3 are read with rows 4-7, Apart columns further on. The swizzle must not undo that step.
    constexpr bool would_undo = RowBytes == 64 && Grain == 16 && Apart * sizeof(T) == 32;
    const uint32 piece = would_undo ? (row & 2) + row / 4 % 2 : row % pieces * RowBytes / 128;
    return piece * Grain ^ (row & Apart ? other_half : 0);
  }
};

struct NoSwizzle {
  static constexpr int grain = 16;
  template <class T, int RowBytes> static PK_DEVICE constexpr uint32 flips(uint32) { return 0; }
};

// Stored as column panels, PanelBytes wide, each swizzled by itself.
template <class T, int Rows, int Cols, int PanelBytes, class Order>
struct alignas(Atom::tile_gap ? Atom::tile_gap : 8 * PanelBytes) PanelTile {
  static_assert(Rows % 16 == 0 && Cols % 16 == 0, "a tile's sides are multiples of 16");
  using Element = T;
  static constexpr int rows = Rows, cols = Cols;
  static constexpr int panel_bytes = PanelBytes, panel_cols = PanelBytes / sizeof(T);
  static constexpr int run = Order::grain / sizeof(T);
  static constexpr bool is_transposed = false;

  T data[Rows * Cols];

  // Each aligned group of `run` columns is contiguous.
  PK_DEVICE T* at(int row, int col) { return data + offset(row, col); }
  PK_DEVICE const T* at(int row, int col) const { return data + offset(row, col); }

  // The same for a place within the block whose corner is at (block_row, block_col): a multiple of 8 rows,
  // and of a power of two above `col`. Written so that all the blocks share a lane's part of the arithmetic.
  PK_DEVICE T* at(int block_row, int block_col, int row, int col) {
    const uint32 within = offset(row, col) * uint32(sizeof(T)) ^ uint32(block_col) % panel_cols * uint32(sizeof(T)) ^
                          Order::template flips<T, PanelBytes>(block_row & 8);
    return reinterpret_cast<T*>(
        reinterpret_cast<uint8*>(data + offset(0, block_col & -panel_cols) + block_row * panel_cols) + within);
  }
  PK_DEVICE const T* at(int block_row, int block_col, int row, int col) const {
    return const_cast<PanelTile*>(this)->at(block_row, block_col, row, col);
  }

  // at(first_row + row, first_col + col), for a lane's own (row, col) and a step from it with which that shares no
  // bits. All the steps then need at most eight addresses between them, and constants.
  PK_DEVICE const T* at_step(int first_row, int first_col, int row, int col) const {
    const uint32 step = offset(first_row, first_col) * sizeof(T), mine = offset(row, col) * sizeof(T);
    return reinterpret_cast<const T*>(reinterpret_cast<const uint8*>(data) + (step & ~127u) + (mine ^ step % 128));
  }

  PK_DEVICE const PanelTile& stored() const { return *this; }

  static PK_DEVICE constexpr int offset(uint32 row, uint32 col) {
    const uint32 twist = Order::template flips<T, PanelBytes>(row) / uint32(sizeof(T));  // may move a narrow row
    return col / panel_cols * (Rows * panel_cols) + (row ^ twist / panel_cols) * panel_cols +
           (col % panel_cols ^ twist % panel_cols);
  }
};

template <class T, int Rows, int Cols, class Order>
using SwizzledTile = PanelTile<T, Rows, Cols, power_of_two_in(Cols * int(sizeof(T)), 128), Order>;

template <class T, int Rows, int Cols, int Grain>
using FactorTile = Select<Atom::reads_swizzled<T>, SwizzledTile<T, Rows, Cols, Swizzle<Grain, Atom::rows_apart>>,
                          PanelTile<T, Rows, Cols, Atom::depth<T> * int(sizeof(T)), NoSwizzle>>;

// Stands in for a shared tile. Past the view's edge it repeats what lies inside,
// so the other factor must be zero there.
template <class ViewType, int Rows, int Cols> struct UnstagedTile {
  using Element = Plain<decltype(*unevaluated<ViewType>().at(0, 0))>;
  static constexpr int rows = Rows, cols = Cols, run = vector_size<Element>;
  static constexpr bool is_transposed = false;

  ViewType view;
  int first_col;

  PK_DEVICE const Element* at(int row, int col) const {
    return view.at(min(row, view.rows - 1), first_col + col < view.cols ? first_col + col : col % run);
  }
  PK_DEVICE const Element* at(int block_row, int block_col, int row, int col) const {
    return at(block_row + row, block_col + col);
  }
  PK_DEVICE const Element* at_step(int first_row, int first_col, int row, int col) const {
    return at(first_row, first_col, row, col);
  }
  PK_DEVICE const UnstagedTile& stored() const { return *this; }
};

template <class Tile> constexpr bool is_unstaged = false;
template <class ViewType, int Rows, int Cols> constexpr bool is_unstaged<UnstagedTile<ViewType, Rows, Cols>> = true;

template <class Tile> struct Transposed {
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::cols, cols = Tile::rows, run = 1;
  static constexpr bool is_transposed = true;

  const Tile& tile;

  PK_DEVICE const Element* at(int block_row, int block_col, int row, int col) const {
    return tile.at(block_col, block_row, col, row);
  }
  PK_DEVICE const Tile& stored() const { return tile; }
};

// Kept with its rows and columns exchanged.
template <class Tile> struct Turned { Tile tile; };
template <class Tile> constexpr bool is_turned = false;
template <class Tile> constexpr bool is_turned<Turned<Tile>> = true;

// Calls f(e, element) on a lane's share of the 16 x 16 block at (row, col), as an accumulator would hold it.
template <class Tile, class F> PK_DEVICE void read_block(const Atom& atom, const Tile& tile, int row, int col, F f) {
  constexpr int run = min(Atom::run, Tile::run);
  if constexpr (run >= 4) {
    PK_UNROLL for (int e = 0; e < Atom::elements; e += run) {
      const auto part = load_vector<run>(tile.at(row, col, atom.row(e), atom.col(e)));
      PK_UNROLL for (int n = 0; n < run; ++n) f(e + n, part[n]);
    }
  } else {
    PK_UNROLL for (int e = 0; e < Atom::elements; ++e) {
      const auto* element = tile.at(row, col, atom.row(e), atom.col(e));
      note_access(element, sizeof(*element), false);
      f(e, *element);
    }
  }
}

// A 16-byte vector of a tile, moved a run at a time. Its element e lies at address(e).
template <class Tile, class F> PK_DEVICE auto load_runs(F address) {
  Vector<typename Tile::Element, vector_size<typename Tile::Element>> vector;
  PK_UNROLL for (int e = 0; e < vector.size; e += Tile::run) {
    const auto part = load_vector<Tile::run>(address(e));
    PK_UNROLL for (int w = 0; w < part.words; ++w) vector.word[e / part.per_word + w] = part.word[w];
  }
  return vector;
}

template <class Tile, class T, int N, class F> PK_DEVICE void store_runs(F address, const Vector<T, N>& vector) {
  PK_UNROLL for (int e = 0; e < N; e += Tile::run) {
    Vector<T, Tile::run> part;
    PK_UNROLL for (int w = 0; w < part.words; ++w) part.word[w] = vector.word[e / part.per_word + w];
    store_vector(address(e), part);
  }
}

}  // namespace detail

// The layout is the lowering's business: reach elements through at(). Aligned 16-byte vectors stay whole.
template <class T, int Rows, int Cols> using SharedTile = detail::FactorTile<T, Rows, Cols, 16>;

// For a tile that a team stores into, or that int8 products take 32 columns at a time. A lane's share of a block may
// be less than a vector, and to spread such shares over the banks this layout may cut vectors in two.
template <class T, int Rows, int Cols> using BlockwiseTile = detail::FactorTile<T, Rows, Cols, Atom::block_grain<T>>;

// For a tile that a team stores into, and that products read only transposed(). Where a read across rows takes an
// element at a time, it is the store that does so, once.
template <class T, int Rows, int Cols>
using TurnedTile =
    Select<(Atom::most_weave<T> > 1), detail::Turned<BlockwiseTile<T, Cols, Rows>>, BlockwiseTile<T, Rows, Cols>>;

// A right factor of floats, as the three bfloat16 terms in which a matrix unit takes each. Team::split() fills it, so
// that not every wave has to work them out. It may be one of several slices.
template <int Rows, int Cols, int Slices = 1> struct SplitTile {
  using Element = float;
  using Term = SharedTile<bfloat16, Rows, Cols>;
  static constexpr int rows = Rows, cols = Cols, run = 1;
  static constexpr bool is_transposed = false;

  Term terms[3][Slices];

  PK_DEVICE const SplitTile& stored() const { return *this; }
};

template <class Tile> constexpr bool is_split = false;
template <int Rows, int Cols, int Slices> constexpr bool is_split<SplitTile<Rows, Cols, Slices>> = true;
template <class Tile> constexpr bool is_split<detail::Transposed<Tile>> = is_split<Tile>;

// Tiles in consecutive groups, which start on different banks, so that a wave can read the same place in two of them.
template <class Tile, int Count, int Groups, int Gap = Atom::tile_gap> struct StaggeredTiles {
  alignas(Tile) uint8 data[Count * sizeof(Tile) + Groups * Gap];
  PK_DEVICE Tile& at(int group, int n) { return reinterpret_cast<Tile*>(data + group * Gap)[n]; }
};

template <class Tile, int Count, int Groups> struct StaggeredTiles<Tile, Count, Groups, 0> {
  Tile data[Count];
  PK_DEVICE Tile& at(int, int n) { return data[n]; }
};

// A few plain rows, for values that go with a tile's columns. Rings can load them; products cannot read them.
template <class T, int Rows, int Cols> struct alignas(128) SharedRows {
  static_assert(Rows <= 8 && Cols % 16 == 0 && Cols <= 256, "at most 8 rows, of a multiple of 16 columns up to 256");
  static_assert(Rows < 8 || Cols * sizeof(T) > 128, "a copy engine would swizzle 8 rows of up to 128 bytes");
  using Element = T;
  static constexpr int rows = Rows, cols = Cols, panel_cols = Cols, run = vector_size<T>;

  T data[Rows * Cols];

  PK_DEVICE T* at(int row, int col) { return data + row * Cols + col; }
  PK_DEVICE const T* at(int row, int col) const { return data + row * Cols + col; }
  PK_DEVICE T* at(int block_row, int block_col, int row, int col) { return at(block_row + row, block_col + col); }
  static PK_DEVICE constexpr int offset(uint32 row, uint32 col) { return row * Cols + col; }
};

// Slice number `n` of a tile that is cut into slices of Width columns.
template <int Width, class T, int Rows, int Cols, int PanelBytes, class Order>
PK_DEVICE const auto& slice(const detail::PanelTile<T, Rows, Cols, PanelBytes, Order>& tile, int n) {
  static_assert(Width * sizeof(T) % PanelBytes == 0, "a slice is a multiple of 128 bytes wide, or the whole tile");
  return reinterpret_cast<const detail::PanelTile<T, Rows, Width, PanelBytes, Order>*>(&tile)[Width == Cols ? 0 : n];
}

template <int Width, class ViewType, int Rows, int Cols>
PK_DEVICE detail::UnstagedTile<ViewType, Rows, Width> slice(const detail::UnstagedTile<ViewType, Rows, Cols>& tile,
                                                            int n) {
  return {tile.view, tile.first_col + n * Width};
}

template <int Width, int Rows, int Cols> PK_DEVICE const auto& slice(const SplitTile<Rows, Cols>& tile, int n) {
  return reinterpret_cast<const SplitTile<Rows, Width, Cols / Width>&>(slice<Width>(tile.terms[0][0], n));
}

// The same bytes read the other way round, as an operand of a product.
template <class Tile> PK_DEVICE detail::Transposed<Tile> transposed(const Tile& tile) { return {tile}; }
template <class Tile> PK_DEVICE const Tile& transposed(const detail::Turned<Tile>& turned) { return turned.tile; }

}  // namespace pk
