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
  PK_DEVICE const PanelTile& stored() const { return *this; }

  static PK_DEVICE constexpr int offset(uint32 row, uint32 col) {
    const uint32 twist = Swizzled ? row % 8 * PanelBytes / 128 * vector_size<T> : 0;
    return col / panel_cols * (Rows * panel_cols) + row * panel_cols + (col % panel_cols ^ twist);
  }
};

template <class T, int Rows, int Cols>
using SwizzledTile = PanelTile<T, Rows, Cols, power_of_two_in(Cols * int(sizeof(T)), 128), true>;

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

// The same bytes read the other way round, as an operand of a product.
template <class Tile> PK_DEVICE detail::Transposed<Tile> transposed(const Tile& tile) { return {tile}; }

}  // namespace pk
