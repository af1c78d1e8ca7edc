// A thread's run of neighbouring elements of a row, as floats.
#pragma once

struct Run {
  static constexpr int size = 16, rotation = 128;
  float x[size];

  // What lies past the row's end is zero.
  // Whole says that every row is contiguous, aligned, and made of whole runs.
  template <bool Whole = false, class T>
  static PK_DEVICE Run load(const pk::Tensor<const T, 2>& matrix, pk::int64 row, int col) {
    constexpr int width = pk::vector_size<T>;
    const T* from = Whole ? matrix.at(row) + col : matrix.at(row, col);
    Run run;
    if (col + size <= matrix.size[1] && (Whole || (matrix.stride[1] == 1 && pk::is_aligned(from, 16)))) {
      PK_UNROLL for (int first = 0; first < size; first += width) {
        const auto part = pk::load_vector<width>(from + first);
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
    PK_UNROLL for (float& value : x) value *= 0.08838834764831845f;  // first, so that no sum overflows needlessly
    PK_UNROLL for (int span = 1; span < size; span *= 2)
      PK_UNROLL for (int i = 0; i < size; ++i) {
        if (i & span) continue;
        const float a = x[i], b = x[i + span];
        x[i] = a + b, x[i + span] = a - b;
      }
    PK_UNROLL for (int span = 1; span < rotation / size; span *= 2) {
      const float sign = pk::thread_index() & span ? -1.0f : 1.0f;
      PK_UNROLL for (float& value : x) value = pk::fma(value, sign, pk::shuffle_xor(value, span));
    }
  }
};
