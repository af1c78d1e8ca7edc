// Which row a thread works on, and where that lies in its tensors.
//
// Config: First, Second and Output, the operands' types, with has_second; rank, with rows along the last dimension;
// first_in_step and second_in_step, if that input's runs are aligned where the output's are;
// split, if several blocks share a row, and cluster, their number if they form one;
// across, if neighbouring threads take neighbouring rows; in_strips, if each takes `width` of them, from its `row` on.
#pragma once

namespace softmax {

template <class C> struct Rows {
  PK_FIELDS(
    pk::Tensor<const typename C::First, C::rank> first;
    pk::Tensor<const typename C::Second, C::rank> second;
    pk::Tensor<typename C::Output, C::rank> out;
    pk::int64 rows;
    int log2_lanes, log2_rows;  // a block has that many rows, and that many lanes for each
    int parts;                  // blocks that share a row
    int kept;                   // batches that wait in shared memory
  )

  PK_DEVICE int size() const { return int(first.size[C::rank - 1]); }
};

struct Span {
  int begin, end;
};

// A thread's row, and its place among those that share the row.
template <class C> struct Place {
  pk::int64 row, index[C::rank - 1];
  int row_in_block, lane, lanes, part, parts;
  bool exists;

  PK_DEVICE explicit Place(const Rows<C>& all, pk::uint32 block = pk::block_index(),
                           pk::uint32 thread = pk::thread_index())
      : lanes(1 << all.log2_lanes), parts(C::cluster > 1 || !C::split ? C::cluster : all.parts) {
    row_in_block = C::across ? thread & ((1 << all.log2_rows) - 1) : thread >> all.log2_lanes;
    lane = C::across ? thread >> all.log2_rows : thread & (lanes - 1);
    part = block % parts;
    row = (pk::int64(block / parts) << all.log2_rows) + row_in_block;
    if constexpr (C::in_strips) row *= C::width;
    exists = row < all.rows;
    if (!exists) row = 0;
    pk::uint64 rest = row;
    PK_UNROLL for (int dim = C::rank - 2; dim > 0; --dim) {
      const pk::uint64 size = all.first.size[dim];
      const pk::uint64 outer = all.rows >> 31 ? rest / size : pk::uint32(rest) / pk::uint32(size);
      index[dim] = rest - outer * size;
      rest = outer;
    }
    index[0] = rest;
  }

  PK_DEVICE bool leads() const { return exists && lane == 0 && part == 0; }

  template <class T> PK_DEVICE T* start_in(const pk::Tensor<T, C::rank>& tensor) const {
    pk::int64 offset = 0;
    PK_UNROLL for (int dim = 0; dim < C::rank - 1; ++dim) offset += index[dim] * tensor.stride[dim];
    // Or else the product is worked out anew for each run.
    const pk::uint64 bytes = offset * sizeof(T);
    const pk::uint64 settled = pk::uint64(pk::opaque(bytes >> 32)) << 32 | pk::opaque(bytes);
    using Byte = pk::Select<pk::is_same<T, const T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(tensor.data) + settled);
  }
};

// One row of one operand.
template <class T, bool Dense> struct Line {
  T* start;
  pk::int64 stride;

  PK_DEVICE T* at(pk::uint32 col) const { return Dense ? start + col : start + col * stride; }
};

template <class C> struct Lines {
  Line<const typename C::First, C::first_in_step> first;
  Line<const typename C::Second, C::second_in_step> second;
  Line<typename C::Output, !C::across> out;
};

template <class C> PK_DEVICE Lines<C> lines_of(const Rows<C>& rows, const Place<C>& place) {
  const auto stride = [](const auto& tensor) { return tensor.stride[C::rank - 1]; };
  return {{place.start_in(rows.first), stride(rows.first)},
          {C::has_second ? place.start_in(rows.second) : nullptr, stride(rows.second)},
          {place.start_in(rows.out), stride(rows.out)}};
}

}  // namespace softmax
