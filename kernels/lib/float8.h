// The 8-bit float e4m3fn, in ordinary instructions: four bits of exponent, three of fraction, no infinity, one NaN.
#pragma once

namespace pk::float8 {

constexpr float largest = 448.0f;

// Rounds to nearest even. What is too large becomes the largest.
PK_DEVICE uint8 from(float x) {
  const uint32 sign = bit_cast<uint32>(x) >> 24 & 0x80;
  if (x != x) return uint8(sign | 0x7f);
  const float size = min(abs(x), largest);
  const uint32 bits = bit_cast<uint32>(size);
  const uint32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const uint32 subnormal = bit_cast<uint32>(size + 0x1p14f) & 0xf;  // beside 2^14, a float's last place is 2^-9
  return uint8(sign | (size < 0x1p-6f ? subnormal : normal));
}

// A word's byte i over 256, unless that is a NaN. Its bits are those of a half, but for the exponent's width.
PK_DEVICE float over_256(uint32 word, int i) {
  const uint32 high = i % 2 ? word : word << 8;
  return Vector<half, 2>{{(high & 0x80008000u) | (high >> 1 & 0x3f803f80u)}}.as_float(i / 2);
}

template <int N> PK_DEVICE bool has_nan(const Vector<int8, N>& bytes) {
  uint32 carries = 0;
  PK_UNROLL for (uint32 word : bytes.word) carries |= (word & 0x7f7f7f7fu) + 0x01010101u;
  return carries & 0x80808080u;
}

}  // namespace pk::float8
