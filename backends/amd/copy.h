// Loads that go straight to LDS on CDNA 3 and later.
#pragma once

namespace pk::detail {

struct Copier {
  static constexpr int bytes = isa::lds_load_bytes, adjacent_lanes = wave_size;
  // A wave's bytes land side by side, which suits neither a swizzle nor zeroed rows: rings go through registers.
  static constexpr bool feeds_rings = false, uses_tensor_maps = false;
  struct TensorMap {};

  static PK_DEVICE void start(void* to, const void* from, bool wanted) {
    isa::global_load_lds(static_cast<uint8*>(to) - bytes * lane_index(), from, wanted);
  }
  static PK_DEVICE void commit() {}
  // The hardware counts loads, not groups, so every wait is for all of them.
  template <int Pending> static PK_DEVICE void wait() { isa::wait_for_loads(); }
};

}  // namespace pk::detail
