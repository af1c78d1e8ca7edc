// The entry point. Every kernel gets the same one, pk_entry, which takes one buffer and its local memory.
//
// portakern/runtime/drivers/staging.py fills the buffer: a flag for each 8-byte word of the parameters, the parameters,
// and then the tensors. A flagged word is a pointer, given as an offset into the buffer.
#pragma once

#define PK_ENTRY(name, body, Args, Shared, threads, resident_blocks) \
  PK_DEVICE void name(const Args args) { body(args, *pk::dynamic_shared<Shared>()); }

#define PK_EXPORT(name, ...)                                                                                 \
  extern "C" {                                                                                               \
  __attribute__((device, used)) auto pk_manifest = pk::opencl::as_numbers(__VA_ARGS__);                      \
  __attribute__((global)) void pk_entry(PK_IN_GLOBAL pk::uint64* pk_buffer, PK_IN_LOCAL pk::uint8* pk_local) { \
    pk::opencl::enter(name, pk_buffer, pk_local);                                                            \
  }                                                                                                          \
  }

namespace pk::opencl {

constexpr int shared_alignment = 1024;  // the driver adds this much, since OpenCL promises less

// The manifest in a form that is easy to read out of LLVM's text: a flat array with no run of zeros at its end.
template <int N> struct Numbers {
  int at[N];
};
template <class Manifest> constexpr auto as_numbers(const Manifest& manifest) {
  struct Marked {
    Manifest manifest;
    int end;
  };
  return __builtin_bit_cast(Numbers<sizeof(Marked) / 4>, Marked{manifest, 1});
}

template <class... Parameter, int... I>
PK_DEVICE void call(void (*kernel)(Parameter...), PK_IN_GLOBAL uint64* buffer, Indices<I...>) {
  struct Layout {
    int offset[sizeof...(I) + 1], words;
  };
  constexpr Layout layout = [] {
    Layout result{};
    int end = 0;
    ((result.offset[I] = end + (-end & (alignof(Parameter) - 1)), end = result.offset[I] + sizeof(Parameter)), ...);
    result.words = (end + 7) / 8;
    return result;
  }();
  union Word {
    uint64 number;
    uint8* address;
  } words[layout.words + 1];
  for (int w = 0; w < layout.words; ++w) {
    if (buffer[w]) words[w].address = (uint8*)buffer + buffer[layout.words + w];
    else words[w].number = buffer[layout.words + w];
  }
  kernel(*reinterpret_cast<Parameter*>(reinterpret_cast<uint8*>(words) + Constant<layout.offset[I]>::value)...);
}

template <class... Parameter>
PK_DEVICE void enter(void (*kernel)(Parameter...), PK_IN_GLOBAL uint64* buffer, PK_IN_LOCAL uint8* local) {
  if (thread_number() == 0) shared_memory = local + -reinterpret_cast<uint64>(local) % shared_alignment;
  sync_block();
  call(kernel, buffer, CountTo<sizeof...(Parameter)>{});
}

}  // namespace pk::opencl
