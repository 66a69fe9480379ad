// How row operators read and write elements. Include a platform's floats.h first.
#pragma once

namespace kernelgen {

using Real = float;

template <class T>
constexpr bool kIsFloat =
    std::is_same_v<T, float> || std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

template <class T>
KERNELGEN_INLINE float widen(T element) {
  if constexpr (kIsFloat<T>) {
    return to_float(element);
  } else {
    return float(element);
  }
}

// An integer is cut toward zero and kept within its type's range. NaN becomes 0.
template <class T>
KERNELGEN_INLINE T narrow(float value) {
  if constexpr (kIsFloat<T> || std::is_same_v<T, Float8>) {
    return from_float<T>(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    return value != 0;
  } else {
    constexpr T kMost = T(~uint64_t(0) >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
    constexpr T kLeast = T(~kMost);
    if (value != value) return 0;
    return value >= float(kMost) ? kMost : value <= float(kLeast) ? kLeast : T(value);
  }
}

template <class T>
KERNELGEN_INLINE void write_one(T* address, float value) {
  *address = narrow<T>(value);
}

template <class T>
KERNELGEN_INLINE Floats read(const T* row, Span span) {
  if constexpr (kIsFloat<T>) {
    return load(row, span);
  } else {
    Floats value = 0.0f;
    for (int i = 0; i < kLanes; ++i) {
      if (i < span.count) value.lanes[i] = widen(row[span.column + i]);
    }
    return value;
  }
}

template <class T>
KERNELGEN_INLINE void write(T* row, Span span, Floats value) {
  if constexpr (kIsFloat<T>) {
    store(row, span, value);
  } else {
    for (int i = 0; i < kLanes; ++i) {
      if (i < span.count) row[span.column + i] = narrow<T>(value.lanes[i]);
    }
  }
}

// A cube, as in GELU, is too common to leave to the C library.
template <class A, class B>
KERNELGEN_INLINE auto quick_power(A base, B exponent) {
  if constexpr (std::is_same_v<A, Floats> && std::is_same_v<B, float>) {
    if (exponent == 3) return base * base * base;
  }
  if constexpr (std::is_same_v<A, Floats> || std::is_same_v<B, Floats>) {
    return power(Floats(base), Floats(exponent));
  } else {
    return power(float(base), float(exponent));
  }
}

}  // namespace kernelgen
