// 16-bit floats, conversions, and vectors that move in one access.
#pragma once

namespace pk {

#if defined(PK_BORROWS_16_BIT_TYPES)
using half = vendor_half;  // the aliased library's fragments take only its own types
using bfloat16 = vendor_bfloat16;
#else
struct half {
  uint16 bits;
  half() = default;
  PK_DEVICE half(float x) : bits(uint16(detail::round_to_half2(x, x))) {}
  PK_DEVICE operator float() const { return detail::half_to_float(bits); }
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  PK_DEVICE bfloat16(float x) : bits(uint16(detail::round_to_bfloat2(x, x))) {}
  PK_DEVICE operator float() const { return bit_cast<float>(uint32(bits) << 16); }
};
#endif

constexpr float log2_e = 1.44269504088896341f;
constexpr float ln_2 = 0.693147180559945309f;
PK_DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
PK_DEVICE float not_a_number() { return bit_cast<float>(0x7fc00000u); }
PK_DEVICE float abs(float x) { return bit_cast<float>(bit_cast<uint32>(x) & 0x7fffffffu); }
PK_DEVICE float log(float x) { return log2(x) * ln_2; }

namespace detail {
// x - rounded * ln 2
PK_DEVICE float lost_to_base_2(float x, float rounded) { return fma(rounded, 1.90465430e-9f, fma(rounded, -ln_2, x)); }
}  // namespace detail

// e^x to about two units in the last place. exp2(x * log2_e) loses one more for each unit of |x|.
PK_DEVICE float exp(float x) {
  x = x < -128.0f ? -128.0f : x;  // keeps a NaN, and keeps -inf out of the correction
  const float rounded = x * log2_e;
  return exp2(rounded) * (1.0f + detail::lost_to_base_2(x, rounded));
}

// e^(a - b), with the subtraction's rounding put back.
PK_DEVICE float exp_of_difference(float a, float b) {
  const float gap = a - b, moved = gap - a, rounded = gap * log2_e, power = exp2(rounded);
  const float lost = detail::lost_to_base_2(gap, rounded) + ((a - (gap - moved)) - (b + moved));
  return power > 0.0f ? fma(power, lost, power) : power;
}

// To about three units in the last place.
PK_DEVICE float tanh(float x) {
  const float square = x * x, far = 1.0f - 2.0f * reciprocal(exp2(abs(x) * (2.0f * log2_e)) + 1.0f);
  const float series =
      fma(fma(fma(fma(-0.00528460684f, square, 0.0202770753f), square, -0.0536396579f), square, 0.133304991f), square,
          -0.333332641f);
  return square < 0.5f ? fma(x * square, series, x) : x < 0.0f ? -far : far;  // near zero, `far` cancels
}

// Rounds to nearest even.
template <class To, class From> PK_DEVICE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (sizeof(To) == 2 || sizeof(From) == 2) return To(float(x));
  else return To(x);
}

// N elements packed in whole registers.
template <class T, int N> struct alignas(power_of_two_in(N * int(sizeof(T)), 16)) Vector {
  static_assert(N * sizeof(T) % 4 == 0, "a Vector is a whole number of 4-byte words");
  static constexpr int size = N, per_word = 4 / sizeof(T), words = N / per_word;
  using Bits = Select<sizeof(T) == 1, uint8, Select<sizeof(T) == 2, uint16, uint32>>;

  uint32 word[words];

  PK_DEVICE T operator[](int i) const { return bit_cast<T>(Bits(word[i / per_word] >> shift(i))); }

  PK_DEVICE float as_float(int i) const {
    if constexpr (is_same<T, bfloat16>) return bit_cast<float>(i % 2 ? word[i / 2] & 0xffff0000u : word[i / 2] << 16);
    else return convert<float>((*this)[i]);
  }

  // The vector of f(0) ... f(N - 1), converted to T.
  template <class F> static PK_DEVICE Vector of(F f) {
    constexpr bool rounds = sizeof(T) == 2 && !is_same<Plain<decltype(f(0))>, T>;
    Vector v;
    PK_UNROLL for (int w = 0; w < words; ++w) {
      if constexpr (rounds) {
        const float low = convert<float>(f(2 * w)), high = convert<float>(f(2 * w + 1));
        v.word[w] = is_same<T, half> ? detail::round_to_half2(low, high) : detail::round_to_bfloat2(low, high);
      } else {
        v.word[w] = 0;
        PK_UNROLL for (int i = 0; i < per_word; ++i)
          v.word[w] |= uint32(bit_cast<Bits>(convert<T>(f(w * per_word + i)))) << shift(i);
      }
    }
    return v;
  }

 private:
  static PK_DEVICE constexpr int shift(int i) { return i % per_word * 8 * int(sizeof(T)); }
};

