// Entry points, and the manifest from which Python learns a compiled kernel's parameters.
#pragma once

// A platform that sets this lets a PK_KERNEL be launched while the kernel before it runs: its PK_ENTRY waits.
#ifndef PK_LAUNCHES_EARLY
#define PK_LAUNCHES_EARLY 0
#endif

// Defines the kernel `name`. Its body sees `const Args& args` and `Shared& shared`; Python passes one argument
// for each field of Args. `threads` is the largest and the default block size; registers are budgeted so that
// `resident_blocks` blocks fit on one multiprocessor.
#define PK_KERNEL(name, Args, Shared, threads, resident_blocks)                                        \
  static_assert(sizeof(Shared) <= pk::shared_limit, #name " needs more shared memory than there is");  \
  constexpr pk::detail::Bounds pk_bounds_##name(int) {                                                 \
    return {threads, resident_blocks, pk::detail::bytes_of<Shared>, 1, PK_LAUNCHES_EARLY};             \
  }                                                                                                    \
  PK_DEVICE void pk_body_##name(const Args& args, Shared& shared);                                     \
  PK_ENTRY(name, Args, Shared, threads, resident_blocks)                                               \
  PK_DEVICE void pk_body_##name([[maybe_unused]] const Args& args, [[maybe_unused]] Shared& shared)

// Appended to every source by the dispatcher. A kernel with a plain parameter list gets the default bounds.
#define PK_MANIFEST(name)                                                \
  constexpr pk::detail::Bounds pk_bounds_##name(long) { return {}; }     \
  PK_EXPORT(name, pk::detail::manifest(static_cast<decltype(name)*>(nullptr), pk_bounds_##name(0)))

namespace pk {

struct NoShared {};

// For a kernel whose Args say that it waits itself. Every thread calls this before it touches a tensor.
PK_DEVICE void await_earlier_kernels() {
#if PK_LAUNCHES_EARLY
  detail::await_earlier_kernels();
#endif
}

namespace detail {

template <class Shared> constexpr int bytes_of = is_same<Shared, NoShared> ? 0 : sizeof(Shared);

// portakern/manifest.py reads these records; the numbers are the same there.
enum class Kind { scalar, pointer, tensor, source, mapped_source, jobs };

struct Parameter {
  Kind kind;
  int dtype, size, alignment, rank, writable, box_rows, box_cols;
};

struct Bounds {
  int threads, resident_blocks, shared_bytes, takes_struct, launches_early;
};

struct Manifest {
  static constexpr int capacity = 64;
  uint32 magic[2];
  Bounds bounds;
  int count;
  Parameter parameters[capacity];
};

template <class T> constexpr int dtype_code() {
  if constexpr (is_same<T, void>) return 0;
  else if constexpr (is_same<T, bool>) return 1;
  else if constexpr (is_same<T, half>) return 2;
  else if constexpr (is_same<T, bfloat16>) return 3;
  else if constexpr (is_same<T, float>) return 4;
  else if constexpr (is_same<T, double>) return 5;
  else return (T(-1) < T(1) ? 10 : 20) + int(sizeof(T));  // fails to compile for what is not a number
}

template <class Field, class Element>
constexpr Parameter parameter(Kind kind, int rank = 0, int box_rows = 0, int box_cols = 0) {
  const int writable = !is_same<Element, const Element>;
  return {kind, dtype_code<Plain<Element>>(), sizeof(Field), alignof(Field), rank, writable, box_rows, box_cols};
}

struct Group {};  // what Describe gives for a struct whose fields are described in its place

template <class T> struct Describe {
  static constexpr auto get() {
    if constexpr (is_class<T> && !is_same<T, half> && !is_same<T, bfloat16>) return Group{};
    else return parameter<T, const T>(Kind::scalar);
  }
};
template <class T> struct Describe<T*> {
  static constexpr Parameter get() { return parameter<T*, T>(Kind::pointer); }
};
template <class T, int Rank> struct Describe<Tensor<T, Rank>> {
  static constexpr Parameter get() { return parameter<Tensor<T, Rank>, T>(Kind::tensor, Rank); }
};

// Lists parameters with nested structs flattened. A struct's alignment falls to the records at and after its borders.
struct Lister {
  Manifest manifest;
  int border;

  template <class Field> constexpr void add();
};

// Initialising a struct from these records its fields' types: C++17's only reflection.
struct AnyField {
  Lister* lister;
  template <class Field> constexpr operator Field() const {
    lister->add<Plain<Field>>();
    return Field{};
  }
};

template <class Struct, class Sequence, class = void> struct HasFields : Constant<0> {};
template <class Struct, int... I>
struct HasFields<Struct, Indices<I...>, decltype(void(Struct{(void(I), AnyField{})...}))> : Constant<1> {};

template <class Struct, int N = 0> constexpr int field_count() {
  if constexpr (HasFields<Struct, CountTo<N + 1>>::value) return field_count<Struct, N + 1>();
  else return N;
}

template <class Struct, int... I> constexpr void add_fields(Lister& lister, Indices<I...>) {
  lister.border = lister.border > int(alignof(Struct)) ? lister.border : int(alignof(Struct));
  void(Struct{(void(I), AnyField{&lister})...});
  lister.border = lister.border > int(alignof(Struct)) ? lister.border : int(alignof(Struct));
}

template <class Field> constexpr void Lister::add() {
  if constexpr (is_same<decltype(Describe<Field>::get()), Group>) {
    add_fields<Field>(*this, CountTo<field_count<Field>()>{});
  } else {
    Parameter& record = manifest.parameters[manifest.count++];  // past 64 arguments, this fails to compile
    record = Describe<Field>::get();
    if (record.alignment < border) record.alignment = border;
    border = 0;
  }
}

template <class... P> constexpr Manifest manifest(void (*)(P...), Bounds bounds) {
  static_assert(sizeof...(P) == 1 || !(is_same<decltype(Describe<P>::get()), Group> || ...),
                "a struct must be a kernel's only parameter");
  Lister lister{{{0x9e4b50d1u, 0x7f6d616eu}, bounds, 0, {}}, 0};
  (lister.add<P>(), ...);
  lister.manifest.bounds.takes_struct = (is_same<decltype(Describe<P>::get()), Group> || ...);
  return lister.manifest;
}

}  // namespace detail
}  // namespace pk
