// What a search compares and adds up. Sums are integers, so their order does not matter.
#pragma once
#include "common/sampling/batch.h"

namespace kernelgen {

using Amount = uint64_t;

// Numbers the floats in increasing order. Both zeros get one rank.
KERNELGEN_INLINE uint32_t rank_of(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return bits >> 31 ? -bits : bits + 0x80000000u;
}

KERNELGEN_INLINE float value_at(uint32_t rank) {
  return bit_cast<float>(rank >> 31 ? rank - 0x80000000u : -rank);
}

KERNELGEN_INLINE float next_above(float value) { return value_at(rank_of(value) + 1); }

// Probabilities up to a factor, which brings the weight of `top` near 1.
struct Weights {
  bool logits;
  float top, scale;

  KERNELGEN_INLINE static Weights under(const Rule& rule) {
    return {rule.logits, 0, minimum(float(M_LOG2E) / fabsf(rule.temperature), FLT_MAX)};
  }

  // Probabilities are scaled by a power of two, which rounds nothing.
  KERNELGEN_INLINE Weights below(float top) const {
    if (logits) return {true, maximum(top, -FLT_MAX), scale};
    return {false, top, bit_cast<float>(0x7f000000u - (bit_cast<uint32_t>(top) & 0x7f800000u))};
  }

  KERNELGEN_INLINE float operator()(float value) const {
    return logits ? exp2f((value - top) * scale) : value * scale;
  }
};

struct Count {
  KERNELGEN_INLINE uint32_t operator()(float) const { return 1; }
};

struct Mass {
  Weights weights;
  float unit;

  KERNELGEN_INLINE Amount of_weight(float weight) const { return int64_t(weight * unit); }
  KERNELGEN_INLINE Amount operator()(float value) const { return of_weight(weights(value)); }
};

template <class Measure>
using SumOf = std::conditional_t<std::is_same_v<Measure, Count>, uint32_t, Amount>;

// At least 1 and at most `total`.
KERNELGEN_INLINE Amount share_of(Amount total, double fraction) {
  return maximum(minimum(Amount(ceil(fraction * total)), total), Amount(1));
}

// The ranks from `high` down to `low`, in equal bins.
struct Bins {
  static constexpr int kBits = 11, kMost = 1 << kBits;
  uint32_t low, high;
  int shift;

  KERNELGEN_INLINE static Bins between(uint32_t low, uint32_t high) {
    return {low, high, maximum(32 - kBits - __builtin_clz((high - low) | 1), 0)};
  }

  KERNELGEN_INLINE bool holds(uint32_t rank) const { return high - rank <= high - low; }
  KERNELGEN_INLINE int index_of(uint32_t rank) const { return (high - rank) >> shift; }

  KERNELGEN_INLINE Bins inside(int index) const {
    const uint32_t top = high - (uint32_t(index) << shift);
    return between(top - minimum((1u << shift) - 1, top - low), top);
  }
};

// Where a running sum of amounts reaches its target. The index is negative if it never does.
struct Place {
  int index;
  Amount before, amount;
};

// A token with a score that is not negative. The greatest bid has the first of the best tokens.
using Bid = uint64_t;

KERNELGEN_INLINE Bid bid(float score, int token) {
  return Bid(bit_cast<uint32_t>(score) & 0x7fffffffu) << 32 | uint32_t(~token);
}

KERNELGEN_INLINE int token_of(Bid bid) { return ~uint32_t(bid); }

// Each token waits an exponential time, with its weight as the rate. The first to arrive is a fair
// draw, in whatever order the tokens are looked at.
struct Race {
  Weights weights;
  uint64_t key;

  KERNELGEN_INLINE Bid operator()(float value, int token) const {
    const float uniform = float(mix(key, token) | 1) * 0x1.fffffep-65f;
    return bid(weights(value) / -log1pf(-uniform), token);
  }
};

struct First {
  KERNELGEN_INLINE Bid operator()(float, int token) const { return bid(0, token); }
};

}  // namespace kernelgen
