// What the chunked inverse and its gradient share: where chunks lie, and how their triangles reach shared memory.
//
// Config: chunk, the power of two from 16 to 128 that chunks are padded to; upper;
// packed, if offsets cut the one batch row into sequences, and Offset, their type.
#pragma once
#include "lib/packed_batch.h"
#include "lib/triangular_solve.h"

namespace inverse {

constexpr int threads = 128, waves = threads / pk::wave_size;  // a thread for each row of the block's chunks
using Team = pk::Team<1>;

template <class C> struct Chunk {
  using Triangle = pk::Triangle<C::chunk, C::upper>;
  using Offsets = pk::Tensor<const typename C::Offset, 1>;
  static constexpr int in_block = threads / C::chunk, sides = Triangle::sides;

  int batch, head, first_row;
  int rows, size;  // rows that belong to no sequence make a chunk of size 0

  // The block's n-th. Chunks are numbered along the heads first, as they lie in [B, T, H, C]. Some have no rows.
  static PK_DEVICE Chunk find(const pk::int64 (&shape)[4], const Offsets& offsets, int n) {
    const pk::uint32 number = pk::uint32(pk::block_index()) * in_block + n;
    const pk::uint32 length = shape[1], heads = shape[2], full = shape[3], slot = number / heads;
    const int head = number % heads;
    if constexpr (!C::packed) {
      const pk::uint32 per_sequence = pk::ceil_div(length, full), first_row = slot % per_sequence * full;
      const int batch = slot / per_sequence, rows = batch < shape[0] ? pk::min(full, length - first_row) : 0;
      return {batch, head, int(first_row), rows, rows};
    } else {
      const pk::PackedBatch<typename C::Offset> parts{offsets, int(length)};
      const int part = parts.part_of_slot(slot, full, 1);
      const pk::int64 first_row = parts.begin(part) % full + pk::int64(slot - part) * full;
      const int rows = pk::clamp<pk::int64>(parts.begin(part + 1) - first_row, 0, full);
      return {0, head, rows ? int(first_row) : 0, rows, part > 0 && part < parts.count() - 1 ? rows : 0};
    }
  }

  // Calls f(the chunk's number in the block, i) for each row of blocks that this wave takes: a short, then a long one.
  template <class F> static PK_DEVICE void for_each_row_of_blocks(int wave, F f) {
    constexpr int rows_per_wave = in_block * sides / waves;
    PK_ROLLED for (int task = wave * rows_per_wave; task < (wave + 1) * rows_per_wave; ++task) {
      const int turn = task % sides;
      f(task / sides, turn % 2 ? sides - 1 - turn / 2 : turn / 2);
    }
  }

  // Whether the element is in the strict triangle.
  PK_DEVICE bool has(int row, int col) const { return C::upper ? row < col && col < size : col < row && row < size; }

  template <class T> PK_DEVICE T* start_in(const pk::Tensor<T, 4>& tensor) const {
    return tensor.at(batch, first_row, head);
  }
  template <class T> PK_DEVICE pk::View<T> view_of(const pk::Tensor<T, 4>& tensor) const {
    return {start_in(tensor), tensor.stride[1], rows, int(tensor.size[3])};
  }

  // Loads what lies within the chunk's size, and zeros beyond it. The chunk's threads share the work.
  // In a diagonal block, the other triangle is left as it comes, and so is the diagonal unless it is asked for.
  template <bool WithDiagonal, class T>
  PK_DEVICE void load(Triangle& to, const pk::Tensor<const T, 4>& tensor, pk::uint32 thread) const {
    constexpr int per_block = 16 * 4, across = pk::ceil_div(C::chunk, per_block), down = C::chunk / (4 * across);
    using Part = pk::Vector<T, 4>;
    const T* from = start_in(tensor);
    const pk::int64 row_stride = tensor.stride[1], col_stride = tensor.stride[3];
    const bool vectorised =
        col_stride == 1 && pk::is_aligned(from, sizeof(Part)) && (row_stride | tensor.size[3]) % 4 == 0;

    // Calls f(number in this thread's share, place in `to`, row, col) for each group of four columns.
    const auto for_each_part = [&](auto f) {
      int n = 0;
      PK_UNROLL for (int i = 0; i < sides; ++i)
        PK_UNROLL for (int first = 0; first <= i; first += across)
          PK_UNROLL for (int top = 0; top < 16; top += down, ++n) {
            const int j = first + thread / per_block, row = top + thread % per_block / 4, col = thread % 4 * 4;
            if (j <= i) f(n, to(i, j).at(row, col), to.start_of(i) + row, to.start_of(j) + col);
          }
    };

    if (vectorised) {
      Part parts[sides * (sides + across) / (2 * across) * 16 / down] = {};
      for_each_part([&](int n, float*, int row, int col) {
        const bool touches = C::upper ? row < col + 3 + WithDiagonal : col < row + WithDiagonal;
        if (touches && (C::upper ? pk::max(row, col) : row) < size)
          parts[n] = pk::load_vector<4>(from + row * row_stride + col);
      });
      for_each_part([&](int n, float* place, int, int col) {
        const auto element = [&](int e) { return C::upper && col + e >= size ? 0.0f : parts[n].as_float(e); };
        pk::store_vector(place, pk::Vector<float, 4>::of(element));
      });
    } else {
      const int col = thread;
      PK_ROLLED for (int row = 0; row < C::chunk; ++row)
        if (to.block_of(col) <= to.block_of(row))
          *to(to.block_of(row), to.block_of(col)).at(row % 16, col % 16) =
              pk::max(row, col) < size ? float(from[row * row_stride + col * col_stride]) : 0.0f;
    }
  }
};

}  // namespace inverse