// Provisional. sum + the dot product of two vectors of bytes.
template <int N> PK_DEVICE int dot(const Vector<int8, N>& a, const Vector<int8, N>& b, int sum = 0) {
#if defined(PK_HAS_BYTE_DOT)
  PK_UNROLL for (int w = 0; w < N / 4; ++w) sum = detail::dot_of_bytes(a.word[w], b.word[w], sum);
#else
  PK_UNROLL for (int i = 0; i < N; ++i) sum += a[i] * b[i];
#endif
  return sum;
}

// Provisional. A word's signed byte i. Beside 2^23 a float's last place is one, which spares a slow conversion.
PK_DEVICE float byte_as_float(uint32 word, int i) {
  return bit_cast<float>(((word ^ 0x80808080u) >> 8 * i & 0xffu) | 0x4b000000u) - 8388736.0f;
}

// Provisional. For each byte of `places`, which are under 8, that byte of `low` and then `high`.
PK_DEVICE uint32 select_bytes(uint32 low, uint32 high, uint32 places) {
#if defined(PK_HAS_BYTE_SELECT)
  return detail::select_bytes(low, high, places);
#else
  uint32 selected = 0;
  PK_UNROLL for (int shift = 0; shift < 32; shift += 8)
    selected |= uint32((uint64(high) << 32 | low) >> (places >> shift & 7) * 8 & 0xff) << shift;
  return selected;
#endif
}

// Provisional. For the low or the high nibble of each of a word's bytes, that byte of a table.
PK_DEVICE uint32 look_up(const uint32 (&table)[4], uint32 nibbles, bool high) {
#if defined(PK_HAS_LOOK_UP)
  return detail::look_up(table, nibbles, high);
#else
  const uint32 places = nibbles >> 4 * high, within = places & 0x07070707u;
  const uint32 halves = 0x03020100u | (places >> 1 & 0x04040404u);
  return select_bytes(select_bytes(table[0], table[1], within), select_bytes(table[2], table[3], within), halves);
#endif
}

// Elements in the widest access that a lane can make.
template <class T> constexpr int vector_size = 16 / sizeof(T);

template <class T> PK_DEVICE bool is_aligned(const T* address, int bytes) {
  return reinterpret_cast<uint64>(address) % bytes == 0;
}

// The address must be aligned to the vector's size, or to 16 bytes if that is less.
template <int N, class T> PK_DEVICE Vector<Plain<T>, N> load_vector(T* from) {
  using V = Vector<Plain<T>, N>;
  detail::note_access(from, alignof(V), false);
  return *reinterpret_cast<const V*>(from);
}

template <class T, int N> PK_DEVICE void store_vector(T* to, const Vector<T, N>& v) {
  detail::note_access(to, alignof(Vector<T, N>), true);
  *reinterpret_cast<Vector<T, N>*>(to) = v;
}

// Provisional. A hint that this place in global memory will soon be read.
PK_DEVICE void prefetch([[maybe_unused]] const void* address) {
#if defined(PK_HAS_PREFETCH)
  detail::prefetch(address);
#endif
}

namespace detail {

// Rounds each float to a bfloat16, and leaves in it what that missed.
template <int N> PK_DEVICE Vector<bfloat16, N> take_term(float (&rest)[N]) {
  const auto term = Vector<bfloat16, N>::of([&](int e) { return rest[e]; });
  PK_UNROLL for (int e = 0; e < N; ++e) rest[e] -= term.as_float(e);
  return term;
}

#if !defined(PK_LOADS_ZEROS)
struct alignas(16) Zeros { uint32 address[4] = {}; };
#endif

// From global memory.
template <class T>
PK_DEVICE Vector<T, vector_size<T>> load_or_zero(const T* from, bool exists, [[maybe_unused]] const Zeros& zeros) {
  Vector<T, vector_size<T>> loaded = {};
#if defined(PK_LOADS_ZEROS)
  load_four_words(loaded.word, exists ? from : zeros.address);
#else
  if (exists) loaded = load_vector<vector_size<T>>(from);
#endif
  return loaded;
}

// For a platform whose compiler may split a store_vector(), and which has its own way to make a wide one.
template <class T> PK_DEVICE void store_global(T* to, const Vector<T, vector_size<T>>& v) {
#if defined(PK_SPLITS_STORES)
  store_four_words(to, v.word);
#else
  store_vector(to, v);
#endif
}
}  // namespace detail

}  // namespace pk
