// The 8-bit float e4m3fn: four bits of exponent, three of fraction, no infinity, one NaN.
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

// A word's byte i, times a scale.
PK_DEVICE float scaled(uint32 word, int i, float scale) {
#if defined(PK_HAS_FLOAT8)
  return Vector<half, 2>{{detail::float8_to_half2(word >> i / 2 * 16)}}.as_float(i % 2) * scale;
#else
  // Its bits are those of a half 256 times as small, whose exponent has one more. Only a NaN's carry sets that.
  const uint32 high = i % 2 ? word : word << 8, size = high >> 1 & 0x3f803f80u;
  const uint32 halves = (high & 0x80008000u) | size | ((size + 0x00800080u) & 0x40004000u);
  return Vector<half, 2>{{halves}}.as_float(i / 2) * (256.0f * scale);
#endif
}

}  // namespace pk::float8
