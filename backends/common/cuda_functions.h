// The usual device functions of CUDA and HIP, for compilers that do not bring them.
// The platform defines pk::detail::atomic_update, and PK_MATH(name, its length, its number of parameters), which
// declares namef on floats and pk::detail::double_name.
#pragma once

// The forms without an f are templates, so that pk's own win where both are in scope.
#define PK_OVERLOADED(name, length, count)                                               \
  PK_MATH(name, length, count)                                                           \
  template <class... T> PK_DEVICE auto name(T... x) {                                    \
    if constexpr ((pk::is_same<T, double> || ...) || !(pk::is_same<T, float> || ...))    \
      return pk::detail::double_##name(double(x)...);                                    \
    else return name##f(float(x)...);                                                    \
  }

#define PK_LIST_1(T) T a
#define PK_LIST_2(T) T a, T b
#define PK_LIST_3(T) T a, T b, T c

PK_OVERLOADED(acos, 4, 1) PK_OVERLOADED(acosh, 5, 1) PK_OVERLOADED(asin, 4, 1) PK_OVERLOADED(asinh, 5, 1)
PK_OVERLOADED(atan, 4, 1) PK_OVERLOADED(atanh, 5, 1) PK_OVERLOADED(atan2, 5, 2) PK_OVERLOADED(cbrt, 4, 1)
PK_OVERLOADED(ceil, 4, 1) PK_OVERLOADED(copysign, 8, 2) PK_OVERLOADED(cos, 3, 1) PK_OVERLOADED(cosh, 4, 1)
PK_OVERLOADED(erf, 3, 1) PK_OVERLOADED(erfc, 4, 1) PK_OVERLOADED(exp, 3, 1) PK_OVERLOADED(exp2, 4, 1)
PK_OVERLOADED(exp10, 5, 1) PK_OVERLOADED(expm1, 5, 1) PK_OVERLOADED(fabs, 4, 1) PK_OVERLOADED(floor, 5, 1)
PK_OVERLOADED(fma, 3, 3) PK_OVERLOADED(fmax, 4, 2) PK_OVERLOADED(fmin, 4, 2) PK_OVERLOADED(fmod, 4, 2)
PK_OVERLOADED(hypot, 5, 2) PK_OVERLOADED(lgamma, 6, 1) PK_OVERLOADED(log, 3, 1) PK_OVERLOADED(log10, 5, 1)
PK_OVERLOADED(log1p, 5, 1) PK_OVERLOADED(log2, 4, 1) PK_OVERLOADED(pow, 3, 2) PK_OVERLOADED(rint, 4, 1)
PK_OVERLOADED(round, 5, 1) PK_OVERLOADED(sin, 3, 1) PK_OVERLOADED(sinh, 4, 1) PK_OVERLOADED(sqrt, 4, 1)
PK_OVERLOADED(tan, 3, 1) PK_OVERLOADED(tanh, 4, 1) PK_OVERLOADED(tgamma, 6, 1) PK_OVERLOADED(trunc, 5, 1)

#undef PK_OVERLOADED
#undef PK_MATH
#undef PK_LIST_1
#undef PK_LIST_2
#undef PK_LIST_3

PK_DEVICE float rsqrtf(float x) { return 1.0f / sqrtf(x); }
template <class... T> PK_DEVICE auto rsqrt(T... x) { return 1 / sqrt(x...); }
template <class... T> PK_DEVICE bool isnan(T... x) { return __builtin_isnan(x...); }
template <class... T> PK_DEVICE bool isinf(T... x) { return __builtin_isinf(x...); }
template <class... T> PK_DEVICE bool isfinite(T... x) { return __builtin_isfinite(x...); }
template <class... T> PK_DEVICE auto min(T... x) { return pk::min(decltype((x + ...))(x)...); }
template <class... T> PK_DEVICE auto max(T... x) { return pk::max(decltype((x + ...))(x)...); }
template <class... T> PK_DEVICE auto abs(T... x) { return ((x > 0 ? x : 0 - x), ...); }

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
PK_DEVICE float __fdividef(float a, float b) { return a / b; }
PK_DEVICE float __saturatef(float x) { return pk::min(pk::max(x, 0.0f), 1.0f); }
PK_DEVICE int __float2int_rn(float x) { return int(rintf(x)); }
PK_DEVICE int __float_as_int(float x) { return pk::bit_cast<int>(x); }
PK_DEVICE unsigned __float_as_uint(float x) { return pk::bit_cast<unsigned>(x); }
PK_DEVICE float __int_as_float(int x) { return pk::bit_cast<float>(x); }
PK_DEVICE float __uint_as_float(unsigned x) { return pk::bit_cast<float>(x); }
PK_DEVICE int __popc(unsigned x) { return __builtin_popcount(x); }
PK_DEVICE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
PK_DEVICE int __ffs(int x) { return x ? __popc(x ^ (x - 1u)) : 0; }
PK_DEVICE int __ffsll(long long x) { return x ? __popcll(x ^ (x - 1ull)) : 0; }
PK_DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
template <class T> PK_DEVICE T __ldg(const T* from) { return *from; }

#define PK_ATOMIC(name, result)                                               \
  template <class T> PK_DEVICE T name(T* to, pk::Plain<T> value) {            \
    return pk::detail::atomic_update(to, [&]([[maybe_unused]] T old) -> T { return result; }); \
  }
PK_ATOMIC(atomicAdd, old + value) PK_ATOMIC(atomicSub, old - value) PK_ATOMIC(atomicExch, value)
PK_ATOMIC(atomicMin, pk::min(old, value)) PK_ATOMIC(atomicMax, pk::max(old, value))
PK_ATOMIC(atomicAnd, old & value) PK_ATOMIC(atomicOr, old | value) PK_ATOMIC(atomicXor, old ^ value)
PK_ATOMIC(atomicInc, old >= value ? 0 : old + 1) PK_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef PK_ATOMIC

template <class T> PK_DEVICE T atomicCAS(T* to, pk::Plain<T> expected, pk::Plain<T> value) {
  return pk::detail::atomic_update(to, [&](T old) { return old == expected ? value : old; });
}
