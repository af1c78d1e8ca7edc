// Loads that go straight to LDS on CDNA 3 and later.
#pragma once

namespace pk::detail {

struct Copier {
  static constexpr int bytes = isa::lds_load_bytes, adjacent_lanes = wave_size;
  // Four bytes a lane would take too many instructions for tiles, which then go through registers.
  static constexpr bool feeds_rings = bytes == 16, uses_tensor_maps = false;
  struct TensorMap {};

  static PK_DEVICE void start(void* to, const void* from, bool wanted) {
    isa::global_load_lds(to, -bytes * lane_index(), from, wanted);
  }
  // A wave's bytes land side by side from `first` on, which lies in `tile`.
  static PK_DEVICE void start_side_by_side(void* tile, void* first, const void* from, bool wanted) {
    isa::global_load_lds(tile, int(static_cast<uint8*>(first) - static_cast<uint8*>(tile)), from, wanted);
  }
  static PK_DEVICE void commit() {}
  // The hardware counts loads, not groups, so every wait is for all of them.
  template <int Pending> static PK_DEVICE void wait() { isa::wait_for_loads(); }
};

}  // namespace pk::detail
