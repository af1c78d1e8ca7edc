// RDNA 3's float products, which are not exact even on small integers.
// The arithmetic is that which ROCm/rocm-systems issue 12056 measured on gfx1100 and gfx1151.
//
// A sum takes two products at a time. All three terms are cut down to whole multiples of one quantum, and a term
// whose sign is not the sum's comes out one quantum too large, even if it is zero.
#pragma once
#include "host/matrix_model.h"

namespace pk::host {

// The power of two that a number's leading bit stands for, or zero.
inline double leading_bit(double x) { return bit_cast<double>(bit_cast<uint64>(x) & 0x7ffull << 52); }

// bf16's subnormals count as zero. fp16's are aligned as its least normal number is.
template <isa::Input Type> struct Rdna3Factor {
  double value, order;

  explicit Rdna3Factor(float x = 0) : value(Type == isa::Input::bf16 && __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x) {
    order = value == 0 ? 0 : pk::max(leading_bit(value), Type == isa::Input::f16 ? 0x1p-14 : 0);
  }
};

// `order` is the larger of the two products' orders, each of which is its factors' multiplied.
inline float add_as_rdna3(float sum, double first, double second, double order) {
  const double before = __builtin_fabsf(sum) < 0x1p-126f ? sum * 0 : sum, plain = before + first + second;
  const double quantum = 0x1p-24 * pk::max(order, leading_bit(before) / 4);
  if (plain - plain != 0) return float(plain);  // not finite
  if (quantum == 0) return 0;
  const double sign = __builtin_copysign(1, before), per_quantum = sign / quantum;
  const auto quanta = [&](double term) { return int(term * per_quantum) - (bit_cast<int64>(term * sign) < 0); };
  const float after = float((quanta(before) + quanta(first) + quanta(second)) * quantum * sign);
  return __builtin_fabsf(after) < 0x1p-126f ? 0 : after;
}

template <isa::Input Type> void multiply_as_rdna3(Product<float, 16, 16, 16>& product) {
  Rdna3Factor<Type> a[16][16], b[16][16];
  for (int i = 0; i < 16; ++i)
    for (int j = 0; j < 16; ++j)
      a[i][j] = Rdna3Factor<Type>(product.a[i][j]), b[i][j] = Rdna3Factor<Type>(product.b[i][j]);
  for (int i = 0; i < 16; ++i)
    for (int k = 0; k < 16; k += 2)
      for (int j = 0; j < 16; ++j)
        product.d[i][j] =
            add_as_rdna3(product.d[i][j], a[i][k].value * b[k][j].value, a[i][k + 1].value * b[k + 1][j].value,
                         pk::max(a[i][k].order * b[k][j].order, a[i][k + 1].order * b[k + 1][j].order));
}

}  // namespace pk::host
