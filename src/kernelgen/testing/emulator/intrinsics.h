// HIP's types and functions that involve one thread. Threads take turns, so all of it is atomic.
#pragma once
#include <math.h>
#include <stdint.h>

#define EMULATOR_VECTORS(name, T)                                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                     \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }             \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(char, signed char)
EMULATOR_VECTORS(uchar, unsigned char)
EMULATOR_VECTORS(short, short)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(longlong, long long)
EMULATOR_VECTORS(ulonglong, unsigned long long)
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)

#define EMULATOR_ATOMIC(name, T, replacement) \
  inline T name(T* address, T value) {        \
    const T old = *address;                   \
    *address = replacement;                   \
    return old;                               \
  }
// There are none for floats, whose sums would depend on the order of threads.
#define EMULATOR_INTEGER(T)                                    \
  inline T min(T a, T b) { return b < a ? b : a; }             \
  inline T max(T a, T b) { return a < b ? b : a; }             \
  EMULATOR_ATOMIC(atomicAdd, T, uint64_t(old) + value)         \
  EMULATOR_ATOMIC(atomicSub, T, uint64_t(old) - value)         \
  EMULATOR_ATOMIC(atomicMin, T, min(old, value))               \
  EMULATOR_ATOMIC(atomicMax, T, max(old, value))               \
  EMULATOR_ATOMIC(atomicAnd, T, old & value)                   \
  EMULATOR_ATOMIC(atomicOr, T, old | value)                    \
  EMULATOR_ATOMIC(atomicXor, T, old ^ value)                   \
  EMULATOR_ATOMIC(atomicExch, T, value)                        \
  inline T atomicCAS(T* address, T expected, T value) {        \
    return atomicExch(address, *address == expected ? value : *address); \
  }
EMULATOR_INTEGER(int)
EMULATOR_INTEGER(unsigned)
EMULATOR_INTEGER(long)
EMULATOR_INTEGER(unsigned long)
EMULATOR_INTEGER(long long)
EMULATOR_INTEGER(unsigned long long)
EMULATOR_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
EMULATOR_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(int64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(int64_t bits) { return __builtin_ffsll(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << shift % 32 >> 32;
}

inline unsigned __brev(unsigned bits) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (bits >> bit & 1) << (31 - bit);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __float2int_rn(float x) { return lrintf(x); }
inline unsigned __float2uint_rn(float x) { return llrintf(x); }
inline unsigned __float2uint_rz(float x) { return x; }
inline long long __float2ll_rn(float x) { return llrintf(x); }
inline unsigned long long __float2ull_rn(float x) { return rintf(x); }
inline unsigned long long __float2ull_rz(float x) { return x; }

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }

// The C library declares these names for itself.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
