// Cuts a block's tile of the sorted entries into pieces of work.
//
// A run is the entries of one row. Pieces are counted from the start of their run, never from the
// start of a tile, so a row's order of summation depends on its own entries and nothing else.
#pragma once
#include "simt/platform.h"
#include "common/embedding/entries.h"

namespace kernelgen {

constexpr int kThreads = 128;
constexpr int kMaxTile = 512;
constexpr int kPiece = 32;
constexpr int kShortRun = 3;

// Positions in the sorted entries.
struct Piece {
  int start, run_start, run_end;

  KERNELGEN_INLINE int size() const { return minimum(kPiece, run_end - start); }
  KERNELGEN_INLINE bool is_whole_run() const { return run_end - run_start <= kPiece; }
};

// How many entries beyond `from`, in the direction `step` of 1 or -1, share its key. There are
// `room` entries that way. A whole wave searches together.
KERNELGEN_INLINE int count_same_key(const int64_t* entries, int from, int step, int room) {
  const uint32_t key = key_of(entries[from]);
  const auto count_matches = [&](int64_t distance) {
    return count_lanes(ballot(distance <= room && key_of(entries[from + step * distance]) == key));
  };
  const int doublings = count_matches(int64_t(1) << minimum(wave_lane(), 31));
  int found = (1u << doublings) / 2;
  for (int span = found; span > 1;) {  // the answer is below found + span
    span = divide_up(span, kWaveLanes);
    found += span * count_matches(found + int64_t(span) * (wave_lane() + 1));
  }
  return found;
}

// Lives in shared memory.
struct Tile {
  Route routes[kMaxTile + kPiece];  // a piece may end in the next tile
  uint32_t keys[kMaxTile];
  Piece parts[2 * kMaxTile / kPiece + 1];  // of the runs that have several pieces
  // Whole runs, as size << 16 | start. Short ones fill the array from the back: the groups of one
  // wave wait for each other, so they should get runs of similar size.
  uint32_t runs[kMaxTile];
  int part_count, long_count, short_count;
  int first_run_start, last_run_end;

  // Call a barrier between this and cut(), and another before piece().
  KERNELGEN_INLINE void read(const int64_t* entries, const int64_t* all_routes, int count,
                             int start, int size) {
    const int reach = minimum(size + kPiece, count - start);
#pragma unroll
    for (int turn = 0; turn < divide_up(kMaxTile + kPiece, kThreads); ++turn) {
      const int at = turn * kThreads + threadIdx.x;
      if (at >= reach) continue;
      const int64_t entry = entries[start + at];
      routes[at] = route_of(entry, all_routes);
      if (at < size) keys[at] = key_of(entry);
    }
    const int wave = threadIdx.x / kWaveLanes, end = start + size;
    if (wave == 0) {
      const int before = count_same_key(entries, start, -1, start);
      if (wave_lane() == 0) {
        first_run_start = start - before;
        part_count = long_count = short_count = 0;
      }
    } else if (wave == 1) {
      const int after = count_same_key(entries, end - 1, 1, count - end);
      if (wave_lane() == 0) last_run_end = end + after;
    }
  }

  // The thread at the head of each run lists the run's pieces that start in this tile.
  KERNELGEN_INLINE void cut(int start, int size) {
    for (int at = threadIdx.x; at < size; at += kThreads) {
      const uint32_t key = keys[at];
      if (at > 0 && keys[at - 1] == key) continue;
      int last = at, step = 1;
      for (; last + step < size && keys[last + step] == key; step *= 2) last += step;
      for (step /= 2; step > 0; step /= 2) {
        if (last + step < size && keys[last + step] == key) last += step;
      }
      const int run_start = at == 0 ? first_run_start : start + at;
      const int run_end = last == size - 1 ? last_run_end : start + last + 1;
      const int length = run_end - run_start;
      if (length > kPiece) {
        const int first = run_start + divide_up(start + at - run_start, kPiece) * kPiece;
        for (int piece = first; piece <= start + last; piece += kPiece) {
          parts[atomicAdd(&part_count, 1)] = {piece, run_start, run_end};
        }
      } else if (run_start >= start) {
        const int slot = length > kShortRun ? atomicAdd(&long_count, 1)
                                            : kMaxTile - 1 - atomicAdd(&short_count, 1);
        runs[slot] = length << 16 | at;
      }
    }
  }

  KERNELGEN_INLINE int piece_count() const { return part_count + long_count + short_count; }

  // The longest come first.
  KERNELGEN_INLINE Piece piece(int index, int start) const {
    if (index < part_count) return parts[index];
    index -= part_count;
    const uint32_t run = runs[index < long_count ? index : kMaxTile - 1 - (index - long_count)];
    const int run_start = start + (run & 0xffff);
    return {run_start, run_start, run_start + int(run >> 16)};
  }
};

}  // namespace kernelgen
