// The columns of a row that one thread has, and how it reads, writes and reduces them.
#pragma once
#include "simt/rowwise/instructions.h"
#include "common/rowwise/totals.h"

namespace kernelgen {

// `kLanes` adjacent columns, or a single one at the edge of a row. `index` is its place in a tile.
struct Piece : Span {
  int index;
};

// Pieces start where a contiguous tensor is aligned. The few columns before the first and after
// the last are edges, which go one to a thread. Which thread has a column follows from the shape,
// so a tensor that lies otherwise gives the same bits, only more slowly.
template <int kPieces>
struct Tile {
  int first;  // column of its first piece
  int step;
  int stop;
  int edge;  // a column, or negative

  // For one of `size` threads that share the pieces from column `start` on.
  static KERNELGEN_INLINE Tile of(int64_t row, int width, int start, int thread, int size) {
    const int head = minimum(int((0u - uint32_t(row) * width) % kLanes), width);
    const int stop = head + (width - head) / kLanes * kLanes;
    const int edge = thread < head ? thread : stop + thread - head;
    const bool has_edge = start == 0 && edge < width;
    return {head + start + thread * kLanes, size * kLanes, stop, has_edge ? edge : -1};
  }

  KERNELGEN_INLINE Tile next() const { return {first + kPieces * step, step, stop, -1}; }

  template <class Body>
  KERNELGEN_INLINE void for_each_whole(const Body& body) const {
#pragma unroll
    for (int index = 0; index < kPieces; ++index) {
      if (first + index * step < stop) body(Piece{{first + index * step, kLanes, true}, index});
    }
  }

  template <class Body>
  KERNELGEN_INLINE void for_each(const Body& body) const {
    for_each_whole(body);
    if (edge >= 0) body(Piece{{edge, 1, false}, kPieces});
  }
};

// The most edges that any row of this width has.
inline int count_edges(int width) {
  const int rest = width % kLanes, longest_head = kLanes - (rest & -rest);
  return minimum(rest && longest_head > rest ? rest + kLanes : rest, width);
}

// A piece's elements as they lie in memory. Nothing waits for a load until they are widened.
template <class T>
using Words = Pack<uint32_t, sizeof(T) * kLanes / 4>;

template <class T>
KERNELGEN_INLINE bool starts_pack(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(Words<T>) == 0;
}

template <class T>
KERNELGEN_INLINE Words<T> read_aligned(const T* address) {
  return read_pack<sizeof(Words<T>) / 4>(reinterpret_cast<const uint32_t*>(address));
}

template <class T>
KERNELGEN_INLINE Words<T> read_unaligned(const T* address) {
  Pack<T, kLanes> pack;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) pack.elements[i] = address[i];
  return bit_cast<Words<T>>(pack);
}

template <class T>
KERNELGEN_INLINE Floats widen_words(Words<T> words) {
  return make_floats([&](int i) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const uint32_t word = words.elements[i / 2];
      return bit_cast<float>(i % 2 ? word & 0xffff0000u : word << 16);
    } else {
      return widen(bit_cast<Pack<T, kLanes>>(words).elements[i]);
    }
  });
}

// A row of an input, with one tile of it in registers.
template <class T, int kPieces>
struct Row {
  const T* start;
  Words<T> pieces[kPieces];
  T edge;

  KERNELGEN_INLINE void fetch(const Tile<kPieces>& tile) {
    if (starts_pack(start + tile.first)) {
      tile.for_each_whole([&](Piece at) { pieces[at.index] = read_aligned(start + at.column); });
    } else {
      tile.for_each_whole([&](Piece at) { pieces[at.index] = read_unaligned(start + at.column); });
    }
    if (tile.edge >= 0) edge = start[tile.edge];
  }
};

// A function that fetches a tile of each of these rows.
template <class... Rows>
KERNELGEN_INLINE auto reading(Rows&... rows) {
  return [&]([[maybe_unused]] const auto& tile) { (rows.fetch(tile), ...); };
}

template <class T, int kPieces>
KERNELGEN_INLINE Floats read(const Row<T, kPieces>& row, Piece piece) {
  return piece.packed ? widen_words<T>(row.pieces[piece.index]) : Floats(widen(row.edge));
}

// For a per-column input, which is in the cache.
template <class T>
KERNELGEN_INLINE Floats read(const T* row, Piece piece) {
  const T* address = row + piece.column;
  if (!piece.packed) return widen(*address);
  return widen_words<T>(starts_pack(address) ? read_aligned(address) : read_unaligned(address));
}

template <class T>
KERNELGEN_INLINE void write(T* row, Piece piece, Floats value) {
  T* address = row + piece.column;
  if (!piece.packed) return write_one(address, value.lanes[0]);
  Pack<Pack<T, 2>, kLanes / 2> pairs;
#pragma unroll
  for (int i = 0; i < kLanes; i += 2) {
    pairs.elements[i / 2] = narrow_pair<T>(value.lanes[i], value.lanes[i + 1]);
  }
  const auto pack = bit_cast<Pack<T, kLanes>>(pairs);
  if (starts_pack(address)) return write_pack(address, pack);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) address[i] = pack.elements[i];
}

KERNELGEN_INLINE Floats column_numbers(Piece piece) {
  return make_floats([&](int i) { return float(piece.column) + i; });
}

KERNELGEN_INLINE float sum_of(Floats value, Piece piece) {
  return piece.packed ? sum_lanes(value) : value.lanes[0];
}

KERNELGEN_INLINE float largest_of(Floats value, Piece piece) {
  const auto join = [](float a, float b) { return quick_larger(a, b); };
  return piece.packed ? join_lanes(value, join) : value.lanes[0];
}

// A reduction `take`s each of a thread's pieces.
struct Sum : SumTotal {
  KERNELGEN_INLINE void take(Floats value, Piece piece) { sum += sum_of(value, piece); }
  KERNELGEN_INLINE SumTotal total() const { return *this; }
};

using Pick = PickWith<Sum>;

struct Max : MaxTotal {
  KERNELGEN_INLINE void take(Floats value, Piece piece) { join({largest_of(value, piece)}); }
  KERNELGEN_INLINE MaxTotal total() const { return *this; }
};

struct Exponentials : ExponentialsTotal {
  KERNELGEN_INLINE void take(Floats x, Piece piece) {
    raise_to(largest_of(x, piece));
    const auto term = [&](int i) { return exponential_below_one(x.lanes[i] - largest); };
    sum += sum_of(make_floats(term), piece);
  }
  KERNELGEN_INLINE ExponentialsTotal total() const { return *this; }
};

}  // namespace kernelgen
