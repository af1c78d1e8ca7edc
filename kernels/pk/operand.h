// The types that products take.
#pragma once

namespace pk {

// What products of T are summed in.
template <class T> using Sum = Select<is_same<T, int8>, int32, float>;

namespace detail {

enum class Format { f16, bf16, f32, s8 };

template <class T> struct OperandTraits {
  static_assert(sizeof(T) == 0, "a product's factors are pk::half, pk::bfloat16, float or pk::int8");
};
template <> struct OperandTraits<half> { static constexpr Format format = Format::f16; };
template <> struct OperandTraits<bfloat16> { static constexpr Format format = Format::bf16; };
template <> struct OperandTraits<float> { static constexpr Format format = Format::f32; };
template <> struct OperandTraits<int8> { static constexpr Format format = Format::s8; };

template <class T> constexpr Format format_of = OperandTraits<T>::format;

}  // namespace detail
}  // namespace pk
