// How row operators read, write and reduce elements. Include a platform's floats.h first.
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

// A reduction `take`s each span. A team calls `settle` now and then, and once after the last.
struct Sum {
  Floats recent = 0.0f;
  Floats settled = 0.0f;  // kept apart, or a long row's small terms would be rounded away

  KERNELGEN_INLINE void take(Floats value, Span span) { recent += keep(value, span); }
  KERNELGEN_INLINE void settle() {
    settled += recent;
    recent = 0.0f;
  }
  KERNELGEN_INLINE float over_lanes() const { return sum_lanes(settled); }
  static KERNELGEN_INLINE float join(float a, float b) { return a + b; }
};

struct Max {
  Floats largest = -INFINITY;

  KERNELGEN_INLINE void take(Floats value, Span span) { raise_to(largest, value, span); }
  KERNELGEN_INLINE void settle() {}
  KERNELGEN_INLINE float over_lanes() const { return max_lanes(largest); }
  static KERNELGEN_INLINE float join(float a, float b) { return larger(a, b); }
};

// The gradient of a per-column input is summed in two steps, so that its order is fixed. Each team
// adds its own rows to arrays of its own, and then the teams' arrays are added up.
struct ColumnSums {
  float* first;
  int64_t pitch;

  template <class Kernel>
  static KERNELGEN_HOST_INLINE ColumnSums of(const typename Kernel::Args& args, int64_t team) {
    const int64_t pitch = divide_up(args.width, 16) * 16;
    if constexpr (Kernel::kColumnSums > 0) {
      return {reinterpret_cast<float*>(args.workspace) + team * Kernel::kColumnSums * pitch, pitch};
    } else {
      return {nullptr, pitch};
    }
  }

  template <class Kernel>
  static int64_t bytes(const typename Kernel::Args& args, int64_t teams) {
    return teams * Kernel::kColumnSums * of<Kernel>(args, 0).pitch * sizeof(float);
  }

  KERNELGEN_INLINE float* operator[](int index) const { return first + index * pitch; }
  KERNELGEN_INLINE void add(int index, Span span, Floats value) const {
    store((*this)[index], span, load((*this)[index], span) + value);
  }
};

}  // namespace kernelgen
