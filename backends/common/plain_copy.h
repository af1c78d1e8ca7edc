// Copies for targets without an asynchronous one: they are done when they return.
#pragma once

namespace pk::detail {

struct Copier {
  static constexpr int bytes = 16, adjacent_lanes = 1;
  static constexpr bool feeds_rings = false, uses_tensor_maps = false;
  struct TensorMap {};

  static PK_DEVICE void start(void* to, const void* from, bool wanted) {
    if (wanted) store_vector(static_cast<uint32*>(to), load_vector<4>(static_cast<const uint32*>(from)));
  }
  static PK_DEVICE void commit() {}
  template <int Pending> static PK_DEVICE void wait() {}
};

}  // namespace pk::detail
