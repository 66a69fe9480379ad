// Whole-vector forms of what the C library, or elements.h, does one lane at a time.
#pragma once
#include "cpu/floats.h"
#include "common/rowwise/elements.h"

namespace kernelgen {

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = float(M_LN2 - kLn2High);

// Within two units in the last place. What would be subnormal, and so slow, becomes 0.
KERNELGEN_INLINE Floats quick_exponential(Floats power) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLeast = -87.33f, kMost = 89;
  const Vector x = minimum(maximum(power, Floats(kLeast)), Floats(kMost)).lanes;
  const Vector rounded = x * float(M_LOG2E) + kRounder, whole = rounded - kRounder;
  const Vector r = x - whole * kLn2High - whole * kLn2Low;
  const Vector tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  const Vector series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)));
#if defined(__AVX512F__)
  const Vector scaled = _mm512_scalef_ps(series, whole);
#else
  const Ints exponent = Ints(rounded) - bit_cast<int32_t>(kRounder), half = exponent >> 1;
  const Vector scaled = series * Vector((half + 127) << 23) * Vector((exponent - half + 127) << 23);
#endif
  return power.lanes < kLeast ? Vector{} : scaled;
}

// Within three units in the last place.
KERNELGEN_INLINE Floats quick_logarithm(Floats value) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const Vector x = value.lanes;
  const Ints is_subnormal = x < 0x1p-126f;
  const Bits bits = Bits(is_subnormal ? x * 0x1p23f : x);
  const Ints exponent = Ints(bits - kRootOfHalf) >> 23;
  const Vector near_one = Vector(bits - (Bits(exponent) << 23));
  const Vector whole = __builtin_convertvector(exponent - (is_subnormal & 23), Vector);
  const Vector r = (near_one - 1) / (near_one + 1), s = r * r;
  const Vector series = r * (2 + s * (2 / 3.f + s * (2 / 5.f + s * (2 / 7.f + s * (2 / 9.f)))));
  const Vector found = whole * kLn2High + (whole * kLn2Low + series);
  const Vector of_the_rest = x == 0 ? Floats(-INFINITY).lanes : Floats(NAN).lanes;
  return x > 0 ? (x < INFINITY ? found : x) : of_the_rest;
}

KERNELGEN_INLINE float quick_exponential(float a) { return exponential(a); }
KERNELGEN_INLINE float quick_logarithm(float a) { return logarithm(a); }

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

KERNELGEN_INLINE void write(int8_t* row, Span span, Floats value) {
  const Floats number = value.lanes == value.lanes ? value.lanes : Vector{};
  const Vector bounded = minimum(maximum(number, Floats(-128.0f)), Floats(127.0f)).lanes;
  const Ints whole = __builtin_convertvector(bounded, Ints);
  write_lanes(row + span.column, span.count, __builtin_convertvector(whole, Bytes));
}

KERNELGEN_INLINE void write(Float8* row, Span span, Floats value) {
  const Bits bits = float8_bits<Bits>(value.lanes);
  write_lanes(row + span.column, span.count, __builtin_convertvector(bits, Bytes));
}

}  // namespace kernelgen
