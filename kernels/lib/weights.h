// Quantised weights of [groups, lines, K] in global memory, as kernel arguments. Both kinds have these members:
//
//   runs                    how many runs of 16 elements are worth loading together
//   has_scale, has_offset   whether a WeightRun's may be other than 1 and 0
//   middle                  about half-way up its values, which are under 128; or 0, if they may be negative
//   lines(), depth()        the sizes; the depth is a whole number of `runs` runs
//   group(n)                the same, with that group as the first
//   line(group, n)          the same from that line on, for a loop that should not work its address out again
//   load<Runs>(line, k)     starts to fetch them from the first group, and waits for nothing
//   prefetch<Count, Lanes>(line, k, lane)   with so many lanes, brings that many elements into the cache, if all exist
//   decode(loaded, k, n)    the n-th of those runs
//   line_scale(line)        by which a whole line is still to be multiplied
#pragma once
#include "lib/gguf_types.h"

namespace pk {

// Element i stands for scale x values[i] + offset.
struct WeightRun {
  static constexpr int size = 16;
  Vector<int8, size> values;
  float scale, offset;

  PK_DEVICE float operator[](int i) const { return fma(byte_as_float(values.word[i / 4], i % 4), scale, offset); }

  // Exact enough to be rounded to 16 bits, in two instructions: the byte goes into the middle of a float, and the
  // offset takes that float away again. Values that may be negative go lower down, to leave room for their top bit.
  template <int Middle> PK_DEVICE float roughly(int i) const {
    if (Middle != 0) return fma(gguf::detail::plus_128(values.word[i / 4], i % 4), scale, fma(-128.0f, scale, offset));
    const uint32 bits = select_bytes(values.word[i / 4] ^ 0x80808080u, 0x47000000u, 0x07040004u | i % 4 << 8);
    return fma(bit_cast<float>(bits), scale, fma(-32896.0f, scale, offset));
  }
};

namespace detail {

template <class T> PK_DEVICE Tensor<T, 3> from_line(Tensor<T, 3> lines, int group, int line) {
  const uint64 offset = group * lines.stride[0] + line * lines.stride[1];
  lines.data += uint64(opaque(offset >> 32)) << 32 | opaque(offset);
  return lines;
}

template <int Bytes, int Lanes> PK_DEVICE void prefetch_sectors(const void* start, int lane) {
  PK_UNROLL for (int first = 0; first < Bytes; first += 32 * Lanes)
    if (first + 32 * lane < Bytes) prefetch(static_cast<const uint8*>(start) + first + 32 * lane);
}

}  // namespace detail

// With a scale for each Block elements, or if that is 0, for each line.
template <int Block> struct Int8Weights {
  PK_FIELDS(
    Tensor<const int8, 3> values;   // in whole, aligned runs
    Tensor<const float, 3> scales;  // [groups, lines, blocks]
  )
  static constexpr int runs = 1;
  static constexpr bool has_scale = Block != 0, has_offset = false;
  static constexpr int middle = 0;

  template <int Runs> struct Loaded {
    Vector<int8, WeightRun::size> bytes;
    float scale;
  };

  PK_DEVICE int lines() const { return values.size[1]; }
  PK_DEVICE int depth() const { return values.size[2]; }
  PK_DEVICE Int8Weights group(int n) const { return {values.from(n), scales.from(n)}; }
  PK_DEVICE Int8Weights line(int group, int n) const {
    return {detail::from_line(values, group, n), detail::from_line(scales, group, n)};
  }
  PK_DEVICE float line_scale(int line) const { return has_scale ? 1.0f : *scales.at(0, line); }

  template <int Runs> PK_DEVICE Loaded<Runs> load(int line, uint32 k) const {
    const auto bytes = load_vector<WeightRun::size>(values.at(0, line) + k);
    if constexpr (has_scale) return {bytes, *scales.at(0, line, k / Block)};
    else return {bytes, 1.0f};
  }

  template <int Count, int Lanes> PK_DEVICE void prefetch(int line, uint32 k, int lane) const {
    if (k + Count <= depth()) detail::prefetch_sectors<Count, Lanes>(values.at(0, line) + k, lane);
  }

  template <int Runs> static PK_DEVICE WeightRun decode(const Loaded<Runs>& loaded, uint32, int) {
    return {loaded.bytes, has_scale ? loaded.scale : 1.0f, 0.0f};
  }
};

// A line of `values` has the low parts of all its codes, and then the high parts. In each, element 4 j + i of a word
// is field j of byte i, so that a shift and a mask give four neighbours. Lines are aligned to Alignment: 4 or 16 bytes.
template <class Type, int Alignment> struct PackedWeights {
  PK_FIELDS(
    Tensor<const uint8, 3> values;
    Tensor<const uint8, 3> scales;  // the blocks' headers
  )
  static constexpr int runs = 2;
  static constexpr bool has_scale = true, has_offset = Type::has_offset;
  static constexpr int middle = has_offset ? 1 << (Type::low_bits + Type::high_bits - 1) : 0;

  template <int Runs> struct Loaded {
    uint32 low[Runs * Type::low_bits / 2], high[max(Runs * Type::high_bits / 2, 1)];
    typename Type::Header header;
  };

  PK_DEVICE int lines() const { return values.size[1]; }
  PK_DEVICE int depth() const { return uint32(scales.size[2]) / Type::header_bytes * Type::block; }
  PK_DEVICE PackedWeights group(int n) const { return {values.from(n), scales.from(n)}; }
  PK_DEVICE PackedWeights line(int group, int n) const {
    return {detail::from_line(values, group, n), detail::from_line(scales, group, n)};
  }
  PK_DEVICE float line_scale(int) const { return 1.0f; }

  template <int Runs> PK_DEVICE Loaded<Runs> load(int line, uint32 k) const {
    Loaded<Runs> loaded;
    load_words(loaded.low, low_at(line, k));
    if constexpr (Type::high_bits != 0) load_words(loaded.high, high_at(line, k));
    loaded.header = Type::load(header_at(line, k), k % Type::block / 32);
    return loaded;
  }

  template <int Count, int Lanes> PK_DEVICE void prefetch(int line, uint32 k, int lane) const {
    if (k + Count > depth()) return;
    detail::prefetch_sectors<Count / 8 * Type::low_bits, Lanes>(low_at(line, k), lane);
    detail::prefetch_sectors<Count / 8 * Type::high_bits, Lanes>(high_at(line, k), lane);
    detail::prefetch_sectors<ceil_div(Count, +Type::block) * Type::header_bytes, Lanes>(header_at(line, k), lane);
  }

  template <int Runs> static PK_DEVICE WeightRun decode(const Loaded<Runs>& loaded, uint32 k, int n) {
    const int run = k % Type::block / (16 * Runs) * Runs + n;
    WeightRun decoded;
    PK_UNROLL for (int w = 0; w < 4; ++w) {
      uint32 codes = four<Type::low_bits>(loaded.low, 4 * n + w);
      if constexpr (Type::high_bits == 1)
        codes |= (loaded.high[0] >> (run % 2 * 4 + w) & 0x01010101u) << Type::low_bits;
      if constexpr (Type::high_bits == 2) codes |= four<2>(loaded.high, 4 * n + w) << Type::low_bits;
      if constexpr (Type::has_table) codes = Type::values(loaded.low[2 * n + w / 2], w % 2);
      decoded.values.word[w] = codes;
    }
    const gguf::Scale scale = Type::scale(loaded.header, run);
    decoded.scale = scale.scale, decoded.offset = Type::zero ? -Type::zero * scale.scale : scale.offset;
    return decoded;
  }

 private:
  PK_DEVICE const uint8* low_at(int line, uint32 k) const { return values.at(0, line) + k / 8 * Type::low_bits; }
  PK_DEVICE const uint8* high_at(int line, uint32 k) const {
    return low_at(line, depth()) + k * Type::high_bits / 32 * 4;
  }
  PK_DEVICE const uint8* header_at(int line, uint32 k) const {
    return scales.at(0, line) + k / Type::block * Type::header_bytes;
  }

  template <int Bits> static PK_DEVICE uint32 four(const uint32* words, int n) {
    return words[n * Bits / 8] >> n * Bits % 8 & ((1u << Bits) - 1) * 0x01010101u;
  }

  template <int N> static PK_DEVICE void load_words(uint32 (&to)[N], const uint8* from) {
    constexpr int at_once = min(N, Alignment / 4);
    PK_UNROLL for (int first = 0; first < N; first += at_once) {
      const auto part = load_vector<4 * at_once>(from + 4 * first);
      PK_UNROLL for (int w = 0; w < at_once; ++w) to[first + w] = part.word[w];
    }
  }
};

}  // namespace pk
