// The manifest from which Python learns a compiled kernel's parameters.
#pragma once

namespace pk::detail {

// portakern/runtime/manifest.py reads these records; the numbers are the same there.
enum class Kind { scalar, pointer, tensor, source, mapped_source, jobs };

struct Parameter {
  Kind kind;
  int dtype, size, alignment, rank, writable, box_rows, box_cols;
};

struct Bounds {
  int threads, resident_blocks, shared_bytes, takes_struct, starts_early;
};

struct Manifest {
  static constexpr int capacity = 64;
  uint32 magic[2];
  Bounds bounds;
  int count;
  Parameter parameters[capacity];
  char names[32 * capacity];  // each ends in a space; a nested struct's come after its own and a dot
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

struct Name {
  const char* text;
  int size;
  const Name* outer;
};

constexpr bool is_word(char c) { return c == '_' || (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z'); }

// The name in the next of these declarations: the last word before a comma or a semicolon outside brackets.
constexpr Name take_name(const char*& text, const Name* outer) {
  Name name{text, 0, outer};
  for (int round = 0, angled = 0; *text;) {
    const char c = *text++;
    if (is_word(c)) name = is_word(text[-2]) ? Name{name.text, name.size + 1, outer} : Name{text - 1, 1, outer};
    round += (c == '(') - (c == ')');
    angled += round ? 0 : (c == '<') - (c == '>');
    if ((c == ',' || c == ';') && !round && !angled) break;
  }
  return name;
}

template <class Struct> constexpr auto declarations_of(int) -> decltype(Struct::pk_fields()) {
  return Struct::pk_fields();
}
template <class Struct> constexpr const char* declarations_of(long) { return ""; }

// Lists parameters with nested structs flattened. A struct's alignment falls to the records at and after its borders.
struct Lister {
  Manifest manifest;
  int border, name_bytes;
  const char* declarations;  // of the fields that are still to come in the innermost struct
  const Name* outer;

  constexpr void write(const Name& name, char end) {
    if (name.outer && name.outer->size) write(*name.outer, '.');
    for (int i = 0; i < name.size; ++i) manifest.names[name_bytes++] = name.text[i];
    manifest.names[name_bytes++] = end;
  }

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
  const Name name = take_name(declarations, outer);
  if constexpr (is_same<decltype(Describe<Field>::get()), Group>) {
    const char* const rest = declarations;
    declarations = declarations_of<Field>(0), outer = &name;
    add_fields<Field>(*this, CountTo<field_count<Field>()>{});
    declarations = rest, outer = name.outer;
  } else {
    write(name, ' ');
    Parameter& record = manifest.parameters[manifest.count++];  // past 64 arguments, this fails to compile
    record = Describe<Field>::get();
    if (record.alignment < border) record.alignment = border;
    border = 0;
  }
}

template <class... P> constexpr Manifest manifest(void (*)(P...), Bounds bounds) {
  static_assert(sizeof...(P) == 1 || !(is_same<decltype(Describe<P>::get()), Group> || ...),
                "a struct must be a kernel's only parameter");
  Lister lister{{{0x9e4b50d1u, 0x7f6d616eu}, bounds, 0, {}, {}}, 0, 0, "", nullptr};
  (lister.add<P>(), ...);
  lister.manifest.bounds.takes_struct = (is_same<decltype(Describe<P>::get()), Group> || ...);
  return lister.manifest;
}

}  // namespace pk::detail
