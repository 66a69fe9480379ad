// How threads share the cache's work on a CPU: each has rows of its own.
#pragma once
#include <string.h>

#include "cpu/platform.h"

namespace kernelgen {

struct Team {
  static constexpr int own = 0, size = 1;
};

KERNELGEN_INLINE void meet(Team) {}

template <class Body>
KERNELGEN_INLINE void share_columns(int width, Team, const Body& body) {
#pragma omp simd
  for (int column = 0; column < width; ++column) body(column);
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
