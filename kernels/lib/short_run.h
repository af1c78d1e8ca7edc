// N neighbouring elements between memory and registers: one aligned vector, or a single element where rows allow none.
#pragma once

namespace pk {

template <int N, class To, class T> PK_DEVICE void load_run(To* to, const T* from) {
  if constexpr (N == 1) {
    *to = convert<To>(*from);
  } else {
    const auto run = load_vector<N>(from);
    PK_UNROLL for (int i = 0; i < N; ++i) to[i] = convert<To>(run[i]);
  }
}

template <int N, class T, class From> PK_DEVICE void store_run(T* to, const From* from) {
  if constexpr (N == 1) *to = convert<T>(*from);
  else store_vector(to, Vector<T, N>::of([&](int i) { return from[i]; }));
}

}  // namespace pk
