// A stack that can be left and resumed. ucontext would do, but its system calls cost 20 times more.
#pragma once
#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <sys/mman.h>

extern "C" void emulator_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden emulator_switch_stacks
  .globl emulator_switch_stacks
emulator_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

// A fiber that was never reset stands for the stack of the host thread.
class Fiber {
 public:
  // `entry` must call arrive() first, and never return.
  void reset(void (*entry)(), int index) {
    if (!bottom_) {
      void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
      mprotect(memory, kGuardBytes, PROT_NONE);
      bottom_ = memory;
      size_ = kBytes;
    }
    // Stagger the tops, or every stack would compete for the same cache sets.
    char* top = (char*)bottom_ + kBytes - index % 64 * 448;
    if (pointer_) ASAN_UNPOISON_MEMORY_REGION(pointer_, top - (char*)pointer_);
    void** slots = reinterpret_cast<void**>(top);
    slots[-1] = nullptr;
    slots[-2] = reinterpret_cast<void*>(entry);
    pointer_ = slots - 2 - kSavedRegisters;
  }

  void switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    previous_ = this;
    __sanitizer_start_switch_fiber(nullptr, next.bottom_, next.size_);
#endif
    emulator_switch_stacks(&pointer_, next.pointer_);
    arrive();
  }

  static void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  static constexpr size_t kBytes = 512 << 10, kGuardBytes = 4096;
  static constexpr int kSavedRegisters = 6;
  static inline Fiber* previous_;
  void* pointer_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
};

}  // namespace emulator
