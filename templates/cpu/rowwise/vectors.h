// Whole-vector forms of what the C library, or elements.h, does one lane at a time.
#pragma once
#include "cpu/floats.h"
#include "common/rowwise/elements.h"

namespace kernelgen {

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = float(M_LN2 - kLn2High);

// `b` where either is NaN.
KERNELGEN_INLINE Floats larger_number(Floats a, Floats b) {
#if defined(__AVX512F__)
  return Vector(_mm512_max_ps(a.lanes, b.lanes));
#elif defined(__AVX2__)
  return Vector(_mm256_max_ps(a.lanes, b.lanes));
#else
  return maximum(b, a);
#endif
}

KERNELGEN_INLINE Floats smaller_number(Floats a, Floats b) {
#if defined(__AVX512F__)
  return Vector(_mm512_min_ps(a.lanes, b.lanes));
#elif defined(__AVX2__)
  return Vector(_mm256_min_ps(a.lanes, b.lanes));
#else
  return minimum(b, a);
#endif
}

// A NaN may or may not come through.
KERNELGEN_INLINE float largest_number(Floats value) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(value.lanes);
#else
  return max_lanes(value);
#endif
}

// Whether in any lane `a >= b` is false, as it is for a NaN.
KERNELGEN_INLINE bool any_below(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_NGE_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a.lanes, b.lanes, _CMP_NGE_UQ));
#else
  const Ints is_at_least = a.lanes >= b.lanes;
  return !(is_at_least[0] & is_at_least[1] & is_at_least[2] & is_at_least[3]);
#endif
}

// Within three units in the last place. What is near subnormal, and so slow, becomes 0.
KERNELGEN_INLINE Floats quick_exponential(Floats power) {
  // Adding it leaves the nearest integer n in the low bits, as the exponent of 2^(n - 1).
  constexpr float kRounder = 0x1.8p23f + 126;
  // A minimax fit of 2 exp(r). At the least power the exponent's bits are 0, and so is the result.
  constexpr float kTerms[] = {1.9999994f, 0.999983013f, 0.333352745f, 0.0837959498f, 0.0165806115f};
  const Vector x = smaller_number(89.0f, larger_number(-87.4f, power)).lanes;
  const Vector rounded = x * float(M_LOG2E) + kRounder, whole = rounded - kRounder;
  const Vector r = x - whole * kLn2High - whole * kLn2Low;
  const Vector tail = kTerms[2] + r * (kTerms[3] + r * kTerms[4]);
  return (2 + r * (kTerms[0] + r * (kTerms[1] + r * tail))) * Vector(Bits(rounded) << 23);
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

KERNELGEN_INLINE Floats inverse_of_large(Floats a) { return 1 / a.lanes; }
KERNELGEN_INLINE float inverse_of_large(float a) { return 1 / a; }
KERNELGEN_INLINE float quick_exponential(float a) { return exponential(a); }
KERNELGEN_INLINE float quick_logarithm(float a) { return logarithm(a); }
KERNELGEN_INLINE float quick_larger(float a, float b) { return larger(a, b); }
KERNELGEN_INLINE float exponential_below_one(float a) { return exponential(a); }

#if defined(__AVX2__) && !defined(__AVX512F__)
// Rounding is most of a norm's work. Here a NaN becomes all ones, and a shuffle does the shift.
KERNELGEN_INLINE void write(BFloat16* row, Span span, Floats value) {
  const Bits bits = Bits(value.lanes), is_nan = Bits(value.lanes != value.lanes);
  const Bits rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) | is_nan;
  const __m256i high_halves = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  const __m256i picked = _mm256_shuffle_epi8(__m256i(rounded), high_halves);
  const __m128i halves = _mm256_castsi256_si128(_mm256_permute4x64_epi64(picked, 0b1000));
  write_lanes(row + span.column, span.count, Shorts(halves));
}
#endif

// Each lane holds an int8's value. Left to itself, g++ 12 narrows in many steps.
KERNELGEN_INLINE Bytes as_bytes(Ints whole) {
#if defined(__AVX512F__)
  return Bytes(_mm512_cvtepi32_epi8(__m512i(whole)));
#elif defined(__AVX2__)
  const __m128i high = _mm256_extracti128_si256(__m256i(whole), 1);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(whole)), high);
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(whole, Bytes);
#endif
}

KERNELGEN_INLINE void write(int8_t* row, Span span, Floats value) {
  const Floats number = value.lanes == value.lanes ? value.lanes : Vector{};
  const Vector bounded = smaller_number(larger_number(number, -128.0f), 127.0f).lanes;
  write_lanes(row + span.column, span.count, as_bytes(__builtin_convertvector(bounded, Ints)));
}

KERNELGEN_INLINE void write(Float8* row, Span span, Floats value) {
  const Ints bits = Ints(float8_bits<Bits>(value.lanes) << 24) >> 24;
  write_lanes(row + span.column, span.count, as_bytes(bits));
}

}  // namespace kernelgen
