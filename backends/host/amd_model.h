// The instructions of amd/builtins.h, with the lane layouts of AMD's Matrix Instruction Calculator.
// CDNA 4's, which that lacks, are as Composable Kernel and AMD's rocjitsu translator have them.
// These are the hardware's own layouts: they share nothing with the Atom that they check.
#pragma once
#include "host/matrix_model.h"
#include "host/rdna3_arithmetic.h"

namespace pk::isa {

// A lane holds part of row lane % 16 of A, and part of that column of B and of D.
template <Input Type, bool Deep = false> struct AmdLanes {
  static constexpr bool cdna = wave_size == 64, rdna3 = !cdna && PK_GENERATION == 3;
  static constexpr int depth =
      Type == Input::tf32 ? 8 : (Type == Input::s8 && cdna && PK_GENERATION >= 3 ? 32 : 16) * (Deep ? 2 : 1);
  static constexpr int operands = rdna3 ? depth : depth * 16 / wave_size, sums = 256 / wave_size;

  static constexpr int k(int lane, int e) {
    if (rdna3) return e;
    if (cdna || Type == Input::s8) return lane / 16 * operands + e;
    return lane / 16 * 4 + e % 4 + e / 4 * 8;
  }
  static constexpr int sum_row(int lane, int e) { return rdna3 ? 2 * e + lane / 16 : lane / 16 * sums + e; }
};

template <Input Type> auto amd_operand(const void* registers, int e) {
  if constexpr (Type != Input::s8 && AmdLanes<Type>::cdna && PK_GENERATION == 2) {  // CDNA 2 flushes subnormals
    if (!(static_cast<const uint16*>(registers)[e] & (Type == Input::f16 ? 0x7c00 : 0x7f80))) return 0.0f;
  }
  return host::element<Type>(registers, e);
}

template <Input Type, bool Deep> void amd_product_step(host::Registers<host::Total<Type>>* const* lanes) {
  using Lanes = AmdLanes<Type, Deep>;
  host::require_whole_wave(lanes);
  host::Product<host::Total<Type>, 16, 16, Lanes::depth> product;
  for (int l = 0; l < wave_size; ++l) {
    for (int e = 0; e < Lanes::sums; ++e) product.d[Lanes::sum_row(l, e)][l % 16] = lanes[l]->d[e];
    if (Lanes::rdna3 && l >= 16) {
      constexpr int bytes = Lanes::operands * host::bytes_of<Type>;
      host::require(!__builtin_memcmp(lanes[l]->a, lanes[l - 16]->a, bytes) &&
                        !__builtin_memcmp(lanes[l]->b, lanes[l - 16]->b, bytes),
                    "RDNA 3 needs the same operands in both halves of the wave");
      continue;
    }
    for (int e = 0; e < Lanes::operands; ++e) {
      product.a[l % 16][Lanes::k(l, e)] = amd_operand<Type>(lanes[l]->a, e);
      product.b[Lanes::k(l, e)][l % 16] = amd_operand<Type>(lanes[l]->b, e);
    }
  }
  if constexpr (Lanes::rdna3 && Type != Input::s8) host::multiply_as_rdna3<Type>(product);
  else product.multiply();
  for (int l = 0; l < wave_size; ++l)
    for (int e = 0; e < Lanes::sums; ++e) lanes[l]->d[e] = product.d[Lanes::sum_row(l, e)][l % 16];
}

template <Input Type, bool Deep = false> void amd_product(host::Total<Type>* d, const uint32* a, const uint32* b) {
  host::Registers<host::Total<Type>> mine{d, a, b};
  host::meet<amd_product_step<Type, Deep>>(mine);
}

inline void product_f16(float* d, const uint32* a, const uint32* b) { amd_product<Input::f16>(d, a, b); }
inline void product_bf16(float* d, const uint32* a, const uint32* b) { amd_product<Input::bf16>(d, a, b); }
inline void product_i8(int* d, const uint32* a, const uint32* b) { amd_product<Input::s8>(d, a, b); }

#if PK_WAVE_SIZE == 64 && PK_GENERATION == 3
inline void product_tf32(float* d, const uint32* a, const uint32* b) { amd_product<Input::tf32>(d, a, b); }
#endif

#if PK_WAVE_SIZE == 64 && PK_GENERATION >= 4
inline void deep_product_f16(float* d, const uint32* a, const uint32* b) { amd_product<Input::f16, true>(d, a, b); }
inline void deep_product_bf16(float* d, const uint32* a, const uint32* b) { amd_product<Input::bf16, true>(d, a, b); }
inline void deep_product_i8(int* d, const uint32* a, const uint32* b) { amd_product<Input::s8, true>(d, a, b); }

struct TransposingRead {
  uint16 read[4], result[4];

  static void step(TransposingRead* const* lanes) {
    for (int l = 0; l < wave_size; ++l) host::require(lanes[l], "a transposing read needs every lane of the wave");
    for (int l = 0; l < wave_size; ++l)
      for (int e = 0; e < 4; ++e) lanes[l]->result[e] = lanes[l / 16 * 16 + 4 * e + l % 16 / 4]->read[l % 4];
  }
};

inline void read_transposed(uint32* to, const void* from) {
  TransposingRead mine;
  detail::note_access(from, 8, false);
  __builtin_memcpy(mine.read, from, 8);
  host::meet<TransposingRead::step>(mine);
  __builtin_memcpy(to, mine.result, 8);
}
#endif

inline uint32 pair_of_halves(uint32 first, uint32 second, bool high) {
  return high ? first >> 16 | (second & 0xffff0000u) : (first & 0xffffu) | second << 16;
}

template <int Priority> void set_priority() {}
inline void keep_order() {}
template <class T> void pin(T&) {}
inline void keep_together(uint32 (&)[4]) {}

constexpr int lds_load_bytes = PK_GENERATION >= 4 ? 16 : 4;

// The base goes to a scalar register, so the wave has only one.
struct LdsBase {
  void* base;
  bool active;

  static void step(LdsBase* const* lanes) {
    const LdsBase* first = nullptr;
    for (int l = 0; l < wave_size; ++l)
      if (lanes[l] && lanes[l]->active) lanes[l]->base = (first = first ? first : lanes[l])->base;
  }
};

inline void global_load_lds(void* memory, int wave_offset, const void* from, bool active) {
  LdsBase mine{static_cast<uint8*>(memory) + wave_offset, active};
  host::meet<LdsBase::step>(mine);
  if (!active) return;
  detail::expect_aligned(from, lds_load_bytes);
  host::start_copy(static_cast<uint8*>(mine.base) + lds_load_bytes * lane_index(), from, lds_load_bytes);
}

inline void wait_for_loads() {
  host::close_copy_group();
  host::land_copy_groups(0);
}

}  // namespace pk::isa
