// One vector register of floats, in the compiler's portable vector types.
#pragma once
#include "cpu/platform.h"
#include "common/rounding.h"
#include "common/spec_math.h"

namespace kernelgen {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

struct Floats {
  Vector lanes;

  Floats() = default;
  KERNELGEN_INLINE Floats(Vector lanes) : lanes(lanes) {}
  KERNELGEN_INLINE Floats(float value) : lanes(value - Vector{}) {}
  KERNELGEN_INLINE void operator+=(Floats other) { lanes += other.lanes; }
};

// `count` columns of a row, from `column` on.
struct Span {
  int column;
  int count;
};

KERNELGEN_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

// A masked access waits for every cache line under it, even where its lanes are off. So the last
// vector of `count` lanes takes the narrowest instruction that will do.
KERNELGEN_INLINE int lanes_touched(int count) {
  const int last = count % kLanes;
  return count - last + (last == 0 ? 0 : last <= 4 ? 4 : last <= 8 ? 8 : kLanes);
}

// The first `count` lanes from memory, and zeros in the rest.
template <class Lanes>
KERNELGEN_INLINE Lanes read_lanes(const void* address, int count) {
  Lanes lanes = {};
  if (count == kLanes) {
    __builtin_memcpy(&lanes, address, sizeof lanes);
    return lanes;
  }
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof lanes == 64) {
    if (count <= 4) return Lanes(_mm512_zextsi128_si512(_mm_maskz_loadu_epi32(mask, address)));
    if (count <= 8) return Lanes(_mm512_zextsi256_si512(_mm256_maskz_loadu_epi32(mask, address)));
    return Lanes(_mm512_maskz_loadu_epi32(mask, address));
  }
  if constexpr (sizeof lanes == 32) {
    if (count <= 8) return Lanes(_mm256_zextsi128_si256(_mm_maskz_loadu_epi16(mask, address)));
    return Lanes(_mm256_maskz_loadu_epi16(mask, address));
  }
  if constexpr (sizeof lanes == 16) return Lanes(_mm_maskz_loadu_epi8(mask, address));
#elif defined(__AVX2__)
  if constexpr (sizeof lanes == 32) {
    const __m256i mask = __m256i(lane_numbers() < count);
    return Lanes(_mm256_maskload_epi32(static_cast<const int*>(address), mask));
  }
#endif
  __builtin_memcpy(&lanes, address, count * sizeof lanes[0]);
  return lanes;
}

template <class Lanes>
KERNELGEN_INLINE void write_lanes(void* address, int count, Lanes lanes) {
  if (count == kLanes) return void(__builtin_memcpy(address, &lanes, sizeof lanes));
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof lanes == 64) {
    const __m512i all = __m512i(lanes);
    if (count <= 4) return _mm_mask_storeu_epi32(address, mask, _mm512_castsi512_si128(all));
    if (count <= 8) return _mm256_mask_storeu_epi32(address, mask, _mm512_castsi512_si256(all));
    return _mm512_mask_storeu_epi32(address, mask, all);
  }
  if constexpr (sizeof lanes == 32) {
    const __m256i all = __m256i(lanes);
    if (count <= 8) return _mm_mask_storeu_epi16(address, mask, _mm256_castsi256_si128(all));
    return _mm256_mask_storeu_epi16(address, mask, all);
  }
  if constexpr (sizeof lanes == 16) return _mm_mask_storeu_epi8(address, mask, __m128i(lanes));
#endif
  __builtin_memcpy(address, &lanes, count * sizeof lanes[0]);
}

KERNELGEN_INLINE Floats load(const float* row, Span span) {
  return read_lanes<Vector>(row + span.column, span.count);
}

KERNELGEN_INLINE Floats load(const BFloat16* row, Span span) {
  const Shorts halves = read_lanes<Shorts>(row + span.column, span.count);
#if defined(__AVX512F__)  // g++ 12 widens in two halves if left to itself
  return Vector(Bits(_mm512_cvtepu16_epi32(__m256i(halves))) << 16);
#elif defined(__AVX2__)
  return Vector(Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  return Vector(__builtin_convertvector(halves, Bits) << 16);
#endif
}

KERNELGEN_INLINE Vector from_halves(Shorts halves) {
#if defined(__AVX512F__)
  return Vector(_mm512_cvtph_ps(__m256i(halves)));
#elif defined(__AVX2__)
  return Vector(_mm256_cvtph_ps(__m128i(halves)));
#else
  Vector lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = to_float(Half{halves[lane]});
  return lanes;
#endif
}

KERNELGEN_INLINE Floats load(const Half* row, Span span) {
  return from_halves(read_lanes<Shorts>(row + span.column, span.count));
}

KERNELGEN_INLINE Floats load(const Float8* row, Span span) {
  const Bytes bytes = read_lanes<Bytes>(row + span.column, span.count);
#if defined(__AVX512F__)
  const Shorts codes = Shorts(_mm256_cvtepu8_epi16(__m128i(bytes)));
#elif defined(__AVX2__)
  const Shorts codes = Shorts(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes))));
