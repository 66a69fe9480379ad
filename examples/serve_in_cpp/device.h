// All that differs between backends: which headers declare the kernels, and where memory lives.
#pragma once
#include <cstring>
#include <new>
#include <stdexcept>
#include <vector>

#if defined(ON_cuda)
#include <cuda_runtime_api.h>

#include "cuda/quantized/lookup_keyed_int8_to_fp32.h"
#include "cuda/sampling/sampler_fp32.h"
namespace backend = kernelgen::cuda;
#define GPU(name) cuda##name
#elif defined(ON_hip)
#include <hip/hip_runtime_api.h>

#include "hip/quantized/lookup_keyed_int8_to_fp32.h"
#include "hip/sampling/sampler_fp32.h"
namespace backend = kernelgen::hip;
#define GPU(name) hip##name
#else
#include "cpu/quantized/lookup_keyed_int8_to_fp32.h"
#include "cpu/sampling/sampler_fp32.h"
namespace backend = kernelgen::cpu;
#endif

#ifdef GPU
inline void check(GPU(Error_t) error) {
  if (error != GPU(Success)) throw std::runtime_error(GPU(GetErrorString)(error));
}

inline void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(GPU(Malloc)(&memory, bytes));
  return memory;
}

inline void release(void* memory) { (void)GPU(Free)(memory); }

// It waits for the kernels on the default stream.
inline void copy(void* to, const void* from, size_t bytes) {
  check(GPU(Memcpy)(to, from, bytes, GPU(MemcpyDefault)));
}
#else
inline void* allocate(size_t bytes) { return operator new(bytes, std::align_val_t(256)); }
inline void release(void* memory) { operator delete(memory, std::align_val_t(256)); }
inline void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

// An array on the device.
template <class T>
class Array {
 public:
  explicit Array(size_t size) : data(static_cast<T*>(allocate(size * sizeof(T)))), size(size) {}
  explicit Array(const std::vector<T>& values) : Array(values.size()) {
    if (size) copy(data, values.data(), size * sizeof(T));
  }
  Array(const Array&) = delete;
  ~Array() { release(data); }

  std::vector<T> read() const {
    std::vector<T> values(size);
    if (size) copy(values.data(), data, size * sizeof(T));
    return values;
  }

  T* const data;
  const size_t size;
};
