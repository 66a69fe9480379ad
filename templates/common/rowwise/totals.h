// How the reductions of a row's pieces, waves and parts are joined. Include a platform's
// `quick_larger` and `exponential_below_one` first.
#pragma once
#include <float.h>

namespace kernelgen {

struct SumTotal {
  float sum = 0;

  KERNELGEN_INLINE void join(SumTotal other) { sum += other.sum; }
  KERNELGEN_INLINE float result() const { return sum; }
};

struct MaxTotal {
  float largest = -INFINITY;

  KERNELGEN_INLINE void join(MaxTotal other) { largest = quick_larger(largest, other.largest); }
  KERNELGEN_INLINE float result() const { return largest; }
};

// sum(exp(x - max(x))) in one pass: the sum is scaled down whenever the largest so far rises.
struct ExponentialsTotal {
  float largest = -FLT_MAX;  // finite, so that an x of -inf adds 0 and not NaN
  float sum = 0;

  KERNELGEN_INLINE void raise_to(float x) {
    const float raised = quick_larger(largest, x);
    sum *= exponential_below_one(largest - raised);
    largest = raised;
  }
  KERNELGEN_INLINE void join(ExponentialsTotal other) {
    raise_to(other.largest);
    sum += other.sum * exponential_below_one(other.largest - largest);
  }
  // Only a row that is all -inf has no term of 1, and there each x - max(x) is NaN.
  KERNELGEN_INLINE float result() const { return sum == 0 ? NAN : sum; }
};

// sum(where(column == position, x, 0)), which passes over every span but one.
template <class Sum>
struct PickWith : Sum {
  float position;
  uint32_t column = narrow<int32_t>(position);

  KERNELGEN_INLINE PickWith(float position) : position(position) {}

  template <class Piece>
  KERNELGEN_INLINE void take(Floats x, Piece piece) {
    if (__builtin_expect(column - piece.column >= uint32_t(piece.count), true)) return;
    Sum::take(where(equal(column_numbers(piece), position), x, 0.0f), piece);
  }
};

}  // namespace kernelgen
