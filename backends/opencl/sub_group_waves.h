// A wave is a sub-group. The compiler asks the device for sub-groups of pk::wave_size lanes.
#pragma once

namespace pk {

PK_DEVICE int lane_index() { return opencl::thread_number() % wave_size; }
PK_DEVICE void sync_block() { opencl::barrier(opencl::all_memory); }

// LLVM's SPIR-V writer does not know sub_group_barrier by name.
PK_DEVICE void sync_wave() {
  constexpr int sub_group = 3, acquire_release = 0x8, local_and_global = 0x300;
  opencl::control_barrier(sub_group, sub_group, acquire_release | local_and_global);
}

namespace detail {

PK_DEVICE uint32 shuffle(uint32 value, int from_lane) {
  return opencl::sub_group_shuffle(value, uint32(from_lane) % wave_size);
}

}  // namespace detail
}  // namespace pk
