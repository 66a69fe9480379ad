// Types and scalar functions that every compiled backend shares. Include a platform header instead:
// it defines KERNELGEN_INLINE first.
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include <type_traits>

// Marks an entry. The end of the source exports it, under a name that carries the variant's.
#define KERNELGEN_EXPORT __attribute__((visibility("hidden")))

namespace kernelgen {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
KERNELGEN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

KERNELGEN_INLINE float to_float(float value) { return value; }
KERNELGEN_INLINE float to_float(BFloat16 value) {
  return bit_cast<float>(uint32_t(value.bits) << 16);
}

// The bits of the nearest bfloat16. Works on scalars and on vectors.
template <class Bits, class Real>
KERNELGEN_INLINE Bits bfloat16_bits(Real value) {
  const Bits bits = bit_cast<Bits>(value);
  return (value == value ? bits + 0x7fffu + ((bits >> 16) & 1u) : bits | 0x400000u) >> 16;
}

// Reads a tensor of the types INDICES, given its `_type` field.
KERNELGEN_INLINE int64_t read_index(const void* data, int type, int64_t position) {
  return type ? static_cast<const int64_t*>(data)[position]
              : static_cast<const int32_t*>(data)[position];
}

template <class A, class B>
using Common =
    std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>, std::common_type<A, B>>;

// A NaN in `a` comes through.
template <class A, class B>
KERNELGEN_HOST_INLINE constexpr typename Common<A, B>::type minimum(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
KERNELGEN_HOST_INLINE constexpr typename Common<A, B>::type maximum(A a, B b) {
  return a < b ? b : a;
}

template <class A, class B>
KERNELGEN_HOST_INLINE constexpr typename Common<A, B>::type divide_up(A a, B b) {
  return (a + b - 1) / b;
}

// Of the items from `first` to `last`, the last for which `has_begun` holds, or else the first.
template <class Predicate>
KERNELGEN_INLINE int last_begun(int first, int last, const Predicate& has_begun) {
  while (first < last) {
    const int middle = (first + last + 1) / 2;
    if (has_begun(middle)) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  return first;
}

// Divides a workspace into arrays. Over a null pointer it only measures.
struct Arena {
  char* base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* taken = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += divide_up(count * int64_t(sizeof(T)), 256) * 256;
    return taken;
  }
};

}  // namespace kernelgen
