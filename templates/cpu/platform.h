// What every CPU kernel starts from.
#pragma once
#include <omp.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define KERNELGEN_INLINE inline __attribute__((always_inline))
#define KERNELGEN_HOST_INLINE KERNELGEN_INLINE
#include "common/base.h"

namespace kernelgen {

inline const char* status_text(int) { return "unknown error"; }

KERNELGEN_INLINE bool claim(int64_t* word, int64_t value) {
  return __sync_bool_compare_and_swap(word, 0, value);
}

KERNELGEN_INLINE void add_atomically(int64_t* word, int64_t value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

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

// Into the L2 cache, which has room for many rows. The address need not be valid.
KERNELGEN_INLINE void prefetch(const void* address, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t line = start & ~uintptr_t(63); line < start + bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    asm volatile("");  // or g++ drops a caller that does nothing else, as having no effect
  }
}

// Runs `body(task)` for each task, on torch's own OpenMP threads if there is enough work.
template <class Body>
inline void parallel_for(int64_t tasks, bool worth_threads, const Body& body) {
  if (worth_threads && tasks > 1) {
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < tasks; ++task) body(task);
  } else {
    for (int64_t task = 0; task < tasks; ++task) body(task);
  }
}

}  // namespace kernelgen
