// Global memory: tensors as kernel arguments, and views of one matrix.
#pragma once

namespace pk {

// A matrix with contiguous rows. What lies past `rows` or `cols` loads as zero and is never stored.
template <class T> struct View {
  T* data;
  int64 row_stride;
  int rows, cols;

  PK_DEVICE T* at(int row, int col) const { return data + row * row_stride + col; }
  PK_DEVICE View from(int row, int col) const { return {at(row, col), row_stride, rows - row, cols - col}; }
  PK_DEVICE void skip_rows(int count) { *this = from(count, 0); }

  // Whether every row is made of whole, aligned 16-byte vectors.
  PK_DEVICE bool is_vectorised() const {
    return is_aligned(data, 16) && row_stride % vector_size<T> == 0 && cols % vector_size<T> == 0;
  }
};

// The same for rows that lie anywhere: row_at(row) gives each one's address.
template <class RowAt> struct GatheredView {
  RowAt row_at;
  int first_row, first_col, rows, cols;
  bool vectorised;

  PK_DEVICE auto* at(int row, int col) const { return row_at(first_row + row) + first_col + col; }
  PK_DEVICE GatheredView from(int row, int col) const {
    return {row_at, first_row + row, first_col + col, rows - row, cols - col, vectorised};
  }
  PK_DEVICE void skip_rows(int count) { first_row += count, rows -= count; }
  PK_DEVICE bool is_vectorised() const { return vectorised; }
};

// A view that its kernel's planner knows to be vectorised, so that no other way to write it need be compiled.
template <class ViewType> struct InVectors : ViewType {};
template <class ViewType> constexpr bool is_in_vectors = false;
template <class ViewType> constexpr bool is_in_vectors<InVectors<ViewType>> = true;

template <bool IsKnown = true, class ViewType>
PK_DEVICE Select<IsKnown, InVectors<ViewType>, ViewType> in_whole_vectors(const ViewType& view) {
  return {view};
}

// Filled in from a torch tensor of that dtype and rank. None gives null data and zero sizes.
template <class T, int Rank> struct Tensor {
  T* data;
  int64 size[Rank], stride[Rank];  // in elements

  // Indices that are left out at the end are zero.
  template <class... Index> PK_DEVICE T* at(Index... index) const {
    static_assert(sizeof...(Index) <= Rank, "more indices than dimensions");
    int64 offset = 0;
    [[maybe_unused]] int dim = 0;
    ((offset += index * stride[dim++]), ...);
    return data + offset;
  }

  // Provisional. The same, from that index of the first dimension on.
  PK_DEVICE Tensor from(int64 index) const {
    Tensor rest = *this;
    rest.data = at(index), rest.size[0] -= index;
    return rest;
  }

  // As at(), with the first Dims dimensions counted through by one index.
  template <int Dims> PK_DEVICE T* at_flat(int64 index) const {
    int64 offset = 0;
    PK_UNROLL for (int dim = Dims - 1; dim > 0; --dim) {
      offset += index % size[dim] * stride[dim];
      index /= size[dim];
    }
    return data + offset + index * stride[0];
  }

  // The last two dimensions. The last one must be contiguous.
  template <class... Index> PK_DEVICE View<T> matrix(Index... index) const {
    static_assert(sizeof...(Index) == Rank - 2, "give one index for each dimension before the last two");
    return {at(index...), stride[Rank - 2], int(size[Rank - 2]), int(size[Rank - 1])};
  }
};

}  // namespace pk
