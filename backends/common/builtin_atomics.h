// An atomic change of any kind, from the builtins of GCC and clang.
#pragma once

namespace pk::detail {

// Replaces the value by f(value), and returns the old one.
template <class T, class F> PK_DEVICE T atomic_update(T* at, F f) {
  T seen, changed;
  __atomic_load(at, &seen, __ATOMIC_RELAXED);
  do changed = f(seen);
  while (!__atomic_compare_exchange(at, &seen, &changed, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return seen;
}

}  // namespace pk::detail
