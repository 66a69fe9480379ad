// The adjacent columns of a row that one thread works on: four, unless a source asks for eight.
#pragma once
#include "simt/conversions.h"
#include "common/rounding.h"
#include "common/spec_math.h"

#ifndef KERNELGEN_LANES
#define KERNELGEN_LANES 4
#endif

namespace kernelgen {

constexpr int kLanes = KERNELGEN_LANES;

struct Floats {
  float lanes[kLanes];

  Floats() = default;
  KERNELGEN_INLINE Floats(float value) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) lanes[i] = value;
  }
  KERNELGEN_INLINE void operator+=(Floats other) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) lanes[i] += other.lanes[i];
  }
};

// `count` columns of a row, from `column` on. A `packed` span is whole, and aligned to its size.
struct Span {
  int column;
  int count;
  bool packed;
};

template <class Function>
KERNELGEN_INLINE Floats make_floats(Function lane) {
  Floats result;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = lane(i);
  return result;
}

template <bool kOnce = false, class T>
KERNELGEN_INLINE Floats load(const T* row, Span span) {
  if (!span.packed) {
    return make_floats(
        [&](int i) { return i < span.count ? to_float(row[span.column + i]) : 0.0f; });
  }
  const auto pack = read_pack<kLanes, kOnce>(row + span.column);
  return make_floats([&](int i) { return element_of(pack, i); });
}

template <bool kOnce = false, class T>
KERNELGEN_INLINE void store(T* row, Span span, Floats value) {
  const Pack<T, kLanes> pack = pack_of<T>(value.lanes);
  if (span.packed) return write_pack<kOnce>(row + span.column, pack);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (i < span.count) row[span.column + i] = pack.elements[i];
  }
}

template <class T>
KERNELGEN_INLINE Floats load_once(const T* row, Span span) {
  return load<true>(row, span);
}

template <class T>
KERNELGEN_INLINE void store_once(T* row, Span span, Floats value) {
  store<true>(row, span, value);
}

// Zero in the lanes past the end of the span.
KERNELGEN_INLINE Floats keep(Floats value, Span span) {
  return make_floats([&](int i) { return i < span.count ? value.lanes[i] : 0.0f; });
}

// Zero in the lanes whose tag is not `tag`.
KERNELGEN_INLINE Floats keep_matching(Floats value, const int32_t* tags, int32_t tag, Span span) {
  return make_floats([&](int i) {
    return i < span.count && tags[span.column + i] == tag ? value.lanes[i] : 0.0f;
  });
}

// Joins neighbours, then neighbouring pairs, and so on.
template <int kCount = kLanes, int kFirst = 0, class Join>
KERNELGEN_INLINE float join_lanes(Floats value, Join join) {
  if constexpr (kCount == 1) {
    return value.lanes[kFirst];
  } else {
    constexpr int kHalf = kCount / 2;
    const float low = join_lanes<kHalf, kFirst>(value, join);
    return join(low, join_lanes<kHalf, kFirst + kHalf>(value, join));
  }
}

KERNELGEN_INLINE float sum_lanes(Floats value) {
  return join_lanes(value, [](float a, float b) { return a + b; });
}

// Each lane of `largest` within the span becomes the `larger` of itself and `value`'s.
KERNELGEN_INLINE void raise_to(Floats& largest, Floats value, Span span) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (i < span.count) largest.lanes[i] = larger(largest.lanes[i], value.lanes[i]);
  }
}

KERNELGEN_INLINE float max_lanes(Floats value) {
  return join_lanes(value, [](float a, float b) { return larger(a, b); });
}

// Like `group_sum`.
KERNELGEN_INLINE float group_max(float value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = larger(value, shuffle_xor(value, distance, lanes));
  }
  return value;
}

KERNELGEN_INLINE Floats column_numbers(Span span) {
  return make_floats([&](int i) { return float(span.column + i); });
}

template <class T>
KERNELGEN_INLINE Floats round_lanes_at_random(Floats value, uint32_t counter) {
  return make_floats([&](int i) { return round_at_random<T>(value.lanes[i], counter + i); });
}

#define KERNELGEN_UNARY(name, expression)                                        \
  KERNELGEN_INLINE Floats name(Floats x) {                                       \
    return make_floats([&](int i) { const float a = x.lanes[i]; return expression; }); \
  }
#define KERNELGEN_BINARY(name, expression)                                       \
  KERNELGEN_INLINE Floats name(Floats x, Floats y) {                             \
    return make_floats([&](int i) {                                              \
      const float a = x.lanes[i], b = y.lanes[i];                                \
      return expression;                                                         \
    });                                                                          \
  }
KERNELGEN_UNARY(operator-, -a)
KERNELGEN_UNARY(negate, a == 0)
KERNELGEN_UNARY(magnitude, fabsf(a))
KERNELGEN_UNARY(square_root, sqrtf(a))
KERNELGEN_UNARY(exponential, expf(a))
KERNELGEN_UNARY(logarithm, logf(a))
KERNELGEN_UNARY(round_down, floorf(a))
KERNELGEN_UNARY(round_to_even, rintf(a))
KERNELGEN_BINARY(operator+, a + b)
KERNELGEN_BINARY(operator-, a - b)
KERNELGEN_BINARY(operator*, a * b)
KERNELGEN_BINARY(operator/, a / b)
KERNELGEN_BINARY(less, a < b)
KERNELGEN_BINARY(less_equal, a <= b)
KERNELGEN_BINARY(equal, a == b)
KERNELGEN_BINARY(not_equal, a != b)
KERNELGEN_BINARY(both, a != 0 && b != 0)
KERNELGEN_BINARY(either, a != 0 || b != 0)
KERNELGEN_BINARY(minimum, minimum(a, b))
KERNELGEN_BINARY(maximum, maximum(a, b))
KERNELGEN_BINARY(power, powf(a, b))
KERNELGEN_BINARY(floor_divide, floor_divide(a, b))
KERNELGEN_BINARY(floor_remainder, floor_remainder(a, b))
#undef KERNELGEN_UNARY
#undef KERNELGEN_BINARY

KERNELGEN_INLINE Floats where(Floats condition, Floats a, Floats b) {
  return make_floats([&](int i) {
    const float if_true = a.lanes[i], if_false = b.lanes[i];  // a choice of addresses needs a stack
    return condition.lanes[i] != 0 ? if_true : if_false;
  });
}

}  // namespace kernelgen
