// Small kernels, right and wrong, that show what the emulator computes and what it catches.
#include <hip/hip_runtime.h>

#define KERNEL(name, blocks, threads, shared_bytes)                                         \
  static void name##_kernel(int* out, int thread);                                          \
  extern "C" __attribute__((visibility("default"))) const char* name(int* out) {            \
    const auto kernel = [](int* out) { name##_kernel(out, threadIdx.x); };                  \
    hipLaunchKernelGGL(kernel, blocks, threads, shared_bytes, nullptr, out);                \
    return hipGetErrorString(hipGetLastError());                                            \
  }                                                                                         \
  static void name##_kernel(int* out, int thread)

KERNEL(shuffles, 1, 128, 0) {
  out[thread] = __shfl(thread, 11, 8);
  out[128 + thread] = __shfl_xor(thread, 5);
  out[256 + thread] = __shfl_up(thread, 3, 16);
  out[384 + thread] = __shfl_down(thread, 3);
}

KERNEL(votes, 1, 128, 0) {
  if (thread == 3) return;
  out[thread] = __popcll(__ballot(thread % 3 == 0));
  out[128 + thread] = __syncthreads_count(thread < 100);
}

KERNEL(turns, 2, 2, 0) { out[1 + atomicAdd(out, 1)] = 2 * blockIdx.x + thread; }

KERNEL(coordinates, dim3(2, 3, 2), dim3(4, 2, 3), 0) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  out[block * 24 + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + thread] += 1;
}

KERNEL(stale_shared, 2, 1, 4) {
  __shared__ int fixed;
  HIP_DYNAMIC_SHARED(int, sized)
  out[2 * blockIdx.x] = fixed;
  out[2 * blockIdx.x + 1] = sized[0];
  fixed = sized[0] = 7;
}

KERNEL(returned_source, 1, 2, 0) {
  if (thread == 0) out[0] = __shfl(5, 1);
}

KERNEL(divergent_barrier, 1, 128, 0) {
  if (thread < 64) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

KERNEL(deadlock, 1, 128, 0) {
  if (thread % 2) __shfl(0, 0);
  __syncthreads();
}

KERNEL(empty_grid, 0, 1, 0) {}
KERNEL(too_much_shared, 1, 1, 65537) {}

KERNEL(global_overrun, 1, 513, 0) { out[thread] = 1; }

KERNEL(shared_overrun, 1, 33, 0) {
  __shared__ int values[32];
  int* volatile unbounded = values;
  unbounded[thread] = 1;
}

KERNEL(misaligned, 1, 1, 0) { out[0] = reinterpret_cast<int4*>(out + 1)->x; }
