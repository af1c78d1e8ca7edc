// The tiny kernel behind `portakern probe --verify`. One wave takes 4 * wave_size words through shared memory.
//
// Parameters: WORDS, of shared memory; COPIES, whether they arrive by memcpy_async.
#include <portakern.h>

constexpr int count = 4 * pk::wave_size;

struct Args {
  const int* from;
  int* reversed;  // gets the words in reverse order
  int* total;     // gets their sum
};

struct alignas(16) Shared {
  int words[WORDS];
};

PK_KERNEL(probe, Args, Shared, pk::wave_size, 1) {
  int* last = shared.words + (WORDS - count);
  const int lane = pk::lane_index();
  if (COPIES) {
    pk::memcpy_async(last, args.from, count);
    pk::memcpy_commit();
    pk::memcpy_wait();
  } else {
    for (int i = lane; i < count; i += pk::wave_size) last[i] = args.from[i];
    pk::sync_block();
  }
  int sum = 0;
  for (int i = lane; i < count; i += pk::wave_size) sum += args.reversed[i] = last[count - 1 - i];
  sum = pk::wave_reduce(sum, pk::Add{});
  if (lane == 0) *args.total = sum;
}
