// Matrices in shared memory.
#pragma once

namespace pk {
namespace detail {

// Stored as column panels, PanelBytes wide. A swizzle permutes each row's 16-byte vectors,
// so that a column of vectors is spread over all the banks.
template <class T, int Rows, int Cols, int PanelBytes, bool Swizzled> struct alignas(8 * PanelBytes) PanelTile {
  static_assert(Rows % 16 == 0 && Cols % 16 == 0, "a tile's sides are multiples of 16");
  using Element = T;
  static constexpr int rows = Rows, cols = Cols;
  static constexpr int panel_bytes = PanelBytes, panel_cols = PanelBytes / sizeof(T);
  static constexpr bool is_transposed = false;

  T data[Rows * Cols];

  // Each aligned group of vector_size<T> columns is contiguous.
  PK_DEVICE T* at(int row, int col) { return data + offset(row, col); }
  PK_DEVICE const T* at(int row, int col) const { return data + offset(row, col); }

  // The same for a place within the block whose corner is at (block_row, block_col): a multiple of 8 rows,
  // and of a power of two above `col`. Written so that all the blocks share a lane's part of the arithmetic.
  PK_DEVICE T* at(int block_row, int block_col, int row, int col) {
    const uint32 within = offset(row, col) * uint32(sizeof(T)) ^ uint32(block_col) % panel_cols * uint32(sizeof(T));
    return reinterpret_cast<T*>(
        reinterpret_cast<uint8*>(data + offset(0, block_col & -panel_cols) + block_row * panel_cols) + within);
  }
  PK_DEVICE const T* at(int block_row, int block_col, int row, int col) const {
    return const_cast<PanelTile*>(this)->at(block_row, block_col, row, col);
  }

  PK_DEVICE const PanelTile& stored() const { return *this; }

  static PK_DEVICE constexpr int offset(uint32 row, uint32 col) {
    const uint32 twist = Swizzled ? row % 8 * PanelBytes / 128 * vector_size<T> : 0;
    return col / panel_cols * (Rows * panel_cols) + row * panel_cols + (col % panel_cols ^ twist);
  }
};

template <class T, int Rows, int Cols>
using SwizzledTile = PanelTile<T, Rows, Cols, power_of_two_in(Cols * int(sizeof(T)), 128), true>;

// Stands in for a shared tile. Past the view's edge it repeats what lies inside,
// so the other factor must be zero there.
template <class ViewType, int Rows, int Cols> struct UnstagedTile {
  using Element = float;
  static constexpr int rows = Rows, cols = Cols;
  static constexpr bool is_transposed = false;

  ViewType view;
  int first_col;

  PK_DEVICE const float* at(int row, int col) const {
    return view.at(min(row, view.rows - 1), first_col + col < view.cols ? first_col + col : col % vector_size<float>);
  }
  PK_DEVICE const float* at(int block_row, int block_col, int row, int col) const {
    return at(block_row + row, block_col + col);
  }
  PK_DEVICE const UnstagedTile& stored() const { return *this; }
};

template <class Tile> struct Transposed {
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::cols, cols = Tile::rows;
  static constexpr bool is_transposed = true;

  const Tile& tile;

  PK_DEVICE const Element* at(int row, int col) const { return tile.at(col, row); }
  PK_DEVICE const Tile& stored() const { return tile; }
};

}  // namespace detail

// The layout is the lowering's business: reach elements through at().
template <class T, int Rows, int Cols>
using SharedTile = Select<Atom::reads_swizzled<T>, detail::SwizzledTile<T, Rows, Cols>,
                          detail::PanelTile<T, Rows, Cols, Atom::depth<T> * int(sizeof(T)), false>>;

// A few plain rows, for values that go with a tile's columns. Rings can load them; products cannot read them.
template <class T, int Rows, int Cols> struct alignas(128) SharedRows {
  static_assert(Rows <= 8 && Cols % 16 == 0 && Cols <= 256, "at most 8 rows, of a multiple of 16 columns up to 256");
  static_assert(Rows < 8 || Cols * sizeof(T) > 128, "a copy engine would swizzle 8 rows of up to 128 bytes");
  using Element = T;
  static constexpr int rows = Rows, cols = Cols, panel_cols = Cols;

  T data[Rows * Cols];

  PK_DEVICE T* at(int row, int col) { return data + row * Cols + col; }
  PK_DEVICE const T* at(int row, int col) const { return data + row * Cols + col; }
  PK_DEVICE T* at(int block_row, int block_col, int row, int col) { return at(block_row + row, block_col + col); }
};

// Slice number `n` of a tile that is cut into slices of Width columns.
template <int Width, class T, int Rows, int Cols, int PanelBytes, bool Swizzled>
PK_DEVICE const auto& slice(const detail::PanelTile<T, Rows, Cols, PanelBytes, Swizzled>& tile, int n) {
  static_assert(Width * sizeof(T) % PanelBytes == 0, "a slice is a multiple of 128 bytes wide, or the whole tile");
  return reinterpret_cast<const detail::PanelTile<T, Rows, Width, PanelBytes, Swizzled>*>(&tile)[Width == Cols ? 0 : n];
}

template <int Width, class ViewType, int Rows, int Cols>
PK_DEVICE detail::UnstagedTile<ViewType, Rows, Width> slice(const detail::UnstagedTile<ViewType, Rows, Cols>& tile,
                                                            int n) {
  return {tile.view, tile.first_col + n * Width};
}

// The same bytes read the other way round, as an operand of a product.
template <class Tile> PK_DEVICE detail::Transposed<Tile> transposed(const Tile& tile) { return {tile}; }

}  // namespace pk
