// Stochastic rounding. The templates work on scalars and on vectors.
#pragma once
#include "common/float8.h"

namespace kernelgen {

// Folds one more value into a seed, with SplitMix64's finalizer.
KERNELGEN_INLINE uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t x = seed + (value + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// One of the two values of type T around `value`, the nearer one being the likelier.
// `counter` is a well-mixed seed plus the column.
template <class T, class Real, class Bits>
KERNELGEN_INLINE Real round_at_random(Real value, Bits counter) {
  constexpr bool kHalf = std::is_same_v<T, Half>, kFloat8 = std::is_same_v<T, Float8>;
  constexpr int kDropped = kFloat8 ? 20 : kHalf ? 13 : 16;
  constexpr float kLeastNormal = kFloat8 ? 0x1p-6f : 0x1p-14f;
  Bits noise = counter * 0x9e3779b1u;
  noise = ((noise ^ (noise >> 15)) * 0x85ebca6bu) >> (32 - kDropped);
  if constexpr (!kHalf && !kFloat8) {  // bf16 has a float's exponents, and no carry reaches a sign
    const Bits cut = (bit_cast<Bits>(value) + noise) >> kDropped << kDropped;
    return value == value ? bit_cast<Real>(cut) : value;
  }

  const Bits sign = bit_cast<Bits>(value) & 0x80000000u;
  const Real size = bit_cast<Real>(bit_cast<Bits>(value) ^ sign);
  // Subnormals are spaced like the first normal numbers, so they are rounded up there.
  const Real lift = size < kLeastNormal ? Real{} + kLeastNormal : Real{};
  const Bits rounded = (bit_cast<Bits>(size + lift) + noise) >> kDropped << kDropped;
  const Real result = bit_cast<Real>(bit_cast<Bits>(bit_cast<Real>(rounded) - lift) | sign);
  return value == value ? result : value;
}

}  // namespace kernelgen
