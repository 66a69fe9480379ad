// Eight adjacent threads read a chunk of a row, in whole cache lines.
#pragma once
#include "simt/floats.h"
#include "common/sampling/measures.h"

namespace kernelgen {

constexpr int kGroupLanes = 8;
constexpr int kHeld = kChunk / kGroupLanes;  // the values that each thread gets

KERNELGEN_INLINE int group_lane() { return threadIdx.x % kGroupLanes; }

// 1 in each lane whose bit is set, and 0 in the others.
KERNELGEN_INLINE Floats bits_as_floats(uint32_t bits) {
  return make_floats([&](int lane) { return bits & 1 << lane ? 1.0f : 0.0f; });
}

// The 16 bytes at `skew` bytes past an aligned address.
KERNELGEN_INLINE Pack<uint32_t, 4> read_skewed(const uint32_t* aligned, int skew) {
  auto both = read_pack<8>(aligned);
  uint32_t* words = both.elements;
  // With `?:` a compiler may choose between addresses instead, and put the words in memory.
  const auto shift_if = [&](int bytes, int i, uint32_t shifted) {
    words[i] ^= (words[i] ^ shifted) & -uint32_t((skew & bytes) != 0);
  };
#pragma unroll
  for (int i = 0; i < 6; ++i) shift_if(8, i, words[i + 2]);
#pragma unroll
  for (int i = 0; i < 5; ++i) shift_if(4, i, words[i + 1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) shift_if(2, i, words[i] >> 16 | words[i + 1] << 16);
  return {words[0], words[1], words[2], words[3]};
}

// A thread holds the same tokens however the row lies in memory, so its sums are the same too.
template <class T>
struct Chunk {
  static constexpr int kPacked = 16 / sizeof(T);
  float values[kHeld];
  int first;

  KERNELGEN_INLINE int token(uint32_t i) const {
    return first + i / kPacked * kPacked * kGroupLanes + i % kPacked;
  }

  KERNELGEN_INLINE Chunk(const Row<T>& row, int start, bool once)
      : first(start + group_lane() * kPacked) {
    const int skew = reinterpret_cast<uintptr_t>(row.values) % 16 / sizeof(T) * sizeof(T);
    const int margin = skew ? kPacked : 0;
    if (row.stride != 1 || start < margin || start + kChunk + margin > row.size) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) values[i] = token(i) < row.size ? row[token(i)] : row.nothing;
    } else if (skew) {
      const T* aligned = row.values - skew / int(sizeof(T));
      unpack([&](int token) {
        const auto words = read_skewed(reinterpret_cast<const uint32_t*>(aligned + token), skew);
        return bit_cast<Pack<T, kPacked>>(words);
      });
    } else if (once) {
      unpack([&](int token) { return read_pack<kPacked, true>(row.values + token); });
    } else {
      unpack([&](int token) { return read_pack<kPacked>(row.values + token); });
    }
  }

  // It has no branch before the patches, so that all of its loads are on their way together.
  template <class AnyRow>
  KERNELGEN_INLINE Chunk processed(const AnyRow& row) const {
    Chunk chunk = *this;
    if constexpr (AnyRow::kIsProcessed) {
      constexpr int kSpans = kHeld / kLanes;
      constexpr int kOwnBits = (kChunk - kPacked * kGroupLanes) | (kPacked - 1);  // 0 in `first`
      const auto span = [&](int i) {
        // With `|`, a compiler sees that the spans' bits lie in adjacent words.
        const int start = (first & ~kOwnBits) | (token(i * kLanes) - first);
        return Span{start, minimum(row.size - start, kLanes), false};
      };
      decltype(row.marked(Span{})) marks[kSpans];
      Floats lanes[kSpans];
#pragma unroll
      for (int i = 0; i < kSpans; ++i) marks[i] = row.marked(span(i));
#pragma unroll
      for (int i = 0; i < kSpans; ++i) {
        lanes[i] = row.process(make_floats([&](int j) { return values[i * kLanes + j]; }), span(i));
      }
#pragma unroll
      for (int i = 0; i < kSpans; ++i) row.patch(lanes[i], marks[i]);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) chunk.values[i] = lanes[i / kLanes].lanes[i % kLanes];
      if (token(kHeld - 1) >= row.size) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (token(i) >= row.size) chunk.values[i] = row.nothing;
        }
      }
    }
    return chunk;
  }

  KERNELGEN_INLINE float weight_from(float floor, Weights weights) const {
    float sum = 0;
    if (weights.logits) {  // tested once, so that each loop is compiled for its own case
#pragma unroll
      for (const float value : values) sum += weights(value >= floor ? value : -INFINITY);
    } else {
#pragma unroll
      for (const float value : values) sum += weights(value >= floor ? value : 0);
    }
    return sum;
  }

  template <class Read>
  KERNELGEN_INLINE void unpack(Read read) {
#pragma unroll
    for (int i = 0; i < kHeld; i += kPacked) {
      const Pack<T, kPacked> pack = read(token(i));
#pragma unroll
      for (int j = 0; j < kPacked; ++j) values[i + j] = to_float(pack.elements[j]);
    }
  }
};

template <class AnyRow, class Body>
KERNELGEN_INLINE void for_each_chunk(const AnyRow& row, int tile, Body body, bool once = false) {
#pragma unroll 1
  for (int at = 0; at < row.tile_size; at += kChunk) {
    body(Chunk<typename AnyRow::Value>(row, row.start_of(tile) + at, once).processed(row));
  }
}

struct Add {
  template <class T>
  KERNELGEN_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

// Combines over each group of `kLanes`. The whole wave calls this, which is cheaper than naming the
// group.
template <int kLanes, class T, class Combine>
KERNELGEN_INLINE T across(T value, Combine with) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = with(value, shuffle_xor(value, distance));
  }
  return value;
}

}  // namespace kernelgen
