// Between floats and the elements of a pack. From sm_89 on, one instruction converts two Float8.
#pragma once
#include "simt/pack.h"
#include "common/float8.h"

namespace kernelgen {

template <class T, int kCount>
KERNELGEN_INLINE float element_of(const Pack<T, kCount>& pack, int index) {
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, Float8> && kCount > 1) {
    const uint16_t pair = bit_cast<Pack<uint16_t, kCount / 2>>(pack).elements[index / 2];
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return to_float(bit_cast<Pack<Half, 2>>(halves).elements[index % 2]);
  }
#endif
  return to_float(pack.elements[index]);
}

template <class T, int kCount>
KERNELGEN_INLINE Pack<T, kCount> pack_of(const float (&values)[kCount]) {
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, Float8>) {
    Pack<uint16_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs.elements[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    }
    return bit_cast<Pack<T, kCount>>(pairs);
  }
#endif
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack.elements[i] = from_float<T>(values[i]);
  return pack;
}

}  // namespace kernelgen
