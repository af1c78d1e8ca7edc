// Waves for a device whose sub-groups will not do, made of local memory and work-group barriers.
//
// Waves may take different paths, yet the whole work-group must reach the same barrier. So a lane that has to wait
// pauses: it notes where it is and jumps to the one place that has barriers, pk_next_turn, which says who goes on.
// C++ cannot write those jumps, so portakern/runtime/compilers/pauses.py puts them in. The numbers are the same there.
#pragma once

namespace pk::opencl {

enum Pause : int { for_wave, for_block, for_good };
enum Turn : int { stay, go_on, finish };

static __attribute__((shared)) volatile int someone_pauses[3];
static __attribute__((shared)) uint32 shuffled[1024];  // a word for each thread of the largest block

}  // namespace pk::opencl

extern "C" __attribute__((device)) void pk_pause(int reason);

extern "C" __attribute__((device, used, always_inline)) int pk_next_turn(int reason) {
  using namespace pk::opencl;
  if (thread_number() == 0) someone_pauses[for_wave] = 0, someone_pauses[for_block] = 0;
  barrier(all_memory);
  someone_pauses[reason] = 1;
  barrier(all_memory);
  const int waves = someone_pauses[for_wave], block = someone_pauses[for_block];
  barrier(all_memory);
  // A wave's lanes pause together, so they never wait longer than this.
  const int released = waves ? for_wave : for_block;
  return !(waves | block) ? finish : reason == released ? go_on : stay;
}

namespace pk {

PK_DEVICE int lane_index() { return opencl::thread_number() % wave_size; }
PK_DEVICE void sync_block() { pk_pause(opencl::for_block); }
PK_DEVICE void sync_wave() { pk_pause(opencl::for_wave); }

namespace detail {

PK_DEVICE uint32 shuffle(uint32 value, int from_lane) {
  opencl::shuffled[opencl::thread_number()] = value;
  sync_wave();
  const uint32 theirs = opencl::shuffled[opencl::thread_number() - lane_index() + uint32(from_lane) % wave_size];
  sync_wave();
  return theirs;
}

}  // namespace detail
}  // namespace pk
