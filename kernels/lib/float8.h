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

// Such bytes, each times a scale. A NaN among them may make them all NaN.
template <int N> class Scaled {
 public:
#if defined(PK_HAS_FLOAT8)
  PK_DEVICE Scaled(const Vector<int8, N>& bytes, float scale) : bytes_(bytes), scale_(scale) {}

  PK_DEVICE float operator[](int i) const {
    return Vector<half, 2>{{detail::float8_to_half2(bytes_.word[i / 4] >> i / 2 % 2 * 16)}}.as_float(i % 2) * scale_;
  }
#else
  PK_DEVICE Scaled(const Vector<int8, N>& bytes, float scale) : bytes_(bytes) {
    uint32 carries = 0;
    PK_UNROLL for (uint32 word : bytes.word) carries |= (word & 0x7f7f7f7fu) + 0x01010101u;
    scale_ = carries & 0x80808080u ? not_a_number() : 256.0f * scale;
  }

  // A byte's bits are those of a half 256 times as small, but for the exponent's width.
  PK_DEVICE float operator[](int i) const {
    const uint32 high = i % 2 ? bytes_.word[i / 4] : bytes_.word[i / 4] << 8;
    return Vector<half, 2>{{(high & 0x80008000u) | (high >> 1 & 0x3f803f80u)}}.as_float(i / 2 % 2) * scale_;
  }
#endif

 private:
  Vector<int8, N> bytes_;
  float scale_;
};

}  // namespace pk::float8
