// What a kernel compiled for the host and the fiber runtime know of each other.
#pragma once

namespace pk::host {

using Key = unsigned long long;
using Collective = void (*)(void* const* arguments);

struct Grid {
  int blocks[3], threads[3];
  int wave_size, shared_bytes;
  int workers;            // system threads that share the blocks
  int cluster_blocks;     // if above 1, there are as many workers
  unsigned shuffle_seed;  // 0 runs each wave as far ahead as it can go; others run lanes in a random order
  int rehearses;          // runs an early kernel up to its wait, with tensors that lie where any access faults
};

constexpr const char* too_early = "the kernel touches a tensor before pk::await_earlier_kernels()";

struct Lane;

// A line of a kernel's source, or with no file, none.
struct CallSite {
  const char* file;
  int line;
};

// Blocking calls return when other lanes have done their part.
struct Services {
  // The last lane of the wave to arrive runs `step` on all the lanes' arguments. An absent lane's is null.
  void (*meet)(Lane&, void* argument, Collective step);
  // Arrives at a barrier for that many threads, or for all that are still running if `threads` is 0.
  void (*barrier)(Lane&, int id, int threads, bool wait);
  void (*sleep)(Lane&, const void* on);
  void (*wake)(Lane&, const void* on);
  // Spoils `to` now, and writes the bytes there when their key lands.
  void (*defer)(Lane&, Key, void* to, const void* bytes, int count);
  void (*land)(Lane&, Key);
  // One lane of each block in the cluster gives `bytes`, and gets them all.
  void (*gather)(Lane&, void* all, const void* mine, int bytes);
  // Counts the access if it is to shared memory.
  void (*access)(Lane&, const void* address, int bytes, bool writes);
  // In a rehearsal: the lane has reached its wait for earlier kernels. Never returns.
  void (*await)(Lane&);
  // Ends the launch with an error. Never returns.
  void (*fail)(Lane&, const char* why);
};

struct Lane {
  const Services* services;
  const Grid* grid;
  const int* block;
  unsigned char* shared;
  int thread[3], number;
  CallSite shuffle;  // of the lane's next meeting, if that is one that no lane may skip
  Key copy_groups_closed, copy_groups_landed;
  int products_queued;
  alignas(16) unsigned char product_queue[8192];
};

// Every kernel's library exports one of these as pk_host_entry.
struct Entry {
  void (*run)(void* const* parameters);
  Lane** (*current_lane)();  // this system thread's variable
  bool* counts_banks;
};

}  // namespace pk::host
