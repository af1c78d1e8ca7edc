// Entry points.
#pragma once
#include "pk/manifest.h"

// Declares a struct's fields, so that Python can pass them by name.
#define PK_FIELDS(...) \
  __VA_ARGS__          \
  static constexpr const char* pk_fields() { return " " #__VA_ARGS__; }

// Defines the kernel `name`. Its body sees `const Args& args` and `Shared& shared`; Python passes one argument
// for each field of Args. `threads` is the largest and the default block size; registers are budgeted so that
// `resident_blocks` blocks fit on one multiprocessor.
#define PK_KERNEL(name, Args, Shared, threads, resident_blocks)                    \
  PK_DEVICE void pk_body_##name(const Args& args, Shared& shared);                 \
  PK_KERNEL_CALLING(name, pk_body_##name, Args, Shared, threads, resident_blocks)  \
  PK_DEVICE void pk_body_##name([[maybe_unused]] const Args& args, [[maybe_unused]] Shared& shared)

// The same for a body that exists. Compilers optimise a kernel again for each function that wraps it.
#define PK_KERNEL_CALLING(name, body, Args, Shared, threads, resident_blocks)                           \
  static_assert(sizeof(Shared) <= pk::shared_limit, #name " needs more shared memory than there is");   \
  constexpr pk::detail::Bounds pk_bounds_##name(int) {                                                  \
    return {threads, resident_blocks, pk::detail::bytes_of<Shared>, 1, pk::detail::starts_early<Args>}; \
  }                                                                                                     \
  PK_ENTRY(name, body, Args, Shared, threads, resident_blocks)

// Appended to every source by the dispatcher. A kernel with a plain parameter list gets the default bounds.
#define PK_MANIFEST(name)                                                \
  constexpr pk::detail::Bounds pk_bounds_##name(long) { return {}; }     \
  PK_EXPORT(name, pk::detail::manifest(static_cast<decltype(name)*>(nullptr), pk_bounds_##name(0)))

namespace pk {

struct NoShared {};

// A kernel whose Args set pk_starts_early may start while the one before it still runs.
// Each of its threads calls this before it touches a tensor. In any other kernel it does nothing.
PK_DEVICE void await_earlier_kernels() {
#if defined(PK_HAS_EARLY_LAUNCH)
  detail::await_earlier_kernels();
#endif
}

namespace detail {

template <class Shared> constexpr int bytes_of = is_same<Shared, NoShared> ? 0 : sizeof(Shared);

template <class Args, class = void> constexpr bool starts_early = false;
template <class Args> constexpr bool starts_early<Args, decltype(void(Args::pk_starts_early))> = Args::pk_starts_early;

}  // namespace detail
}  // namespace pk