#else
  const Shorts codes = __builtin_convertvector(bytes, Shorts);
#endif
  return from_halves(scaled_half_bits(codes)) * kFloat8Scale;
}

KERNELGEN_INLINE void store(float* row, Span span, Floats value) {
  write_lanes(row + span.column, span.count, value.lanes);
}

KERNELGEN_INLINE void store(BFloat16* row, Span span, Floats value) {
  const Shorts halves = __builtin_convertvector(bfloat16_bits<Bits>(value.lanes), Shorts);
  write_lanes(row + span.column, span.count, halves);
}

KERNELGEN_INLINE void store(Half* row, Span span, Floats value) {
#if defined(__AVX512F__)
  const Shorts halves = Shorts(_mm512_cvtps_ph(value.lanes, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  const Shorts halves = Shorts(_mm256_cvtps_ph(value.lanes, _MM_FROUND_TO_NEAREST_INT));
#else
  Shorts halves;
  for (int lane = 0; lane < kLanes; ++lane) halves[lane] = to_half(value.lanes[lane]).bits;
#endif
  write_lanes(row + span.column, span.count, halves);
}

KERNELGEN_INLINE void store(Float8* row, Span span, Floats value) {
  const Bits bits = float8_bits<Bits>(value.lanes);
  write_lanes(row + span.column, span.count, __builtin_convertvector(bits, Bytes));
}

// For data that is not needed again. Only a GPU takes the hint.
template <class T>
KERNELGEN_INLINE Floats load_once(const T* row, Span span) {
  return load(row, span);
}

template <class T>
KERNELGEN_INLINE void store_once(T* row, Span span, Floats value) {
  store(row, span, value);
}

// Zero in the lanes past the end of the span.
KERNELGEN_INLINE Floats keep(Floats value, Span span) {
  return span.count == kLanes ? value.lanes : lane_numbers() < span.count ? value.lanes : Vector{};
}

// Zero in the lanes whose tag is not `tag`.
KERNELGEN_INLINE Floats keep_matching(Floats value, const int32_t* tags, int32_t tag, Span span) {
  return read_lanes<Ints>(tags + span.column, span.count) == tag ? value.lanes : Vector{};
}

KERNELGEN_INLINE float sum_lanes(Floats value) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(value.lanes);
#else
  const Vector v = value.lanes;
  float sum = 0;
  for (int i = 0; i < kLanes; i += 4) sum += (v[i] + v[i + 2]) + (v[i + 1] + v[i + 3]);
  return sum;
#endif
}

// Each lane of `largest` within the span becomes the `larger` of itself and `value`'s.
KERNELGEN_INLINE void raise_to(Floats& largest, Floats value, Span span) {
  const Vector old = largest.lanes;
  Vector next = value.lanes;
  if (span.count < kLanes) next = lane_numbers() < span.count ? next : old;
  largest = next != next ? next : old < next ? next : old;
}

KERNELGEN_INLINE float max_lanes(Floats value) {
  float largest = value.lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = larger(largest, value.lanes[lane]);
  return largest;
}

KERNELGEN_INLINE Floats column_numbers(Span span) {
  return __builtin_convertvector(lane_numbers() + span.column, Vector);
}

template <class T>
KERNELGEN_INLINE Floats round_lanes_at_random(Floats value, uint32_t counter) {
  return round_at_random<T>(value.lanes, Bits(lane_numbers()) + counter);
}

template <class Function>
KERNELGEN_INLINE Floats each_lane(Floats a, Floats b, Function function) {
  Vector result;
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(a.lanes[lane], b.lanes[lane]);
  return result;
}

KERNELGEN_INLINE Floats square_root(Floats a) {
#if defined(__AVX512F__)
  return Vector(_mm512_sqrt_ps(a.lanes));
#elif defined(__AVX2__)
  return Vector(_mm256_sqrt_ps(a.lanes));
#else
  return each_lane(a, a, [](float x, float) { return sqrtf(x); });
#endif
}

KERNELGEN_INLINE Floats truth(Ints mask) { return mask ? Floats(1.0f).lanes : Vector{}; }
KERNELGEN_INLINE Floats operator+(Floats a, Floats b) { return a.lanes + b.lanes; }
KERNELGEN_INLINE Floats operator-(Floats a, Floats b) { return a.lanes - b.lanes; }
KERNELGEN_INLINE Floats operator*(Floats a, Floats b) { return a.lanes * b.lanes; }
KERNELGEN_INLINE Floats operator/(Floats a, Floats b) { return a.lanes / b.lanes; }
KERNELGEN_INLINE Floats operator-(Floats a) { return -a.lanes; }
KERNELGEN_INLINE Floats less(Floats a, Floats b) { return truth(a.lanes < b.lanes); }
KERNELGEN_INLINE Floats less_equal(Floats a, Floats b) { return truth(a.lanes <= b.lanes); }
KERNELGEN_INLINE Floats equal(Floats a, Floats b) { return truth(a.lanes == b.lanes); }
KERNELGEN_INLINE Floats not_equal(Floats a, Floats b) { return truth(a.lanes != b.lanes); }
KERNELGEN_INLINE Floats both(Floats a, Floats b) { return truth((a.lanes != 0) & (b.lanes != 0)); }
KERNELGEN_INLINE Floats either(Floats a, Floats b) {
  return truth((a.lanes != 0) | (b.lanes != 0));
}
KERNELGEN_INLINE Floats negate(Floats a) { return truth(a.lanes == 0); }
KERNELGEN_INLINE Floats magnitude(Floats a) { return Vector(Bits(a.lanes) & 0x7fffffffu); }
KERNELGEN_INLINE Floats minimum(Floats a, Floats b) {
  return b.lanes < a.lanes ? b.lanes : a.lanes;
}
KERNELGEN_INLINE Floats maximum(Floats a, Floats b) {
  return a.lanes < b.lanes ? b.lanes : a.lanes;
}
KERNELGEN_INLINE Floats where(Floats condition, Floats a, Floats b) {
  return condition.lanes != 0 ? a.lanes : b.lanes;
}

KERNELGEN_INLINE Floats exponential(Floats a) {
  return each_lane(a, a, [](float x, float) { return expf(x); });
}
KERNELGEN_INLINE Floats logarithm(Floats a) {
  return each_lane(a, a, [](float x, float) { return logf(x); });
}
KERNELGEN_INLINE Floats round_down(Floats a) {
#if defined(__AVX512F__)
  return Vector(_mm512_floor_ps(a.lanes));
#elif defined(__AVX2__)
  return Vector(_mm256_floor_ps(a.lanes));
#else
  return each_lane(a, a, [](float x, float) { return floorf(x); });
#endif
}
KERNELGEN_INLINE Floats round_to_even(Floats a) {
#if defined(__AVX512F__)
  return Vector(_mm512_roundscale_ps(a.lanes, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Vector(_mm256_round_ps(a.lanes, _MM_FROUND_TO_NEAREST_INT));
#else
  return each_lane(a, a, [](float x, float) { return rintf(x); });
#endif
}
KERNELGEN_INLINE Floats power(Floats a, Floats b) { return each_lane(a, b, powf); }
KERNELGEN_INLINE Floats floor_divide(Floats a, Floats b) { return round_down(a / b); }
KERNELGEN_INLINE Floats floor_remainder(Floats a, Floats b) { return a - floor_divide(a, b) * b; }

// How a stripe ends where a row's width is not a power of two of vectors.
enum class Tail {
  kMasked,   // in smaller stripes, of which the last has a partial vector
  kRepeated  // in vectors that go over columns again: fewer passes, for work that may be done twice
};

// Up to eight vectors of a row, few enough to stay in registers. Only the last can be partial.
template <int kCount, Tail kTail = Tail::kMasked>
struct Stripe {
  static constexpr int kVectors = kCount;
  int column;
  int columns;
  int reach = kTail == Tail::kMasked ? lanes_touched(columns) : columns;

  // Unrolled by recursion, which is early enough for arrays indexed by `vector` to get registers.
  template <int kVector = 0, class Body>
  KERNELGEN_INLINE void for_each_span(const Body& body) const {
    constexpr int kStart = kVector * kLanes;
    if constexpr (kTail == Tail::kRepeated && 2 * kVector >= kVectors) {
      body(kVector, Span{column + minimum(kStart, columns - kLanes), kLanes});
    } else {
      body(kVector, Span{column + kStart, kVector + 1 < kVectors ? kLanes : columns - kStart});
    }
    if constexpr (kVector + 1 < kVectors) for_each_span<kVector + 1>(body);
  }

  // Prefetches this stripe of a row, with no branch.
  template <Use kUse = Use::kRead, class T>
  KERNELGEN_INLINE void request(const T* row) const {
    for_each_span([&](int vector, Span span) {
      if (vector * kLanes * sizeof(T) % 64 == 0) prefetch_line<kUse>(row + span.column);
    });
    prefetch_line<kUse>(row + column + reach - 1);
  }
};

template <Tail kTail = Tail::kMasked, class Body>
KERNELGEN_INLINE void for_each_stripe(int width, const Body& body) {
  for (int column = 0; column < width;) {
    const int vectors = divide_up(width - column, kLanes);
    const auto suits = [&](int count) {
      return kTail == Tail::kMasked ? vectors >= count : 2 * vectors > count;
    };
    const auto next = [&](int count) { return minimum(width - column, count * kLanes); };
    const auto run = [&](auto stripe) {
      body(stripe);
      column += stripe.columns;
    };
    if (suits(8)) {
      run(Stripe<8, kTail>{column, next(8)});
    } else if (suits(4)) {
      run(Stripe<4, kTail>{column, next(4)});
    } else if (suits(2)) {
      run(Stripe<2, kTail>{column, next(2)});
    } else {
      run(Stripe<1>{column, next(1)});
    }
  }
}

}  // namespace kernelgen
