// A float sum that carries its rounding errors along, where the result would show them.
#pragma once

namespace pk {

template <bool Compensates> struct CompensatedSum {
  float sum, lost;

  PK_DEVICE void add(float a, float b) {
    if (!Compensates) return void(sum = fma(a, b, sum));
    const float product = bit_cast<float>(opaque(bit_cast<uint32>(a * b)));  // never fused
    lost += fma(a, b, -product);
    add(product);
  }

  PK_DEVICE void add(float x) {
    const float next = sum + x, moved = next - sum;
    if (Compensates) lost += (sum - (next - moved)) + (x - moved);
    sum = next;
  }

  // To a sum in global memory. If it compensates, the next float holds what was lost.
  static PK_DEVICE void add_atomically(float* to, float x) {
    if (!Compensates) return void(atomic_add(to, x));
    x = bit_cast<float>(opaque(bit_cast<uint32>(x)));  // never fused, since the atomic addition is not
    CompensatedSum same = {atomic_add(to, x), 0.0f};
    same.add(x);
    atomic_add(to + 1, same.lost);
  }

  PK_DEVICE void scale(float factor) { sum *= factor, lost *= factor; }

  // Beside an infinity, what was lost is NaN.
  PK_DEVICE float value() const { return Compensates && lost == lost ? sum + lost : sum; }

  // Becomes the total over each aligned group of lanes, all of which must ask, and gives its value.
  PK_DEVICE float over_lanes(int lanes) {
    PK_UNROLL for (int mask = 1; mask < lanes; mask *= 2) {
      if (Compensates) lost += shuffle_xor(lost, mask);
      add(shuffle_xor(sum, mask));
    }
    return value();
  }
};

}  // namespace pk
