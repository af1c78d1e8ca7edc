// What the models of all matrix instructions share: reading elements, and the product itself.
#pragma once

namespace pk::isa {

enum class Input { f16, bf16, s8, tf32 };

}

namespace pk::host {

template <isa::Input Type> using Total = Select<Type == isa::Input::s8, int, float>;
template <isa::Input Type> constexpr int bytes_of = Type == isa::Input::s8 ? 1 : Type == isa::Input::tf32 ? 4 : 2;

// Element `e` of a lane's registers, or of memory.
template <isa::Input Type> Total<Type> element(const void* packed, int e = 0) {
  if constexpr (Type == isa::Input::s8) return static_cast<const int8*>(packed)[e];
  else if constexpr (Type == isa::Input::tf32) return bit_cast<float>(static_cast<const uint32*>(packed)[e] & ~0x1fffu);
  else if constexpr (Type == isa::Input::f16) return detail::half_to_float(static_cast<const uint16*>(packed)[e]);
  else return bit_cast<float>(uint32(static_cast<const uint16*>(packed)[e]) << 16);
}

// d += a b. Integers wrap, as the hardware's do.
template <class T, int M, int N, int K> struct Product {
  T a[M][K], b[K][N], d[M][N];

  // AddressSanitizer has nothing to find in these fixed loops, and checking them is slow.
  [[gnu::no_sanitize_address]] void multiply() {
    using Wrapping = Select<is_same<T, int>, uint32, T>;
    for (int i = 0; i < M; ++i) {
      Wrapping row[N] = {};
      for (int k = 0; k < K; ++k)
        for (int j = 0; j < N; ++j) row[j] += a[i][k] * b[k][j];
      for (int j = 0; j < N; ++j) d[i][j] = T(row[j] + d[i][j]);
    }
  }
};

// One lane's registers in a matrix instruction.
template <class T> struct Registers {
  T* d;
  const void *a, *b;
};

}  // namespace pk::host
