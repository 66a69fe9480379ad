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

// The library's call costs more than a history or a row's one state takes to copy.
KERNELGEN_INLINE void copy_bytes(char* target, const char* source, int64_t bytes) {
  if (bytes == 4) {
    memcpy(target, source, 4);
  } else if (bytes == 16) {
    memcpy(target, source, 16);
  } else {
    memcpy(target, source, bytes);
  }
}

// Copies `resident` to any `target`, and then fills it from any `source`, or clears it.
KERNELGEN_INLINE void exchange(char* resident, char* target, const char* source, bool clears,
                               int64_t bytes, Team) {
  if (target) copy_bytes(target, resident, bytes);
  if (source) copy_bytes(resident, source, bytes);
  if (clears) memset(resident, 0, bytes);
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
