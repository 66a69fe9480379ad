// How a thread moves a vector of adjacent channels. simt/delta_rule/channels.h has the same names.
#pragma once
#include "cpu/delta_rule/matrices.h"
#include "cpu/rowwise/vectors.h"

#define KERNELGEN_UNROLL _Pragma("GCC unroll 16")

namespace kernelgen {

KERNELGEN_INLINE Span span_at(int column, int count, bool) {
  return {column, minimum(count, kLanes)};
}

KERNELGEN_INLINE bool is_whole(Span span, const void*) { return span.count == kLanes; }

template <class T>
__attribute__((noinline)) Floats gather_apart(const T* row, int64_t stride, Span span) {
  float lanes[kLanes] = {};
  for (int i = 0; i < span.count; ++i) lanes[i] = to_float(row[(span.column + i) * stride]);
  return load(lanes, whole(0));
}

template <class T>
KERNELGEN_INLINE Floats gather(const T* row, int64_t stride, Span span) {
  return stride == 1 ? load(row, span) : gather_apart(row, stride, span);
}

template <class T>
KERNELGEN_INLINE void scatter(T* row, int64_t stride, Span span, Floats values) {
  if (stride == 1) return store(row, span, values);
  for (int i = 0; i < span.count; ++i) {
    row[(span.column + i) * stride] = from_float<T>(values.lanes[i]);
  }
}

// Reads a matrix of kLanes rows, so that each vector is a column. The compiler makes the second
// loop into permutations.
template <int kCount, class T>
KERNELGEN_INLINE void load_columns(const T* matrix, Floats (&columns)[kCount]) {
  float rows[kLanes * kCount], turned[kCount][kLanes];
  for (int at = 0; at < kLanes * kCount; at += kLanes) {
    store(rows, whole(at), load(matrix, whole(at)));
  }
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < kLanes; ++lane) {
    KERNELGEN_UNROLL
    for (int j = 0; j < kCount; ++j) turned[j][lane] = rows[lane * kCount + j];
  }
  for (int j = 0; j < kCount; ++j) columns[j] = load(turned[j], whole(0));
}

template <int kCount, class T>
KERNELGEN_INLINE void store_columns(T* matrix, const Floats (&columns)[kCount]) {
  float rows[kLanes * kCount], turned[kCount][kLanes];
  for (int j = 0; j < kCount; ++j) store(turned[j], whole(0), columns[j]);
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < kLanes; ++lane) {
    KERNELGEN_UNROLL
    for (int j = 0; j < kCount; ++j) rows[lane * kCount + j] = turned[j][lane];
  }
  for (int at = 0; at < kLanes * kCount; at += kLanes) {
    store(matrix, whole(at), load(rows, whole(at)));
  }
}

KERNELGEN_INLINE Floats logistic(Floats x) { return 1.0f / (1.0f + quick_exponential(-x)); }

}  // namespace kernelgen
