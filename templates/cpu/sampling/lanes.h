// The vector operations that sampling needs.
#pragma once
#include "cpu/floats.h"
#include "common/sampling/measures.h"

namespace kernelgen {

// A bit for each lane in which a comparison held.
KERNELGEN_INLINE uint32_t lanes_where(Ints holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(holds));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= holds[lane] & 1 << lane;
  return bits;
#endif
}

// 1 in each lane whose bit is set, and 0 in the others.
KERNELGEN_INLINE Floats bits_as_floats(uint32_t bits) {
  return truth((int32_t(bits) & (1 << lane_numbers())) != 0);
}

KERNELGEN_INLINE float greatest_lane(Vector values) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(values);
#else
  float greatest = values[0];
#pragma GCC unroll 8
  for (int lane = 1; lane < kLanes; ++lane) greatest = maximum(greatest, values[lane]);
  return greatest;
#endif
}

// 2 to a power that is not positive, within two units in the last place. Subnormals become 0.
KERNELGEN_INLINE Vector two_to_the(Vector power) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vector rounded = power + kRounder;
  const Vector x = (power - (rounded - kRounder)) * float(M_LN2);
  const Vector tail = 1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f)));
  const Vector series = 1 + x * (1 + x * (0.5f + x * tail));
  return power >= -126 ? Vector(Bits(series) + (Bits(rounded) << 23)) : Vector{};
}

KERNELGEN_INLINE Vector weigh(const Weights& weights, Vector values) {
  return weights.logits ? two_to_the((values - weights.top) * weights.scale)
                        : values * weights.scale;
}

template <class AnyRow>
KERNELGEN_INLINE Vector processed(const AnyRow& row, Floats values, Span span) {
  if constexpr (AnyRow::kIsProcessed) {
    values = row.process(values, span);
    if (const auto marked = row.marked(span)) row.patch(values, marked);
  }
  return values.lanes;
}

// Calls `body(values, token)` for each vector of a tile. Lanes past the row's end hold nothing.
template <class AnyRow, class Body>
KERNELGEN_INLINE void for_each_vector(const AnyRow& row, int tile, const Body& body) {
  const Row<typename AnyRow::Value>& raw = row;
  const int end = row.end_of(tile);
  int token = row.start_of(tile);
  for (; row.stride == 1 && token + kLanes <= end; token += kLanes) {
    const Span span = {token, kLanes};
    body(processed(row, load(row.values, span), span), token);
  }
  for (; token < end; token += kLanes) {
    const Span span = {token, minimum(kLanes, end - token)};
    Vector values = {};
    for (int lane = 0; lane < span.count; ++lane) values[lane] = raw[token + lane];
    values = processed(row, values, span);
    body(lane_numbers() < span.count ? values : Floats(row.nothing).lanes, token);
  }
}

}  // namespace kernelgen
