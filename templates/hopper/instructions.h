// The instructions of a Hopper GPU that the delta rule uses, each under a name.
//
// A warp holds a 16 x 16 matrix as four 8 x 8 quarters, column by column. Of each quarter, a lane
// has two adjacent elements: those in row `lane / 4` from column `lane % 4 * 2` on.
#pragma once
#include "simt/platform.h"

namespace kernelgen {

struct Block {
  float at[8];
};

template <class T>
struct Packed {
  uint32_t quarters[4];
};

using SharedAddress = uint32_t;

KERNELGEN_INLINE SharedAddress shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class T>
KERNELGEN_INLINE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

KERNELGEN_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KERNELGEN_INLINE uint32_t transpose_quarter(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Lane i gives the address of row i % 8 of quarter i / 8. `kFlip` transposes each quarter.
template <bool kFlip>
KERNELGEN_INLINE void load_quarters(uint32_t (&q)[4], SharedAddress row) {
#define KERNELGEN_LOAD(option)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3]) : "r"(row) : "memory")
  if constexpr (kFlip) KERNELGEN_LOAD(".trans");
  if constexpr (!kFlip) KERNELGEN_LOAD("");
#undef KERNELGEN_LOAD
}

template <bool kFlip>
KERNELGEN_INLINE void store_quarters(const uint32_t (&q)[4], SharedAddress row) {
#define KERNELGEN_STORE(option)                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" option ".shared.b16 [%4], {%0, %1, %2, %3};" \
               :: "r"(q[0]), "r"(q[1]), "r"(q[2]), "r"(q[3]), "r"(row) : "memory")
  if constexpr (kFlip) KERNELGEN_STORE(".trans");
  if constexpr (!kFlip) KERNELGEN_STORE("");
#undef KERNELGEN_STORE
}

// Adds `a` times the transpose of 8 rows, given as two quarters, to the 16 x 8 matrix `sum`.
template <class T>
KERNELGEN_INLINE void multiply_half(float* sum, Packed<T> a, uint32_t left, uint32_t right) {
#define KERNELGEN_MULTIPLY(type)                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                          \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                \
      : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]),       \
        "r"(left), "r"(right))
  if constexpr (std::is_same_v<T, Half>) KERNELGEN_MULTIPLY("f16");
  if constexpr (std::is_same_v<T, BFloat16>) KERNELGEN_MULTIPLY("bf16");
#undef KERNELGEN_MULTIPLY
}

// Starts to copy 16 bytes, or to write 16 zeros.
KERNELGEN_INLINE void start_copy(SharedAddress destination, const void* source, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(destination), "l"(source), "r"(is_present ? 16 : 0) : "memory");
}

KERNELGEN_INLINE void close_copy_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the last `kPending`.
template <int kPending>
KERNELGEN_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(kPending) : "memory");
}

KERNELGEN_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

// Barrier `id` opens once `threads` have come to it. Those that only signal do not wait.
KERNELGEN_INLINE void signal_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

KERNELGEN_INLINE void wait_at_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across this point.
template <int kBlocks>
KERNELGEN_INLINE void pin(Block (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i) asm volatile("" : "+f"(blocks[i / 8].at[i % 8])::"memory");
}

template <class T, int kBlocks>
KERNELGEN_INLINE void pin(Packed<T> (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) asm volatile("" : "+r"(blocks[i / 4].quarters[i % 4]));
}

// Four warps can multiply together, in the background, when the target is sm_90a.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define KERNELGEN_GROUP_PRODUCTS

// Lets group products see what this thread has written to shared memory.
KERNELGEN_INLINE void publish_to_groups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <class... Registers>
KERNELGEN_INLINE void open_product_batch(Registers&... operands) {
  (pin(operands), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

KERNELGEN_INLINE void close_product_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending, int kBlocks>
KERNELGEN_INLINE void wait_for_products(Block (&sums)[kBlocks]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kPending) : "memory");
  pin(sums);
}

// Starts `sums (+)= a B^T`, where B is 16 * kBlocks rows and 16 columns of a swizzled tile. With
// `kFlip`, B^T is 16 of its rows.
template <int kBlocks, bool kAdd, bool kFlip, class T>
KERNELGEN_INLINE void start_group_product(Block* sums, Packed<T> a, SharedAddress corner) {
  // The high word says: 1,024 bytes from one 8 rows to the next, and a swizzle of 128 bytes.
  // The low word has the address, and a second stride, which a tile this narrow never needs.
  const uint32_t low = (kFlip ? 0x400000 : 0x10000) + corner / 16;
  const uint64_t descriptor = uint64_t(0x40000040) << 32 | low;
#define KERNELGEN_SUMS(b)                                                          \
  "+f"(sums[b].at[0]), "+f"(sums[b].at[1]), "+f"(sums[b].at[2]), "+f"(sums[b].at[3]), \
  "+f"(sums[b].at[4]), "+f"(sums[b].at[5]), "+f"(sums[b].at[6]), "+f"(sums[b].at[7])
#define KERNELGEN_FACTORS                                                          \
  "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]),  \
  "l"(descriptor), "n"(int(kAdd)), "n"(int(kFlip))
#define KERNELGEN_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KERNELGEN_PRODUCT(type)                                                              \
  if constexpr (kBlocks == 2) {                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                 \
                 " {" KERNELGEN_FIRST_16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;"     \
                 : KERNELGEN_SUMS(0), KERNELGEN_SUMS(1) : KERNELGEN_FACTORS);                \
  } else {                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                 \
                 " {" KERNELGEN_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, "   \
                 "%25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, %37, "      \
                 "1, 1, %38;"                                                                \
                 : KERNELGEN_SUMS(0), KERNELGEN_SUMS(1), KERNELGEN_SUMS(2), KERNELGEN_SUMS(3) \
                 : KERNELGEN_FACTORS);                                                       \
  }
  static_assert(kBlocks == 2 || kBlocks == 4);
  if constexpr (std::is_same_v<T, Half>) { KERNELGEN_PRODUCT("f16") }
  if constexpr (std::is_same_v<T, BFloat16>) { KERNELGEN_PRODUCT("bf16") }
#undef KERNELGEN_SUMS
#undef KERNELGEN_FACTORS
#undef KERNELGEN_FIRST_16
#undef KERNELGEN_PRODUCT
}
#endif

inline int multiprocessor_count() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

// Aligned as the swizzle needs.
KERNELGEN_INLINE void* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

}  // namespace kernelgen
