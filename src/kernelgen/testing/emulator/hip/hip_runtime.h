// Stands in for HIP's header, so that a host compiler builds kernels that scheduler.h can run.
#pragma once
#include <utility>

#include "../intrinsics.h"
#include "../scheduler.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// The scheduler poisons thread-local variables before each block; ASan guards only static ones.
#ifdef __SANITIZE_ADDRESS__
#define __shared__ static
#else
#define __shared__ thread_local
#endif
#define HIP_DYNAMIC_SHARED(type, name) type* name = static_cast<type*>(emulator::dynamic_shared());

constexpr int warpSize = KERNELGEN_WAVE_LANES;

#define EMULATOR_CALLER emulator::Place place = {__builtin_FILE(), __builtin_LINE()}

inline void __syncthreads(EMULATOR_CALLER) { emulator::count_in_block(false, place); }
inline int __syncthreads_count(int vote, EMULATOR_CALLER) {
  return emulator::count_in_block(vote, place);
}
inline int __syncthreads_or(int vote, EMULATOR_CALLER) { return !!__syncthreads_count(vote, place); }
inline int __syncthreads_and(int vote, EMULATOR_CALLER) { return !__syncthreads_count(!vote, place); }

// Lanes never move in step here, as under CUDA, so this takes `lanes` from the group_sync() it is in.
#define __builtin_amdgcn_wave_barrier() emulator::vote(false, lanes, {__FILE__, __LINE__})
#define __builtin_amdgcn_fence(order, scope)
inline void __threadfence_block() {}
inline void __threadfence() {}
inline void __threadfence_system() {}

template <class T>
T __shfl(T value, int lane, int lanes = warpSize, EMULATOR_CALLER) {
  static_assert(__is_class(T) == false && sizeof(T) <= 8, "only numbers can be shuffled");
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane, lanes, place);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

namespace emulator {

// A lane whose source lies outside its group keeps its own value.
template <class T, class Source>
T shuffle_from(T value, int lanes, Place place, Source source) {
  const int own = lane() & (lanes - 1), other = source(own);
  return __shfl(value, other >= 0 && other < lanes ? other : own, lanes, place);
}

}  // namespace emulator

template <class T>
T __shfl_xor(T value, int distance, int lanes = warpSize, EMULATOR_CALLER) {
  return emulator::shuffle_from(value, lanes, place, [=](int own) { return own ^ distance; });
}

template <class T>
T __shfl_up(T value, int distance, int lanes = warpSize, EMULATOR_CALLER) {
  return emulator::shuffle_from(value, lanes, place, [=](int own) { return own - distance; });
}

template <class T>
T __shfl_down(T value, int distance, int lanes = warpSize, EMULATOR_CALLER) {
  return emulator::shuffle_from(value, lanes, place, [=](int own) { return own + distance; });
}

inline unsigned long long __ballot(int vote, EMULATOR_CALLER) {
  return emulator::vote(vote, warpSize, place);
}
inline int __any(int vote, EMULATOR_CALLER) { return __ballot(vote, place) != 0; }
inline int __all(int vote, EMULATOR_CALLER) { return __ballot(!vote, place) == 0; }
inline unsigned __lane_id() { return emulator::lane(); }

using hipStream_t = struct Queue*;
enum hipError_t : int { hipSuccess };
enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount = emulator::kProcessors,
  hipDeviceAttributeMaxSharedMemoryPerBlock = emulator::kMaxSharedBytes,
};

inline hipError_t hipGetLastError() { return hipError_t(emulator::take_status()); }
inline const char* hipGetErrorString(hipError_t status) { return emulator::status_text(status); }

inline hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}

inline hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  *value = attribute;
  return hipSuccess;
}

template <class Kernel, class... Arguments>
void hipLaunchKernelGGL(Kernel kernel, dim3 blocks, dim3 threads, size_t shared_bytes, hipStream_t,
                        Arguments... arguments) {
  static thread_local char shared_variable;
  auto body = [&] { kernel(arguments...); };
  const auto call = [](void* closure) { (*static_cast<decltype(body)*>(closure))(); };
  emulator::run({blocks, threads, shared_bytes, warpSize, &shared_variable, call, &body});
}

namespace emulator {

template <class... Parameters, size_t... kPositions>
void call(void (*kernel)(Parameters...), void** pointers, std::index_sequence<kPositions...>) {
  kernel(*static_cast<Parameters*>(pointers[kPositions])...);
}

template <class... Parameters>
hipError_t launch_kernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, void** pointers,
                         size_t shared_bytes, hipStream_t stream) {
  const auto body = [=] { call(kernel, pointers, std::index_sequence_for<Parameters...>()); };
  hipLaunchKernelGGL(body, blocks, threads, shared_bytes, stream);
  return hipGetLastError();
}

}  // namespace emulator

// An address alone has no parameter types, so this takes `kernel` from the launch() that it is in.
#define hipLaunchKernel(function, ...) emulator::launch_kernel(kernel, __VA_ARGS__)
