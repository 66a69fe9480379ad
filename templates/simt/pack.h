// Adjacent elements that a thread moves in as few instructions as it can.
#pragma once
#include "simt/platform.h"

namespace kernelgen {

template <class T, int kCount>
struct alignas(minimum(sizeof(T) * kCount, 16u)) Pack {
  T elements[kCount];
};

// The widest built-in type that a pack of `kBytes` is made of.
template <int kBytes>
using WordOf = std::conditional_t<
    (kBytes >= 16), uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <int kCount, bool kOnce = false, class T>
KERNELGEN_INLINE Pack<T, kCount> read_pack(const T* address) {
  using Word = WordOf<sizeof(T) * kCount>;
  constexpr int kWords = sizeof(T) * kCount / sizeof(Word);
  const Word* source = reinterpret_cast<const Word*>(address);
  Pack<Word, kWords> words;
#pragma unroll
  for (int i = 0; i < kWords; ++i) words.elements[i] = kOnce ? read_once(source + i) : source[i];
  return bit_cast<Pack<T, kCount>>(words);
}

template <bool kOnce = false, class T, int kCount>
KERNELGEN_INLINE void write_pack(T* address, Pack<T, kCount> pack) {
  using Word = WordOf<sizeof(T) * kCount>;
  constexpr int kWords = sizeof(T) * kCount / sizeof(Word);
  const auto words = bit_cast<Pack<Word, kWords>>(pack);
  Word* destination = reinterpret_cast<Word*>(address);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kOnce) {
      write_once(destination + i, words.elements[i]);
    } else {
      destination[i] = words.elements[i];
    }
  }
}

inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

}  // namespace kernelgen
