// How threads share the cache's work on a GPU. The functions that count take a whole wave.
#pragma once
#include "simt/pack.h"
#include "common/virtual/bucket.h"

namespace kernelgen {

// The threads of a block, or the lanes of a group.
struct Team {
  int own, size;
};

KERNELGEN_INLINE void meet(Team group) { group_sync(group.size); }

template <class T, class Value>
KERNELGEN_INLINE void fill_row(T* row, int width, Team team, const Value& value) {
  for (int at = team.own; at < width; at += team.size) row[at] = from_float<T>(value(at));
}

// A bit for each cell that has this tag.
KERNELGEN_INLINE uint32_t cells_tagged(const Bucket& bucket, uint32_t tag) {
  uint32_t found = 0;
  for (int at = 0; at < kBucketCells; ++at) found |= (uint64_t(bucket.cells[at]) >> 32 == tag) << at;
  return found;
}

// The slot of a cell that has this tag, or -1. It indexes nothing, so the bucket stays in registers.
KERNELGEN_INLINE int guess_slot(const Bucket& bucket, uint32_t tag) {
  int slot = -1;
  for (const int64_t cell : bucket.cells) slot = uint64_t(cell) >> 32 == tag ? int(cell) : slot;
  return slot;
}

// In as few loads as there can be. Left alone, the compiler loads each field when it is needed.
template <class T>
KERNELGEN_INLINE T read_whole(const T& value) {
  using Word = WordOf<sizeof(T)>;
  return bit_cast<T>(read_pack<sizeof(T) / sizeof(Word)>(reinterpret_cast<const Word*>(&value)));
}

// A lane has this many loads in flight, so that a few processors can keep the link busy.
constexpr int kWordsPerLane = 4;

// HIP's compiler keeps an array of `uint4` in memory.
struct alignas(16) Sixteen {
  uint64_t low, high;
};

template <class Word>
KERNELGEN_INLINE void copy_words(Word* target, const Word* source, int count, Team team) {
  for (int first = team.own; first < count; first += kWordsPerLane * team.size) {
    Word words[kWordsPerLane];
#pragma unroll
    for (int turn = 0, at = first; turn < kWordsPerLane; ++turn, at += team.size) {
      words[turn] = Word{};
      if (source && at < count) words[turn] = source[at];
    }
#pragma unroll
    for (int turn = 0, at = first; turn < kWordsPerLane; ++turn, at += team.size) {
      if (at < count) target[at] = words[turn];
    }
  }
}

// With no source, it writes zeros.
KERNELGEN_INLINE void copy_bytes(char* target, const char* source, int64_t bytes, Team team) {
  const auto by = [&](auto word) {
    using Word = decltype(word);
    copy_words(reinterpret_cast<Word*>(target), reinterpret_cast<const Word*>(source),
               bytes / sizeof(Word), team);
  };
  const uintptr_t bits = uintptr_t(target) | uintptr_t(source) | bytes;
  if (bits % 16 == 0) {
    by(Sixteen{});
  } else if (bits % 4 == 0) {
    by(uint32_t{});
  } else {
    by(uint8_t{});
  }
}

// If it `wants` one, adds `step` to the word and returns what that held. Lanes that name the same
// word as the first do it in one atomic addition, and they nearly always are all.
KERNELGEN_INLINE int64_t take_number(int64_t* word, bool wants, int step) {
  const LaneMask wanting = ballot(wants);
  if (!wanting) return 0;
  const int leader = first_lane(wanting);
  const long long address = reinterpret_cast<long long>(word);
  const bool joins = (shuffle(address, leader) == address) & wants;
  const LaneMask joined = ballot(joins);
  long long first = 0;
  if (wave_lane() == leader) first = fetch_and_add(word, step * count_lanes(joined));
  first = shuffle(first, leader);
  if (joins) return first + step * count_lanes(joined & ((LaneMask(1) << wave_lane()) - 1));
  return wants ? fetch_and_add(word, step) : 0;
}

// Counts into shared words, likewise, and does not wait for the sums.
struct Counter {
  KERNELGEN_INLINE void add(int64_t* word, bool counts) {
    const LaneMask counting = ballot(counts);
    if (!counting) return;
    const int leader = first_lane(counting);
    const long long address = reinterpret_cast<long long>(word);
    const bool joins = (shuffle(address, leader) == address) & counts;
    const int joined = count_lanes(ballot(joins));
    if (joins ? wave_lane() == leader : counts) add_atomically(word, joins ? joined : 1);
  }
};

}  // namespace kernelgen
