// What every CPU kernel starts from.
#pragma once
#include <omp.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define KERNELGEN_INLINE inline __attribute__((always_inline))
#define KERNELGEN_HOST_INLINE KERNELGEN_INLINE
// For a function that holds a hot loop: it has the registers to itself, and calls nothing.
#define KERNELGEN_LOOP __attribute__((noinline, flatten))
#include "common/base.h"

namespace kernelgen {

using Stream = void*;

inline const char* status_text(int) { return "unknown error"; }

KERNELGEN_INLINE bool claim(int64_t* word, int64_t value) {
  return __sync_bool_compare_and_swap(word, 0, value);
}

KERNELGEN_INLINE void add_atomically(int64_t* word, int64_t value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

// These two return what the word held.
KERNELGEN_INLINE int64_t fetch_and_add(int64_t* word, int64_t value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

KERNELGEN_INLINE int64_t compare_and_swap(int64_t* word, int64_t expected, int64_t value) {
  return __sync_val_compare_and_swap(word, expected, value);
}

KERNELGEN_INLINE int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }

#if defined(__F16C__)
KERNELGEN_INLINE float to_float(Half value) { return _cvtsh_ss(value.bits); }
KERNELGEN_INLINE Half to_half(float value) { return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)}; }
#else
#if defined(__aarch64__)
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif
KERNELGEN_INLINE float to_float(Half value) {
  NativeHalf native;
  __builtin_memcpy(&native, &value, sizeof native);
  return native;
}
KERNELGEN_INLINE Half to_half(float value) {
  const NativeHalf native = value;
  Half half;
  __builtin_memcpy(&half, &native, sizeof half);
  return half;
}
#endif

template <class T>
KERNELGEN_INLINE T from_float(float value) {
  if constexpr (std::is_same_v<T, Half>) return to_half(value);
  if constexpr (std::is_same_v<T, BFloat16>) return {uint16_t(bfloat16_bits<uint32_t>(value))};
  if constexpr (std::is_same_v<T, float>) return value;
}

// What requested memory is wanted for. An address that is requested need not be valid.
enum class Use { kRead, kWrite };

template <Use kUse = Use::kRead>
KERNELGEN_INLINE void prefetch_line(const void* address) {
  if constexpr (kUse == Use::kRead) {
    __builtin_prefetch(address, 0, 2);  // into the L2 cache, which has room for many rows
    asm volatile("");  // or g++ drops a caller that does nothing else, as having no effect
  } else {
#if defined(__AVX2__)
    asm volatile("prefetchw (%0)" : : "r"(address));  // takes the line from other cores' caches
#else
    __builtin_prefetch(address, 1);
#endif
  }
}

KERNELGEN_INLINE void prefetch(const void* address, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t line = start & ~uintptr_t(63); line < start + bytes; line += 64) {
    prefetch_line(reinterpret_cast<const void*>(line));
  }
}

// Runs `body(task)` for each task, on torch's own OpenMP threads if there is enough work. A thread
// starts on its own share of the tasks, so that from call to call it meets the data in its cache,
// and then helps with the others' shares.
template <class Body>
inline void parallel_for(int64_t tasks, bool worth_threads, const Body& body) {
  if (!worth_threads || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  constexpr int kMaxShares = 64;
  struct alignas(64) {
    int64_t next, stop;
  } shares[kMaxShares];
  const int count = minimum(omp_get_max_threads(), kMaxShares);
  for (int at = 0; at < count; ++at) shares[at] = {tasks * at / count, tasks * (at + 1) / count};
#pragma omp parallel
  for (int turn = 0; turn < count; ++turn) {
    auto& share = shares[(omp_get_thread_num() + turn) % count];
    while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.stop) {
      const int64_t task = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
      if (task < share.stop) body(task);
    }
  }
}

// Splits up a task that has turned out to be large. Threads that run out of tasks take its parts.
template <class Body>
inline void share_out(int parts, const Body& body) {
  if (!omp_in_parallel()) return parallel_for(parts, true, body);
#pragma omp taskloop grainsize(1) shared(body)
  for (int part = 0; part < parts; ++part) body(part);
}

}  // namespace kernelgen
