// The operations of a spec, on uniform and per-row values. Each platform's floats.h has them for
// per-element values.
#pragma once
#include "common/base.h"

namespace kernelgen {

template <class A, class B = A>
using Number = typename Common<A, B>::type;

#define KERNELGEN_COMPARISON(name, symbol)               \
  template <class A, class B, class = Number<A, B>>      \
  KERNELGEN_INLINE bool name(A a, B b) { return a symbol b; }
KERNELGEN_COMPARISON(less, <)
KERNELGEN_COMPARISON(less_equal, <=)
KERNELGEN_COMPARISON(equal, ==)
KERNELGEN_COMPARISON(not_equal, !=)
KERNELGEN_COMPARISON(both, &&)
KERNELGEN_COMPARISON(either, ||)
#undef KERNELGEN_COMPARISON

KERNELGEN_INLINE bool negate(bool a) { return !a; }

template <class A, class B>
KERNELGEN_INLINE Number<A, B> where(bool condition, A a, B b) {
  return condition ? a : b;
}

template <class A>
KERNELGEN_INLINE Number<A> magnitude(A a) {
  return a < 0 ? -a : a;
}

// Unlike `maximum`, it gives a NaN in either.
KERNELGEN_INLINE float larger(float a, float b) { return a < b || b != b ? b : a; }

#define KERNELGEN_FUNCTION(name, function)                        \
  KERNELGEN_INLINE float name(float a) { return function##f(a); } \
  KERNELGEN_INLINE double name(double a) { return function(a); }
KERNELGEN_FUNCTION(square_root, sqrt)
KERNELGEN_FUNCTION(exponential, exp)
KERNELGEN_FUNCTION(logarithm, log)
KERNELGEN_FUNCTION(round_down, floor)
#undef KERNELGEN_FUNCTION

KERNELGEN_INLINE float power(float a, float b) { return powf(a, b); }
KERNELGEN_INLINE double power(double a, double b) { return pow(a, b); }

// As in Python, the quotient is rounded down. An integer divided by 0 gives 0, not a trap.
template <class A, class B>
KERNELGEN_INLINE Number<A, B> floor_divide(A a, B b) {
  if constexpr (std::is_integral_v<Number<A, B>>) {
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
  } else {
    return round_down(a / b);
  }
}

template <class A, class B>
KERNELGEN_INLINE Number<A, B> floor_remainder(A a, B b) {
  return a - floor_divide(a, b) * b;
}

}  // namespace kernelgen
