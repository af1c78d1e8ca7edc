// Symmetric int8 quantising to nearest even, and the Hadamard rotation that spreads outliers before it.
#pragma once

namespace pk {

// A thread's run of neighbouring elements of a row, as floats.
struct FloatRun {
  static constexpr int size = 16, rotation = 128;
  static constexpr float normalizer = 0.08838834764831845f;
  float x[size];

  // What lies past the row's end is zero.
  // Whole says that every row is contiguous, aligned, and made of whole runs.
  template <bool Whole = false, class T>
  static PK_DEVICE FloatRun load(const Tensor<const T, 2>& matrix, int64 row, int col) {
    constexpr int width = vector_size<T>;
    const T* from = Whole ? matrix.at(row) + col : matrix.at(row, col);
    FloatRun run;
    if (col + size <= matrix.size[1] && (Whole || (matrix.stride[1] == 1 && is_aligned(from, 16)))) {
      PK_UNROLL for (int first = 0; first < size; first += width) {
        const auto part = load_vector<width>(from + first);
        PK_UNROLL for (int i = 0; i < width; ++i) run.x[first + i] = part.as_float(i);
      }
    } else {
      PK_UNROLL for (int i = 0; i < size; ++i)
        run.x[i] = !Whole && col + i < matrix.size[1] ? float(from[i * matrix.stride[1]]) : 0.0f;
    }
    return run;
  }

  // The orthonormal Hadamard transform, which is its own inverse, over the runs of neighbouring lanes.
  PK_DEVICE void rotate() {
    PK_UNROLL for (float& value : x) value *= normalizer;  // first, so that no sum overflows needlessly
    mix();
    PK_UNROLL for (int span = 1; span < rotation / size; span *= 2) mix_with_lane(span);
  }

  // Its stages, each of which makes sums and differences: within the run, and with another run.
  PK_DEVICE void mix() {
    PK_UNROLL for (int span = 1; span < size; span *= 2)
      PK_UNROLL for (int i = 0; i < size; ++i) {
        if (i & span) continue;
        const float a = x[i], b = x[i + span];
        x[i] = a + b, x[i + span] = a - b;
      }
  }
  PK_DEVICE void mix_with_lane(int apart) {
    const float sign = thread_index() & apart ? -1.0f : 1.0f;
    PK_UNROLL for (float& value : x) value = fma(value, sign, shuffle_xor(value, apart));
  }
  PK_DEVICE void mix_with(FloatRun& later) {
    PK_UNROLL for (int i = 0; i < size; ++i) {
      const float a = x[i], b = later.x[i];
      x[i] = a + b, later.x[i] = a - b;
    }
  }

  // The largest magnitude as bits, which order as the magnitudes do and put a NaN above them all.
  PK_DEVICE uint32 absmax(uint32 so_far = 0) const {
    PK_UNROLL for (float value : x) so_far = max(so_far, bit_cast<uint32>(abs(value)));
    return so_far;
  }
};

// Two planes stand for low + 128 high. Values that were rotated have been rounded already, so no tie is exact.
template <int Planes, bool ExactTies> struct Quantizer {
  using Bytes = Vector<int8, FloatRun::size>;
  static constexpr float largest = Planes == 2 ? 127 * 128 : 127;

  static PK_DEVICE float scale_for(uint32 absmax) {
    const float top = bit_cast<float>(absmax);
    return top < 0x1p-100f ? (top == 0.0f ? 0.0f : 0x1p-100f / largest) : divided(top, largest, 1.0f / largest);
  }

  // Calls f(plane, its bytes), the low one first. A NaN stays in the scale.
  template <class F> static PK_DEVICE void quantize(const FloatRun& run, float scale, F f) {
    const float inverse = reciprocal(scale);
    const auto whole = [&](int i) {
      return ExactTies ? nearest(divided(run.x[i], scale, inverse), 1.0f) : nearest(run.x[i], inverse);
    };
    const auto high = [&](int i) { return Planes == 2 ? (whole(i) + 64) >> 7 : 0; };
    const auto plane = [&](auto value) { return scale > 0.0f ? Bytes::of(value) : Bytes{}; };
    f(0, plane([&](int i) { return whole(i) - 128 * high(i); }));
    if (Planes == 2) f(1, plane(high));
  }

 private:
  // A quotient as a division would round it, from the divisor's reciprocal.
  static PK_DEVICE float divided(float x, float divisor, float inverse) {
    const float estimate = x * inverse;
    return fma(fma(-estimate, divisor, x), inverse, estimate);
  }

  // Beside 1.5 x 2^23, a float's last place is one.
  static PK_DEVICE int nearest(float x, float factor) {
    return bit_cast<int>(fma(x, factor, 12582912.0f)) - 0x4b400000;
  }
};

}  // namespace pk
