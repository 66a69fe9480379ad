// The quickest forms of a row operator's functions. A kernel that reads two bytes for each element
// has time for only about twenty instructions.
#pragma once
#include "simt/instructions.h"
#include "common/rowwise/elements.h"

namespace kernelgen {

// The device's own functions are already quick.
template <class T>
KERNELGEN_INLINE T quick_exponential(T a) {
  return exponential(a);
}

template <class T>
KERNELGEN_INLINE T quick_logarithm(T a) {
  return logarithm(a);
}

// For a term of a sum that has a term of 1. Its error grows only as it shrinks.
KERNELGEN_INLINE float exponential_below_one(float power) {
  return quick_exp2(power * float(M_LOG2E));
}

// Within a unit in the last place. What would be subnormal may become 0.
KERNELGEN_INLINE float inverse_of_large(float a) {
#if __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
#else
  return 1 / a;
#endif
}

KERNELGEN_INLINE Floats inverse_of_large(Floats a) {
  return make_floats([&](int i) { return inverse_of_large(a.lanes[i]); });
}

// A row shares one inverse, and each product is corrected by its remainder, as a division's own
// is. The remainder would be lost near either end of fp32's range, so there it divides after all.
KERNELGEN_INLINE Floats operator/(Floats a, float b) {
  const float inverse = inverse_of_large(b), better = fmaf(fmaf(-b, inverse, 1), inverse, inverse);
  const Floats quotients = make_floats([&](int i) {
    const float product = a.lanes[i] * better;
    return fmaf(-fmaf(product, b, -a.lanes[i]), better, product);
  });
  const bool is_ordinary = fabsf(b) > 0x1p-40f && fabsf(b) < 0x1p40f;
  if (__builtin_expect(is_ordinary && fabsf(sum_lanes(quotients)) < INFINITY, true)) return quotients;
  return a / Floats(b);
}

// Two adjacent elements.
template <class T>
KERNELGEN_INLINE Pack<T, 2> narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  [[maybe_unused]] uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return bit_cast<Pack<T, 2>>(word);
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return bit_cast<Pack<T, 2>>(word);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    const int first = __float2int_rz(low), second = __float2int_rz(high);
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(second), "r"(first));
    return bit_cast<Pack<T, 2>>(uint16_t(word));
  }
#endif
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, Float8>) {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    return bit_cast<Pack<T, 2>>(bytes);
  }
#endif
  return {narrow<T>(low), narrow<T>(high)};
}

}  // namespace kernelgen
