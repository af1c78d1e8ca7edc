// Asynchronous copies with cp.async.
#pragma once

namespace pk::detail {

struct Copier {
  static constexpr int bytes = 16, adjacent_lanes = 1;
  static constexpr bool feeds_rings = true;
#if defined(PK_COPY_TMA)
  static constexpr bool uses_tensor_maps = true;
  struct alignas(64) TensorMap {
    uint64 opaque[16];

    PK_DEVICE void prefetch() const { isa::prefetch_map(this); }
    PK_DEVICE void prefetch_box(int row, int col) const { isa::tma_prefetch(this, col, row); }
  };
#else
  static constexpr bool uses_tensor_maps = false;
  struct TensorMap {};
#endif

  static PK_DEVICE void start(void* to, const void* from, bool wanted) {
    if (wanted) isa::cp_async(to, from, bytes);
  }
  static PK_DEVICE void start_or_zero(void* to, const void* from, bool exists) {
    isa::cp_async(to, from, exists ? bytes : 0);
  }
  static PK_DEVICE void commit() { isa::cp_async_commit(); }
  template <int Pending> static PK_DEVICE void wait() { isa::cp_async_wait<Pending>(); }
};

}  // namespace pk::detail
