// A team is the threads that share a row, or one part of a wide row: some lanes of a wave, or a
// whole block.
#pragma once
#include "simt/rowwise/tiles.h"
#include "common/rowwise/plan.h"

namespace kernelgen {

constexpr int kMostThreads = 512;
constexpr int kSharedBlock = 128;  // the threads of a block that has several teams

// Here a group is a block, or a block for each part. A row is held if its team's registers take
// it all. Otherwise it is wide, and each pass reads it again, a tile at a time.
template <class Kernel>
struct Schedule : Plan<Kernel> {
  int team_size;
  int threads;
  bool is_wide;
};

// Each of `lanes` adjacent threads gets the total of them all.
template <class Total>
KERNELGEN_INLINE Total join_across(Total total, int lanes) {
  constexpr int kCount = sizeof(Total) / sizeof(float);
  const auto exchanged = [&](auto move) {
    auto numbers = bit_cast<Pack<float, kCount>>(total);
#pragma unroll
    for (int i = 0; i < kCount; ++i) numbers.elements[i] = move(numbers.elements[i]);
    return bit_cast<Total>(numbers);
  };
#pragma unroll
  for (int distance = 1; distance < kWaveLanes; distance *= 2) {
    if (distance >= lanes) break;
    total.join(exchanged([&](float own) { return shuffle_xor(own, distance, lanes); }));
  }
  // Only a sum has the same bits whichever of two comes first.
  if constexpr (std::is_same_v<Total, SumTotal>) return total;
  return exchanged([&](float own) { return shuffle(own, 0, lanes); });
}

template <class Kernel, bool kIsWide>
struct Team {
  static constexpr int kPieces = Kernel::kPieces;
  static constexpr bool kSumsColumns = Kernel::kColumnSums > 0;
  // Sums over rows stay in registers, so a thread must have the same columns in each of its rows.
  static constexpr bool kHasOneTile = !kIsWide || kSumsColumns || Kernel::kReductions == 0;

  const typename Kernel::Args& args;
  const Schedule<Kernel>& schedule;
  int thread;
  int part;
  int64_t row;
  int64_t row_step;
  Tile<kPieces> tile;
  int turn = 0;
  Floats column_sums[kSumsColumns ? Kernel::kColumnSums : 1][kPieces + 1];

  // A team has one row, unless it sums over rows.
  KERNELGEN_INLINE void run() {
    for_each_column_sum([&](int index) {
#pragma unroll
      for (int piece = 0; piece <= kPieces; ++piece) column_sums[index][piece] = 0.0f;
    });
    const int start = kIsWide ? part * schedule.part_columns : 0;
    tile = Tile<kPieces>::of(row, args.width, start, thread, schedule.team_size);
    for (; row < args.rows; row += row_step) {
      Kernel::on_row(args, row, *this);
      if constexpr (!kSumsColumns) break;
    }
  }

  template <class T>
  KERNELGEN_INLINE Row<T, kPieces> open(const T* matrix, int64_t stride) const {
    Row<T, kPieces> opened;
    opened.start = matrix + row * stride;
    if constexpr (!kIsWide) opened.fetch(tile);
    // The sums leave room for too few threads to hide the wait for memory.
    if (kSumsColumns && row + row_step < args.rows) {
      const T* next = opened.start + row_step * stride;
      tile.for_each_whole([&](Piece piece) { prefetch(next + piece.column); });
    }
    return opened;
  }

  template <class Fetch, class Body, class... Reductions>
  KERNELGEN_INLINE void pass(int stage, const Fetch& fetch, const Body& body, Reductions&...) const {
    if constexpr (kIsWide) {
      if (!schedule.makes_pass(stage)) return;
      const int stop = minimum(tile.first + schedule.part_columns, tile.stop);
      Tile<kPieces> each = tile;
      do {
        fetch(each);
        each.for_each(body);
        each = each.next();
      } while (!kHasOneTile && each.first < stop);
    } else {
      tile.for_each(body);
    }
  }

  // Every thread gets the same bits. In a split row's own round they are of no use yet.
  template <class Total>
  KERNELGEN_INLINE float finish(int stage, int reduction, Total own) {
    if (!kIsWide || schedule.makes_pass(stage)) own = join_team(own);
    if (kIsWide && schedule.is_split()) {
      Total* of_parts = schedule.template totals<Total>(args, row, reduction);
      if (stage == schedule.this_round && thread == 0) of_parts[part] = own;
      if (stage < schedule.this_round) own = join_all(of_parts, schedule.parts, kWaveLanes);
    }
    return own.result();
  }

  KERNELGEN_INLINE bool is_leader() const {
    return thread == 0 && (!kIsWide || (part == 0 && schedule.is_last_round()));
  }

  KERNELGEN_INLINE void add_to_columns(int index, Piece piece, Floats value) {
    column_sums[index][piece.index] += value;
  }

  // Leaves the sums of the block's teams in the workspace.
  KERNELGEN_INLINE void store_column_sums(int64_t group) const {
    __shared__ float of_teams[kSharedBlock * (kPieces * kLanes + 1)];
    const int width = args.width, teams = kIsWide ? 1 : schedule.threads / schedule.team_size;
    for_each_column_sum([&](int index) {
      float* of_group = schedule.column_sums(args, group, index);
      const auto store_to = [&](float* sums) {
        tile.for_each([&](Piece piece) { write(sums, piece, column_sums[index][piece.index]); });
      };
      if (teams == 1) return store_to(of_group);
      store_to(of_teams + threadIdx.x / schedule.team_size * width);
      __syncthreads();
      for (int column = threadIdx.x; column < width; column += kSharedBlock) {
        float sum = 0;
        for (int team = 0; team < teams; ++team) sum += of_teams[team * width + column];
        of_group[column] = sum;
      }
      __syncthreads();
    });
  }

  template <class Body>
  KERNELGEN_INLINE void for_each_column_sum(const Body& body) const {
    Kernel::for_each_column_sum(args, [&](int index, const void*) { body(index); });
  }

  template <class Total>
  static KERNELGEN_INLINE Total join_all(const Total* totals, int count, int lanes) {
    const int lane = threadIdx.x % lanes;
    Total total = lane < count ? totals[lane] : Total{};
#pragma unroll 1
    for (int at = lane + lanes; at < count; at += lanes) total.join(totals[at]);
    return join_across(total, lanes);
  }

  template <class Total>
  KERNELGEN_INLINE Total join_team(Total own) {
    if (!kIsWide && schedule.team_size <= kWaveLanes) return join_across(own, schedule.team_size);
    // Reductions take turns at two arrays, so that one barrier is enough for each.
    constexpr int kMostWaves = kMostThreads / kWaveLanes;
    __shared__ uint64_t memory[2][kMostWaves];
    Total* of_waves = reinterpret_cast<Total*>(memory[turn ^= 1]);
    own = join_across(own, kWaveLanes);
    if (wave_lane() == 0) of_waves[threadIdx.x / kWaveLanes] = own;
    __syncthreads();
    const int wave = threadIdx.x % kMostWaves;
    own = wave * kWaveLanes < schedule.team_size ? of_waves[wave] : Total{};
    return join_across(own, kMostWaves);
  }
};

}  // namespace kernelgen
