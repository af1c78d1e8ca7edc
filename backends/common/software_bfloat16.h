// Rounding to bfloat16 where no instruction does it.
#pragma once

namespace pk::detail {

PK_DEVICE uint32 round_to_bfloat(float x) {
  const uint32 bits = bit_cast<uint32>(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

PK_DEVICE uint32 round_to_bfloat2(float low, float high) {
  uint32 pair = round_to_bfloat(low) | round_to_bfloat(high) << 16;
#if defined(__AMDGCN__) && PK_WAVE_SIZE == 64
  // To subtract two floats that it knows were chosen among integers, LLVM 19 negates only the second.
  asm("" : "+v"(pair));
#endif
  return pair;
}

}  // namespace pk::detail
