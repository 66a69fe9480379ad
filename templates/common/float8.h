// The type e4m3, which has no infinities. Include a platform header first.
#pragma once
#include "common/base.h"

namespace kernelgen {

struct Float8 {
  uint8_t bits;
};

// The bits of the nearest Float8, or of the largest. Works on scalars and on vectors.
template <class Bits, class Number>
KERNELGEN_INLINE Bits float8_bits(Number value) {
  constexpr float kRounder = 0x1p14f;  // its last place is the smallest Float8
  const Bits bits = bit_cast<Bits>(value), size = bits & 0x7fffffffu, none = {};
  const Number magnitude = bit_cast<Number>(size);
  const Bits normal = ((size + 0x7ffffu + ((size >> 20) & 1u)) >> 20) - (120u << 3);
  const Bits subnormal = bit_cast<Bits>(magnitude + kRounder) & 0xfu;
  const Bits finite = magnitude < 0x1p-6f ? subnormal : magnitude < 448 ? normal : none + 0x7eu;
  return (value == value ? finite : none + 0x7fu) | ((bits >> 24) & 0x80u);
}

// A Half has one more bit of exponent, so the same bits there stand for a number this much smaller.
constexpr float kFloat8Scale = 256;

// The bits of that Half. Works on scalars and on vectors.
template <class Bits>
KERNELGEN_INLINE Bits scaled_half_bits(Bits code) {
  const Bits size = (code & 0x7f) << 7;
  return (code & 0x80) << 8 | ((size + 0x80) & 0x4000) | size;  // only NaN's sum carries that far
}

KERNELGEN_INLINE float to_float(Float8 value) {
  return to_float(Half{uint16_t(scaled_half_bits<uint32_t>(value.bits))}) * kFloat8Scale;
}

template <>
KERNELGEN_INLINE Float8 from_float<Float8>(float value) {
  return {uint8_t(float8_bits<uint32_t>(value))};
}

}  // namespace kernelgen
