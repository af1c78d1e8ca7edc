// GGUF's types of block. An element is a small code, and stands for scale x (code - zero) + offset. Each type has:
//
//   block, header_bytes   the elements in a block, and the bytes of its scales, which are as in the file
//   low_bits, high_bits   of a code's two parts
//   zero, has_offset      whether `zero` or the offset is ever other than 0
//   load(header, pair)    what a Header needs of the block's runs 2 pair and 2 pair + 1, which have 16 elements each
//   scale(Header, run)    that run's scale and offset
//   has_table             whether codes stand for signed bytes, four of which values(word, high) gives
#pragma once

namespace pk::gguf {

struct Scale { float scale, offset; };

namespace detail {

template <class T> PK_DEVICE T read(const uint8* from) { return *reinterpret_cast<const T*>(from); }
PK_DEVICE float low_half(uint32 word) { return float(bit_cast<half>(uint16(word))); }
PK_DEVICE float high_half(uint32 word) { return low_half(word >> 16); }
// For a whole number under 128.
PK_DEVICE float small(uint32 number) { return byte_as_float(number, 0); }
// 128 more than that byte of the word, which is under 128.
PK_DEVICE float plus_128(uint32 word, uint32 byte) {
  return bit_cast<float>(select_bytes(word, 0x43000000u, 0x07000404u | byte << 16));
}

template <int Block, int HeaderBytes, int Bits, int Zero, bool HasOffset = Zero != 0> struct Type {
  static constexpr int block = Block, header_bytes = HeaderBytes, zero = Zero;
  static constexpr int low_bits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, high_bits = Bits - low_bits;
  static constexpr bool has_offset = HasOffset, has_table = false;
};

template <int Bits, int Zero> struct OneScale : Type<32, 2, Bits, Zero> {
  using Header = uint16;
  static PK_DEVICE Header load(const uint8* header, int) { return read<uint16>(header); }
  static PK_DEVICE Scale scale(Header d, int) { return {low_half(d), 0.0f}; }
};

template <int Bits> struct ScaleAndOffset : Type<32, 4, Bits, 0, true> {
  using Header = uint32;
  static PK_DEVICE Header load(const uint8* header, int) { return read<uint32>(header); }
  static PK_DEVICE Scale scale(Header both, int) { return {low_half(both), high_half(both)}; }
};

// Two halves, and then 6 bits of scale and 6 of offset for each pair. The last four pairs' are spread over spare bits.
template <int Bits> struct SixBitScales : Type<256, 16, Bits, 0, true> {
  using Header = Vector<uint8, 16>;
  static PK_DEVICE Header load(const uint8* header, int) { return load_vector<16>(header); }
  static PK_DEVICE Scale scale(const Header& h, int run) {
    const uint32 a = h.word[1], b = h.word[2], c = h.word[3], place = uint32(run) / 2 % 4;
    const uint32 scales = run < 8 ? a & 0x3f3f3f3fu : (c & 0x0f0f0f0fu) | (a >> 2 & 0x30303030u);
    const uint32 offsets = run < 8 ? b & 0x3f3f3f3fu : (c >> 4 & 0x0f0f0f0fu) | (b >> 2 & 0x30303030u);
    const float scale = low_half(h.word[0]), offset = high_half(h.word[0]);
    return {fma(plus_128(scales, place), scale, -128.0f * scale),
            fma(plus_128(offsets, place), -offset, 128.0f * offset)};
  }
};

template <class Base> struct NonLinear : Base {
  static constexpr bool has_table = true;
  static PK_DEVICE uint32 values(uint32 word, bool high) {
    return look_up({0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u}, word, high);
  }
};

}  // namespace detail

using Q4_0 = detail::OneScale<4, 8>;
using Q5_0 = detail::OneScale<5, 16>;
using Q8_0 = detail::OneScale<8, 0>;
using IQ4_NL = detail::NonLinear<detail::OneScale<4, 0>>;
using Q4_1 = detail::ScaleAndOffset<4>;
using Q5_1 = detail::ScaleAndOffset<5>;
using Q4_K = detail::SixBitScales<4>;
using Q5_K = detail::SixBitScales<5>;

// Two halves, which the file has last, and then four bits of scale and four of offset for each run.
struct Q2_K : detail::Type<256, 20, 2, 0, true> {
  struct Header { uint16 runs; uint32 halves; };
  static PK_DEVICE Header load(const uint8* header, int pair) {
    return {detail::read<uint16>(header + 4 + 2 * pair), detail::read<uint32>(header)};
  }
  static PK_DEVICE Scale scale(Header h, int run) {
    const uint32 own = h.runs >> run % 2 * 8;
    return {detail::low_half(h.halves) * detail::small(own & 15),
            -detail::high_half(h.halves) * detail::small(own >> 4 & 15)};
  }
};

// The low four bits of each run's scale, then the high two, and then a half.
struct Q3_K : detail::Type<256, 14, 3, 4> {
  struct Header { uint16 low, high, d; };
  static PK_DEVICE Header load(const uint8* header, int pair) {
    using detail::read;
    return {read<uint16>(header + pair % 4 * 2), read<uint16>(header + 8 + pair % 2 * 2), read<uint16>(header + 12)};
  }
  static PK_DEVICE Scale scale(Header h, int run) {
    const uint32 low = h.low >> (run % 2 * 8 + run / 8 * 4) & 15, high = h.high >> (run % 2 * 8 + run / 4 * 2) & 3;
    return {detail::low_half(h.d) * (detail::small(low | high << 4) - 32.0f), 0.0f};
  }
};

// A signed byte for each run, and then a half.
struct Q6_K : detail::Type<256, 18, 6, 32> {
  struct Header { uint16 runs, d; };
  static PK_DEVICE Header load(const uint8* header, int pair) {
    return {detail::read<uint16>(header + 2 * pair), detail::read<uint16>(header + 16)};
  }
  static PK_DEVICE Scale scale(Header h, int run) {
    return {detail::low_half(h.d) * byte_as_float(h.runs, run % 2), 0.0f};
  }
};

// A half, then the high two bits of each pair's scale, and then the low four.
struct IQ4_XS : detail::NonLinear<detail::Type<256, 8, 4, 0>> {
  using Header = Vector<uint8, 8>;
  static PK_DEVICE Header load(const uint8* header, int) { return load_vector<8>(header); }
  static PK_DEVICE Scale scale(const Header& h, int run) {
    const uint32 low = h.word[1] >> run / 2 * 4 & 15, high = h.word[0] >> (16 + run / 2 * 2) & 3;
    return {detail::low_half(h.word[0]) * (detail::small(low | high << 4) - 32.0f), 0.0f};
  }
};

// Four-bit floats, doubled to make them whole, and an exponent.
struct MXFP4 : detail::Type<32, 1, 4, 0> {
  using Header = uint8;
  static PK_DEVICE Header load(const uint8* header, int) { return *header; }
  static PK_DEVICE Scale scale(Header exponent, int) {
    return {bit_cast<float>(exponent < 2 ? 0x00200000u << exponent : (exponent - 1u) << 23), 0.0f};
  }
  static constexpr bool has_table = true;
  static PK_DEVICE uint32 values(uint32 word, bool high) {
    return look_up({0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu}, word, high);
  }
};

}  // namespace pk::gguf
