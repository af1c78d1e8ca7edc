// Stacks, and switching between them.
#pragma once
#include <sys/mman.h>

#include <cstddef>
#include <new>

#if defined(__SANITIZE_ADDRESS__)
#define PK_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define PK_SANITIZED
#endif
#endif

#if defined(PK_SANITIZED)
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

// swapcontext makes a system call for the signal mask, which costs far more than the switch itself.
#if defined(__x86_64__) && defined(__ELF__) && !defined(PK_PORTABLE_FIBERS)
#define PK_OWN_SWITCH
extern "C" __attribute__((visibility("hidden"))) void pk_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl pk_switch_stacks
  .hidden pk_switch_stacks
  .type pk_switch_stacks, @function
pk_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace pk::host {

// A fiber that was never started stands for the system thread that switches away from it.
class Fiber {
 public:
  static constexpr std::size_t stack_bytes = 512 << 10, guard_bytes = 64 << 10;

  Fiber() = default;
  Fiber(const Fiber&) = delete;
  ~Fiber() {
    if (!mapping_) return;
    forget_frames();
    munmap(mapping_, guard_bytes + stack_bytes);
  }

  // `body` must call entered() first, and never return. `stagger` keeps stacks off each other's cache sets.
  void start(void (*body)(), int stagger) {
    if (!mapping_) map_stack();
    forget_frames();
    bottom_ = mapping_ + guard_bytes;
    size_ = stack_bytes - stagger % 64 * 320;
#if defined(PK_OWN_SWITCH)
    void** top = reinterpret_cast<void**>(mapping_ + guard_bytes + size_);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(body);
    context_ = top - 8;
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = mapping_ + guard_bytes;
    context_.uc_stack.ss_size = size_;
    context_.uc_link = nullptr;
    makecontext(&context_, body, 0);
#endif
  }

  void switch_to(Fiber& next) {
#if defined(PK_SANITIZED)
    previous_ = this;
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
#if defined(PK_OWN_SWITCH)
    pk_switch_stacks(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
    entered();
  }

  void entered() {
#if defined(PK_SANITIZED)
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  void map_stack() {
    void* mapping = mmap(nullptr, guard_bytes + stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mapping_ = static_cast<char*>(mapping);
    mprotect(mapping_, guard_bytes, PROT_NONE);
  }

  // A fiber ends without returning, so its last frames are still marked.
  void forget_frames() {
#if defined(PK_SANITIZED)
    __asan_unpoison_memory_region(mapping_ + guard_bytes, stack_bytes);
#endif
  }

  char* mapping_ = nullptr;
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
#if defined(PK_OWN_SWITCH)
  void* context_ = nullptr;
#else
  ucontext_t context_;
#endif
#if defined(PK_SANITIZED)
  void* fake_stack_ = nullptr;
  static inline thread_local Fiber* previous_ = nullptr;
#endif
};

}  // namespace pk::host
