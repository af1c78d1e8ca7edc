// The instructions of nvidia/ptx_tma.h. A copy lands only when it is waited for.
#pragma once
#include "host/nvidia_model.h"

namespace pk::isa {

// Where a byte really lies in shared memory whose rows of `row_bytes` are swizzled.
inline uint32 swizzled(uint32 address, uint32 row_bytes) {
  return address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4;
}

inline void fence_async_proxy() {}
inline bool is_elected() { return lane_index() == 0; }

inline uint32 count_up_to(uint32* counter, uint32 last) {
  return detail::atomic_update(counter, [&](uint32 old) { return old >= last ? 0 : old + 1; });
}

class alignas(8) Mbarrier {
 public:
  void init(int arrivals) { arrivals_ = missing_ = arrivals, bytes_ = 0, phase_ = 0; }
  void expect(int bytes) { count_bytes(bytes); }
  void arrive() {
    host::require(missing_ > 0, "more arrivals at an mbarrier than it expects");
    --missing_;
    count_bytes(0);
  }

  void wait(uint32 parity) {
    while (phase_ == parity) host::lane().services->sleep(host::lane(), this);
    host::lane().services->land(host::lane(), key());
  }

  host::Key key() const { return reinterpret_cast<uint64>(this); }

  void count_bytes(int change) {
    bytes_ += change;
    if (missing_ || bytes_) return;
    phase_ ^= 1, missing_ = arrivals_;
    host::lane().services->wake(host::lane(), this);
  }

 private:
  int bytes_;
  uint32 arrivals_ : 15, missing_ : 15, phase_ : 1;
};

// What the host driver writes in place of the opaque tensor map. The innermost dimension is first.
struct TensorMapModel {
  const uint8* data;
  int64 size[5], byte_stride[5];
  int element_bytes, box_cols, box_rows;
};

template <int Rank> void tma_load(void* to, const void* opaque, const int (&at)[Rank], Mbarrier& landed) {
  const auto& map = *static_cast<const TensorMapModel*>(opaque);
  host::require(!host::lane().grid->rehearses, host::too_early);
  const int row_bytes = map.box_cols * map.element_bytes;
  const bool swizzles = map.box_rows % 8 == 0 && row_bytes <= 128;
  detail::expect_aligned(to, swizzles ? 8 * row_bytes : 128);
  detail::expect_aligned(map.data + at[0] * map.element_bytes, 16);
  uint8 box[256 * 128];
  for (int row = 0; row < map.box_rows; ++row) {
    const uint8* from = map.data;
    bool row_exists = true;
    for (int dim = 1; dim < Rank; ++dim) {
      const int64 index = at[dim] + (dim == 1 ? row : 0);
      row_exists = row_exists && index >= 0 && index < map.size[dim];
      from += index * map.byte_stride[dim];
    }
    for (int byte = 0; byte < row_bytes; ++byte) {
      const int64 offset = int64(at[0]) * map.element_bytes + byte;
      const bool exists = row_exists && offset >= 0 && offset < map.size[0] * map.element_bytes;
      box[swizzled(row * row_bytes + byte, swizzles ? row_bytes : 16)] = exists ? from[offset] : 0;
    }
  }
  host::lane().services->defer(host::lane(), landed.key(), to, box, map.box_rows * row_bytes);
  landed.count_bytes(-map.box_rows * row_bytes);
}

inline void prefetch_map(const void* opaque) { detail::expect_aligned(opaque, 64); }

inline void tma_prefetch(const void* opaque, int col, int) {
  const auto& map = *static_cast<const TensorMapModel*>(opaque);
  host::require(map.element_bytes > 0, "a prefetch from a Source that was given no tensor");
  detail::expect_aligned(map.data + col * map.element_bytes, 16);
}

}  // namespace pk::isa
