// The copy engine's instructions, from sm_90 on, one thin wrapper each. host/tma_model.h models the same functions.
#pragma once

namespace pk::isa {

// Makes this thread's writes to shared memory visible to wgmma and to the copy engine.
PK_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of a wave, all of which must ask. The compiler then knows that no other issues what follows.
PK_DEVICE bool is_elected() {
  uint32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

PK_DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }
PK_DEVICE void tma_prefetch(const void* map, int col, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(col), "r"(row));
}

// Returns the old count and adds one, wrapping to zero after `last`.
PK_DEVICE uint32 count_up_to(uint32* counter, uint32 last) { return atomicInc(counter, last); }

class Mbarrier {
 public:
  PK_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  PK_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  PK_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Returns once the phase of that parity is over.
  PK_DEVICE void wait(uint32 parity) {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; "
                 "@!over bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }

 private:
  uint64 state_;
};

// Copies the box at `at` (innermost dimension first) and counts its bytes off `landed`.
template <int Rank> PK_DEVICE void tma_load(void* to, const void* map, const int (&at)[Rank], Mbarrier& landed) {
  static_assert(Rank >= 2 && Rank <= 5, "a Source has two to five dimensions");
#if __CUDA_ARCH__ >= 1200  // there a copy that might go to another block is a system call
#define PK_TMA_TO ".shared::cta"
#else
#define PK_TMA_TO ".shared::cluster"
#endif
#define PK_TMA(rank, coordinates, ...)                                                                       \
  asm volatile("cp.async.bulk.tensor." rank PK_TMA_TO ".global.mbarrier::complete_tx::bytes [%0], [%1, {"     \
               coordinates "}], [%2];" ::"r"(shared_address(to)), "l"(map), "r"(shared_address(&landed)),     \
               "r"(at[0]), __VA_ARGS__ : "memory")
  if constexpr (Rank == 2) PK_TMA("2d", "%3, %4", "r"(at[1]));
  else if constexpr (Rank == 3) PK_TMA("3d", "%3, %4, %5", "r"(at[1]), "r"(at[2]));
  else if constexpr (Rank == 4) PK_TMA("4d", "%3, %4, %5, %6", "r"(at[1]), "r"(at[2]), "r"(at[3]));
  else PK_TMA("5d", "%3, %4, %5, %6, %7", "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef PK_TMA
#undef PK_TMA_TO
}

}  // namespace pk::isa
