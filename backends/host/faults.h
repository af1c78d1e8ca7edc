// Turns this thread's segmentation faults into a call, for as long as the object lives.
#pragma once
#include <signal.h>

#include <mutex>

namespace pk::host {

class FaultCatcher {
 public:
  // `on_fault` must not return.
  explicit FaultCatcher(void (*on_fault)()) : lock_(mutex) {
    struct sigaction action = {};
    action.sa_handler = handle, action.sa_flags = SA_NODEFER;
    on_fault_ = on_fault;
    sigaction(SIGSEGV, &action, &before_);
  }

  ~FaultCatcher() {
    sigaction(SIGSEGV, &before_, nullptr);
    on_fault_ = nullptr;
  }

  static inline std::mutex mutex;  // the process has one handler

 private:
  // Another thread's fault comes again on return, and then meets the handler that was there before.
  static void handle(int) { on_fault_ ? on_fault_() : void(sigaction(SIGSEGV, &before_, nullptr)); }

  static inline thread_local void (*on_fault_)() = nullptr;
  static inline struct sigaction before_;
  std::lock_guard<std::mutex> lock_;
};

}  // namespace pk::host
