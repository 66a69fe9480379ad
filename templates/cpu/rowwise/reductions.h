// A reduction `take`s each span. A team calls `settle` now and then, and once after the last.
#pragma once
#include "cpu/rowwise/vectors.h"
#include "common/rowwise/totals.h"

namespace kernelgen {

constexpr int kTurns = 4;

struct Piece : Span {
  int turn = 0;  // a constant, once its loop is unrolled
};

// Its lanes past the end of the span are -inf.
KERNELGEN_INLINE Vector padded(Floats value, Span span) {
  if (span.count == kLanes) return value.lanes;
  return lane_numbers() < span.count ? value.lanes : Floats(-INFINITY).lanes;
}

// Several sums take turns, so that no piece waits for the addition of the one before.
struct Sum {
  Floats recent[kTurns] = {};
  Floats settled = 0.0f;  // kept apart, or a long row's small terms would be rounded away

  KERNELGEN_INLINE void take(Floats value, Piece piece) { recent[piece.turn] += keep(value, piece); }
  KERNELGEN_INLINE void settle() {
    settled += (recent[0] + recent[1]) + (recent[2] + recent[3]);
    recent[0] = recent[1] = recent[2] = recent[3] = 0.0f;
  }
  KERNELGEN_INLINE SumTotal total() const { return {sum_lanes(settled)}; }
};

using Pick = PickWith<Sum>;

// NaNs are noted apart, so that each span waits for only one instruction of the span before.
struct Max {
  Floats largest = -INFINITY;
  Ints sizes = {};  // the largest bits without their sign, which a NaN's are

  KERNELGEN_INLINE void take(Floats value, Span span) {
    const Vector next = padded(value, span);
    const Ints size = Ints(next) & 0x7fffffff;
    largest = larger_number(next, largest);
    sizes = sizes < size ? size : sizes;
  }
  KERNELGEN_INLINE void settle() {}
  KERNELGEN_INLINE MaxTotal total() const {
    return {any_below(Vector(sizes), Vector(sizes)) ? NAN : largest_number(largest)};
  }
};

struct Exponentials {
  Floats recent = 0.0f, settled = 0.0f;
  float largest = ExponentialsTotal().largest;

  KERNELGEN_INLINE void take(Floats value, Span span) {
    const Vector x = padded(value, span);
    if (__builtin_expect(any_below(largest, x), false)) {
      const float raised = maximum(largest, largest_number(x));
      const Floats scale = quick_exponential(Floats(largest - raised));
      recent = recent * scale, settled = settled * scale, largest = raised;
    }
    recent += quick_exponential(x - largest);
  }
  KERNELGEN_INLINE void settle() { settled += recent, recent = 0.0f; }
  KERNELGEN_INLINE ExponentialsTotal total() const { return {largest, sum_lanes(settled)}; }
};

}  // namespace kernelgen
