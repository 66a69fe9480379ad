// How a thread moves its four adjacent channels. cpu/delta_rule/channels.h has the same names.
#pragma once
#include "simt/floats.h"

#define KERNELGEN_UNROLL _Pragma("unroll")

namespace kernelgen {

// Whether rows can be moved four elements at a time. `outer_strides` are joined by `|`.
inline bool are_packed(const void* first, int64_t column_stride, int64_t outer_strides) {
  return !first || (is_aligned(first) && column_stride == 1 && outer_strides % 4 == 0);
}

// Rounding to bf16 by hand takes as many instructions as the rest of a convolution.
template <bool kOnce = false, class T>
KERNELGEN_INLINE void store_packed(T* address, Floats values) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, BFloat16>) {
    Pack<uint32_t, 2> pairs;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
          : "=r"(pairs.elements[i]) : "f"(values.lanes[2 * i + 1]), "f"(values.lanes[2 * i]));
    }
    return write_pack<kOnce>(reinterpret_cast<uint32_t*>(address), pairs);
  }
#endif
  store<kOnce>(address, Span{0, kLanes, true}, values);
}

// Up to four elements. With `kPacked`, they are adjacent and aligned, and all there or all missing.
template <bool kPacked, bool kOnce = false, class T>
KERNELGEN_INLINE Floats gather(const T* row, int64_t stride, int first, int size) {
  if constexpr (kPacked) {
    return first < size ? load<kOnce>(row, Span{first, 4, true}) : Floats(0.0f);
  }
  return make_floats([&](int i) {
    return first + i < size ? to_float(row[(first + i) * stride]) : 0.0f;
  });
}

template <bool kPacked, bool kOnce = false, class T>
KERNELGEN_INLINE void scatter(T* row, int64_t stride, int first, int size, Floats values) {
  if constexpr (kPacked) {
    if (first < size) store_packed<kOnce>(row + first, values);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < size) row[(first + i) * stride] = from_float<T>(values.lanes[i]);
    }
  }
}

KERNELGEN_INLINE Span span_at(int column, int count, bool packed) {
  return {column, packed ? kLanes : minimum(count, kLanes), packed};
}

// Whether the span is whole, and whole vectors can be moved from `address` on.
template <class T>
KERNELGEN_INLINE bool is_whole(Span span, const T* address) {
  return span.packed && reinterpret_cast<uintptr_t>(address) % (kLanes * sizeof(T)) == 0;
}

// The stride of a packed span is 1.
template <class T>
KERNELGEN_INLINE Floats gather(const T* row, int64_t stride, Span span) {
  if (span.packed) return load(row, span);
  return gather<false>(row, stride, span.column, span.column + span.count);
}

template <class T>
KERNELGEN_INLINE void scatter(T* row, int64_t stride, Span span, Floats values) {
  if (span.packed) return store_packed(row + span.column, values);
  scatter<false>(row, stride, span.column, span.column + span.count, values);
}

// Reads a matrix of kLanes rows, so that each vector is a column.
template <int kCount, class T>
KERNELGEN_INLINE void load_columns(const T* matrix, Floats (&columns)[kCount]) {
  Floats parts[kCount];
#pragma unroll
  for (int at = 0; at < kCount; ++at) parts[at] = load(matrix, Span{at * kLanes, kLanes, true});
  // Whole columns are written in order, or clang would keep the caller's array in memory.
#pragma unroll
  for (int column = 0; column < kCount; ++column) {
    columns[column] = make_floats([&](int row) {
      const int at = row * kCount + column;
      return parts[at / kLanes].lanes[at % kLanes];
    });
  }
}

template <int kCount, class T>
KERNELGEN_INLINE void store_columns(T* matrix, const Floats (&columns)[kCount]) {
#pragma unroll
  for (int first = 0; first < kCount * kLanes; first += kLanes) {
    store_packed(matrix + first, make_floats([&](int i) {
      return columns[(first + i) % kCount].lanes[(first + i) / kCount];
    }));
  }
}

// With the library's exp and division, a convolution is bound by them and not by memory.
KERNELGEN_INLINE Floats logistic(Floats x) {
  return make_floats([&](int i) { return __fdividef(1.0f, 1.0f + __expf(-x.lanes[i])); });
}

}  // namespace kernelgen
