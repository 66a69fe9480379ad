// What NVIDIA's GPUs do in one instruction, with the plain way for the others.
#pragma once
#include "simt/floats.h"

namespace kernelgen {

KERNELGEN_INLINE float quick_larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return larger(a, b);
#endif
}

// What would be subnormal may become 0.
KERNELGEN_INLINE float quick_exp2(float value) {
#if __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return exp2f(value);
#endif
}

}  // namespace kernelgen
