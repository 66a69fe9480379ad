// How threads share the cache's work on a CPU: each has rows of its own.
#pragma once
#include <string.h>

#include "cpu/platform.h"
#include "common/virtual/bucket.h"

namespace kernelgen {

struct Team {
  static constexpr int own = 0, size = 1;
};

KERNELGEN_INLINE void meet(Team) {}

// Converting to 16 bits may not vectorise, so it has a loop of its own.
template <class T, class Value>
KERNELGEN_INLINE void fill_row(T* row, int width, Team, const Value& value) {
  constexpr int kPiece = 16;
  for (int first = 0; first < width; first += kPiece) {
    float values[kPiece];
#pragma omp simd simdlen(kPiece)
    for (int at = 0; at < kPiece; ++at) values[at] = value(first + at);
    const auto convert = [&](int count) {
      for (int at = 0; at < count; ++at) row[first + at] = from_float<T>(values[at]);
    };
    width - first >= kPiece ? convert(kPiece) : convert(width - first);
  }
}

// A bit for each cell that has this tag.
KERNELGEN_INLINE uint32_t cells_tagged(const Bucket& bucket, uint32_t tag) {
#if defined(__AVX2__)
  const __m256i* const halves = reinterpret_cast<const __m256i*>(&bucket);
  const auto equal = [&](int half) {  // a tag is the upper half of a cell, so it has the sign
    const __m256i lanes = _mm256_cmpeq_epi32(halves[half], _mm256_set1_epi32(tag));
    return _mm256_movemask_pd(_mm256_castsi256_pd(lanes));
  };
  return (equal(0) | equal(1) << 4) & 0x7f;
#else
  uint32_t found = 0;
  for (int at = 0; at < kBucketCells; ++at) found |= (uint64_t(bucket.cells[at]) >> 32 == tag) << at;
  return found;
#endif
}

// The slot of a cell that has this tag, or -1.
KERNELGEN_INLINE int guess_slot(const Bucket& bucket, uint32_t tag) {
  const uint32_t found = cells_tagged(bucket, tag);
  return int(bucket.cells[lowest_bit(found | 1 << (kBucketCells - 1))]) | -int(found == 0);
}

template <class T>
KERNELGEN_INLINE const T& read_whole(const T& value) {
  return value;
}

// With no source, it writes zeros.
KERNELGEN_INLINE void copy_bytes(char* target, const char* source, int64_t bytes, Team) {
  const auto copy = [&](size_t size) {
    source ? memcpy(target, source, size) : memset(target, 0, size);
  };
  // The library's call costs more than a history or a row's one state takes to copy.
  bytes == 4 ? copy(4) : bytes == 16 ? copy(16) : copy(bytes);
}

// If it `wants` one, adds `step` to the word and returns what that held.
KERNELGEN_INLINE int64_t take_number(int64_t* word, bool wants, int step) {
  return wants ? fetch_and_add(word, step) : 0;
}

// Counts into shared words, with one atomic addition for each run of counts into the same one.
class Counter {
 public:
  ~Counter() { flush(); }

  KERNELGEN_INLINE void add(int64_t* word, bool counts) {
    if (word != word_ && counts) {
      flush();
      word_ = word;
    }
    count_ += counts;
  }

 private:
  void flush() {
    if (count_) add_atomically(word_, count_);
    count_ = 0;
  }

  int64_t* word_ = nullptr;
  int64_t count_ = 0;
};

}  // namespace kernelgen
