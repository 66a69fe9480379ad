// Sums and maxima over a block, at the price of one barrier each. Compilers turn a wave's atomics
// on one word into a reduction and a single atomic, which is a fraction of the code of shuffles.
#pragma once
#include "simt/platform.h"

namespace kernelgen {

// Cells are used in turn. Each is cleared a turn ahead, long after it was last read.
struct Votes {
  static constexpr int kCells = 4, kWords = 4;
  uint32_t (&cells)[kCells][kWords];
  int turn = 0;

  // A barrier must follow before the first vote.
  KERNELGEN_INLINE explicit Votes(uint32_t (&cells)[kCells][kWords]) : cells(cells) {
    clear_next();
  }

  KERNELGEN_INLINE void clear_next() {
    if (threadIdx.x < kWords) cells[(turn + 1) % kCells][threadIdx.x] = 0;
  }

  // Zeroed words, which can be read until the turn after next. A barrier must end each turn.
  KERNELGEN_INLINE uint32_t* next_cell() {
    turn = (turn + 1) % kCells;
    clear_next();
    return cells[turn];
  }

  // Calls `add(cell)` in every thread, and gives the cell once all have.
  template <class Add>
  KERNELGEN_INLINE const uint32_t* gather(Add add) {
    uint32_t* cell = next_cell();
    add(cell);
    __syncthreads();
    return cell;
  }

  KERNELGEN_INLINE uint32_t greatest(uint32_t value) {
    return *gather([&](uint32_t* cell) { atomicMax(cell, value); });
  }

  KERNELGEN_INLINE uint64_t greatest(uint64_t value) {
    const uint32_t high = greatest(uint32_t(value >> 32));
    return uint64_t(high) << 32 | greatest(value >> 32 == high ? uint32_t(value) : 0u);
  }

  // In three parts, each short enough for 1,024 threads to add up in one word.
  KERNELGEN_INLINE uint64_t sum(uint64_t value) {
    const uint32_t* parts = gather([&](uint32_t* cell) {
#pragma unroll
      for (int i = 0; i < 3; ++i) atomicAdd(cell + i, uint32_t(value >> 22 * i) & 0x3fffff);
    });
    return parts[0] + (uint64_t(parts[1]) << 22) + (uint64_t(parts[2]) << 44);
  }
};

}  // namespace kernelgen
