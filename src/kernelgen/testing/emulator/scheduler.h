// Runs GPU threads on the host, one block at a time and one thread at a time. A thread runs until
// it must wait for others, and the runnable thread of the highest priority always goes next. So
// some threads get as far ahead as the source lets them, which is what exposes a missing barrier.
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 64 << 10;
constexpr int kProcessors = 4;

struct Place {
  const char* file;
  int line;
};

struct Launch {
  dim3 blocks, threads;
  size_t shared_bytes;
  int wave_lanes;
  const void* shared_variable;  // any one of the kernel's library
  void (*body)(void*);
  void* closure;
};

void run(const Launch& launch);
int take_status();
const char* status_text(int status);

void* dynamic_shared();
int lane();

// Each waits for those threads of a group, or of the block, that have not returned.
uint64_t exchange(uint64_t value, int source_lane, int lanes, Place place);
uint64_t vote(bool is_for, int lanes, Place place);
int count_in_block(bool is_counted, Place place);

// False for the one barrier that a mutation test has deleted.
bool keeps_barrier(uint32_t barrier);

}  // namespace emulator

extern "C" {
void emulator_set_order(int order, uint32_t seed);
void emulator_delete_barrier(uint32_t barrier);
}

#pragma GCC visibility pop
