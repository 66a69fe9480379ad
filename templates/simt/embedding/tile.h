// Cuts a block's tile of the sorted entries into pieces of work.
//
// A run is the entries of one row. Pieces are counted from the start of their run, never from the
// start of a tile, so a row's order of summation depends on its own entries and nothing else.
#pragma once
#include "simt/search.h"
#include "common/embedding/entries.h"

namespace kernelgen {

constexpr int kThreads = 128;
constexpr int kMaxTile = 512;
constexpr int kPieceBits = 6, kPiece = 1 << kPieceBits;
constexpr int kShortRun = 2;
constexpr int kMediumRun = 8;
constexpr int kHeld = 2;  // the slices of a row that a lane keeps in registers

// Positions in the sorted entries.
struct Piece {
  int start, run_start, run_end;

  KERNELGEN_INLINE int size() const { return minimum(kPiece, run_end - start); }
};

// Lives in shared memory.
struct Tile {
  static constexpr int kTurns = divide_up(kMaxTile + kPiece, kThreads);

  Route routes[kMaxTile + kPiece];  // a piece may end in the next tile
  uint32_t keys[kMaxTile];
  LaneMask heads[kTurns * kThreads / kWaveLanes];  // a bit for each entry that begins a run here
  // The groups of one wave wait for each other, so pieces are listed by size.
  Piece long_pieces[kMaxTile / (kMediumRun + 1) + kMaxTile / kPiece + 2];
  uint32_t runs[kMaxTile];  // size << 16 | start: medium ones from the front, short from the back
  int long_count, medium_count, short_count;
  int first_run_start, last_run_end;

  // Call a barrier between this and cut(), and another before piece().
  KERNELGEN_INLINE void read(const int64_t* entries, const int64_t* all_routes, int count,
                             int start, int size) {
    const int reach = minimum(size + kPiece, count - start);
    int64_t own[kTurns];
    uint32_t previous[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = start + minimum(turn * kThreads + int(threadIdx.x), reach - 1);
      own[turn] = entries[at];
      previous[turn] = key_of(entries[maximum(at - 1, 0)]);
    }
    find_outer_ends(entries, count, start, start + size);
    Route own_routes[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) own_routes[turn] = route_of(own[turn], all_routes);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = turn * kThreads + threadIdx.x;
      if (at < reach) routes[at] = own_routes[turn];
      if (at < size) keys[at] = key_of(own[turn]);
      const LaneMask found = ballot(at == 0 || at >= size || key_of(own[turn]) != previous[turn]);
      if (wave_lane() == 0) heads[at / kWaveLanes] = found;
    }
  }

  // The thread at the head of each run lists the run's pieces that start in this tile.
  KERNELGEN_INLINE void cut(int start, int size) {
#pragma unroll 1
    for (int at = threadIdx.x; at < size; at += kThreads) {
      LaneMask later = heads[at / kWaveLanes] >> wave_lane();
      if (!(later & 1)) continue;
      int word = at / kWaveLanes;
      later = (later - 1) << wave_lane();  // the heads after this one; past `size`, all are set
      while (!later) later = heads[++word];
      const int end = word * kWaveLanes + first_lane(later);
      const int run_start = at == 0 ? first_run_start : start + at;
      const int run_end = end == size ? last_run_end : start + end;
      const int length = run_end - run_start;
      if (length > kMediumRun) {
        const int first = run_start + divide_up(start + at - run_start, kPiece) * kPiece;
#pragma unroll 1
        for (int piece = first; piece < start + end; piece += kPiece) {
          long_pieces[atomicAdd(&long_count, 1)] = {piece, run_start, run_end};
        }
      } else if (run_start >= start) {
        const int slot = length > kShortRun ? atomicAdd(&medium_count, 1)
                                            : kMaxTile - 1 - atomicAdd(&short_count, 1);
        runs[slot] = length << 16 | at;
      }
    }
  }

  KERNELGEN_INLINE int piece_count() const { return long_count + medium_count + short_count; }

  // The longest come first.
  KERNELGEN_INLINE Piece piece(int index, int start) const {
    if (index < long_count) return long_pieces[index];
    index -= long_count;
    const uint32_t run = runs[index < medium_count ? index : kMaxTile - 1 - (index - medium_count)];
    const int run_start = start + (run & 0xffff);
    return {run_start, run_start, run_start + int(run >> 16)};
  }

 private:
  // The first wave finds where the first run starts, and the second where the last one ends.
  KERNELGEN_INLINE void find_outer_ends(const int64_t* entries, int count, int start, int end) {
    const int wave = threadIdx.x / kWaveLanes;
    if (wave > 1) return;
    const int from = wave ? end - 1 : start, step = wave ? 1 : -1;
    const int room = wave ? count - end : start;
    const uint32_t key = key_of(entries[from]);
    const auto matches = [&](int steps) { return key_of(entries[from + step * steps]) == key; };
    // Most runs are short, so the first round doubles its distances.
    const int probe = 1 << minimum(wave_lane(), 30);
    int found = (1u << count_lanes(ballot(matches(minimum(probe, room)) & (probe <= room)))) / 2;
    const auto matches_beyond = [&](int at) { return matches(found + at + 1); };
    found += count_passing(minimum(found - 1, room - found), matches_beyond);
    if (wave_lane() > 0) return;
    (wave ? last_run_end : first_run_start) = from + step * found + wave;
    if (wave == 0) long_count = medium_count = short_count = 0;
  }
};

}  // namespace kernelgen
