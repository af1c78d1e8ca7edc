// Where the sequences and their chunks lie, in a dense batch or a packed one.
//
// Config: Offset; chunk, the tokens in one.
#pragma once
#include "lib/packed_batch.h"

namespace delta_rule {

// Consecutive rows of one batch entry. Each chunk has a slot in the tensors that the kernels hand to each other.
struct Span {
  int batch, first_row, rows, first_slot;
  int sequence;  // or -1, for the rows of a packed batch that belong to none

  PK_DEVICE bool is_outside() const { return sequence < 0; }
  PK_DEVICE int tokens() const { return is_outside() ? 0 : rows; }

  // These rows of one head, in a tensor of [B, H, T, D].
  template <class T> PK_DEVICE pk::View<T> rows_of(const pk::Tensor<T, 4>& tensor, int head) const {
    return {tensor.at(batch, head, first_row), tensor.stride[2], rows, int(tensor.size[3])};
  }
};

template <class C> struct Sequences {
  PK_FIELDS(
    pk::Tensor<const typename C::Offset, 1> offsets;  // none in a dense batch
    int length;
  )

  // A packed batch has a part before its first sequence, and one after its last.
  PK_DEVICE Span part(int number) const {
    if (!offsets.data) return {number, 0, length, number * pk::ceil_div(length, +C::chunk), number};
    const pk::PackedBatch<typename C::Offset> parts{offsets, length};
    const int begin = parts.begin(number);
    return {0, begin, parts.size(number), begin / C::chunk + number, number < parts.count() - 1 ? number - 1 : -1};
  }


  // Some slots have no rows.
  PK_DEVICE Span chunk(int slot) const {
    const pk::PackedBatch<typename C::Offset> parts{offsets, length};
    Span span = part(offsets.data ? parts.part_of_slot(slot, C::chunk, 1) : slot / pk::ceil_div(length, +C::chunk));
    const int before = pk::clamp<pk::int64>(pk::int64(slot - span.first_slot) * C::chunk, 0, span.rows);
    return {span.batch, span.first_row + before, pk::min(span.rows - before, +C::chunk), slot, span.sequence};
  }
};

// For that many threads, from the block's first on.
template <class T> PK_DEVICE void write_zeros(const pk::View<T>& to, int cols, int threads) {
  PK_ROLLED for (pk::int64 n = pk::thread_index(); n < pk::int64(to.rows) * cols; n += threads)
    if (n % cols < to.cols) *to.at(n / cols, n % cols) = pk::convert<T>(0.0f);
}

}  // namespace delta_rule
