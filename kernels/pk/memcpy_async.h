// Copies from global to shared memory that the whole block makes together.
// They are asynchronous where the target can do that and the addresses allow, and plain otherwise.
#pragma once

namespace pk {

// Starts copying `rows` rows of `cols` elements. Strides are in elements.
template <class T>
PK_DEVICE void memcpy_async(T* to, int to_stride, const T* from, int64 from_stride, int rows, int cols) {
  const int thread = detail::thread_number(), threads = detail::thread_count();
  constexpr int unit = max(1, detail::Copier::bytes / int(sizeof(T)));
  const bool whole_units = detail::Copier::bytes % sizeof(T) == 0 && is_aligned(to, detail::Copier::bytes) &&
                           is_aligned(from, detail::Copier::bytes) && (to_stride | from_stride | cols) % unit == 0;
  if (whole_units) {
    // Where the hardware places a wave's units side by side, each wave takes one piece of one row at a time.
    // A last wave that is short of lanes takes none, unless it is the only one.
    const int lanes = min(+detail::Copier::adjacent_lanes, threads), groups = threads / lanes;
    const int per_row = ceil_div(cols / unit, lanes), group = thread / lanes;
    for (int i = group; group < groups && i < rows * per_row; i += groups) {
      const int row = i / per_row, col = (i % per_row * lanes + thread % lanes) * unit;
      detail::Copier::start(to + row * to_stride + col, from + row * from_stride + col, col < cols);
    }
  } else {
    for (int i = thread; i < rows * cols; i += threads)
      to[i / cols * to_stride + i % cols] = from[i / cols * from_stride + i % cols];
  }
}

template <class T> PK_DEVICE void memcpy_async(T* to, const T* from, int count) {
  memcpy_async(to, 0, from, 0, 1, count);
}

// Closes a group: the copies started since the last commit.
PK_DEVICE void memcpy_commit() { detail::Copier::commit(); }

// Returns when all but the newest `Pending` groups can be read by the whole block. Includes a block barrier.
template <int Pending = 0> PK_DEVICE void memcpy_wait() {
  detail::Copier::wait<Pending>();
  sync_block();
}

}  // namespace pk
