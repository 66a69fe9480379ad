// Chooses how threads share a call's rows, and launches them. The numbers suit an H100.
#pragma once
#include "simt/rowwise/teams.h"

namespace kernelgen {

constexpr int kWideThreads = 256;
constexpr int kBusyBlocks = 528;           // of wide teams, enough to keep memory busy
constexpr int kMultiprocessors = 132;
constexpr int kSummingThreads = 512;  // of each. More would only leave more sums to add up
constexpr int kLeastTeam = 8;  // a team reads whole cache lines if it can
constexpr int kMostPartTiles = 64;           // or a thread's sum would lose its small terms

template <class Kernel>
Schedule<Kernel> plan_for(const typename Kernel::Args& args) {
  const int width = args.width, pieces = width / kLanes;
  const int wanted = maximum(divide_up(pieces, Kernel::kPieces), minimum(pieces, kLeastTeam));
  Schedule<Kernel> schedule = {{0, 1, width}};
  schedule.is_wide = wanted > (Kernel::kReductions ? kMostThreads : kWideThreads);
  if (schedule.is_wide) {
    const bool reads_twice = Kernel::kStages + Kernel::kWritesElements > 2;
    schedule.team_size = reads_twice ? kMostThreads : kWideThreads;  // fewer rows fill the cache
    const int tile_columns = schedule.team_size * Kernel::kPieces * kLanes;
    const int tiles = divide_up(pieces * kLanes, tile_columns);
    const int64_t parts =
        width < Kernel::kLeastSplitWidth ? 1 : kBusyBlocks / maximum(args.rows, 1);
    const int part_tiles = minimum(divide_up(tiles, maximum(parts, 1)), kMostPartTiles);
    schedule.part_columns = tile_columns * (Team<Kernel, true>::kHasOneTile ? 1 : part_tiles);
    schedule.parts = divide_up(pieces * kLanes, schedule.part_columns);
  } else if (wanted > kWaveLanes) {
    schedule.team_size = divide_up(wanted, kWaveLanes) * kWaveLanes;
  } else {
    schedule.team_size = lanes_for(maximum(wanted, count_edges(width)));
  }
  schedule.threads = schedule.team_size > kWaveLanes ? schedule.team_size : kSharedBlock;
  schedule.groups = divide_up(args.rows, schedule.threads / schedule.team_size);
  if (Kernel::kColumnSums) {
    const int apart = width % kLanes ? kLanes : 1;  // rows that are so far apart have the same edges
    const int blocks = kMultiprocessors * (kSummingThreads / schedule.threads);
    const int most = maximum(blocks / schedule.parts / apart, 1) * apart;
    schedule.groups = minimum(schedule.groups, most);
  }
  return schedule;
}

template <class Kernel, bool kIsWide>
__global__ void KERNELGEN_RESIDENT(kMostThreads, Kernel::kResident)
    rows_kernel(const typename Kernel::Args args, const Schedule<Kernel> schedule,
                int64_t first_group) {
  const uint32_t parts = kIsWide ? schedule.busy_parts() : 1;
  const int64_t group = first_group + blockIdx.x / parts;
  const uint32_t size = schedule.team_size;
  const bool is_shared = !kIsWide && size <= kWaveLanes;
  const int shift = is_shared ? lowest_bit(size) : 0, teams = is_shared ? kSharedBlock >> shift : 1;
  const int own = is_shared ? threadIdx.x >> shift : 0;
  const int thread = threadIdx.x - own * size, part = blockIdx.x % parts;
  const int64_t row = group * teams + own;
  Team<Kernel, kIsWide> team = {args, schedule, thread, part, row, schedule.groups * teams};
  team.run();
  if constexpr (Kernel::kColumnSums > 0) {
    if (!kIsWide || schedule.is_last_round()) team.store_column_sums(group);
  }
}

// Adds up the groups' sums. A block has `columns` columns, and the threads of each share the groups.
template <class Kernel>
__global__ void __launch_bounds__(kMostThreads)
    columns_kernel(const typename Kernel::Args args, int groups, int columns) {
  __shared__ float shares[kMostThreads];
  const int64_t column = int64_t(blockIdx.x) * columns + threadIdx.x % columns;
  float sum = 0;
  if (column < args.width) {
#pragma unroll 8
    for (int group = threadIdx.x / columns; group < groups; group += kMostThreads / columns) {
      sum += Plan<Kernel>::column_sums(args, group, blockIdx.y)[column];
    }
  }
  shares[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= columns || column >= args.width) return;
  for (int at = threadIdx.x + columns; at < kMostThreads; at += columns) sum += shares[at];
  Kernel::for_each_column_sum(args, [&](int index, auto* gradient) {
    if (index == blockIdx.y) write_one(gradient + column, sum);
  });
}

template <class Kernel>
int run(const typename Kernel::Args& args, Stream stream) {
  Schedule<Kernel> schedule = plan_for<Kernel>(args);
  const auto kernel = schedule.is_wide ? rows_kernel<Kernel, true> : rows_kernel<Kernel, false>;
  for (; schedule.this_round < schedule.rounds(); ++schedule.this_round) {
    const int parts = schedule.busy_parts();
    const int64_t most = kMostLaunchThreads / kMostThreads / parts;
    for (int64_t first = 0; first < schedule.groups; first += most) {
      const int64_t blocks = minimum(schedule.groups - first, most) * parts;
      launch(kernel, blocks, schedule.threads, 0, stream, args, schedule, first);
    }
  }
  if constexpr (Kernel::kColumnSums > 0) {
    int columns = kMostThreads;  // down to one sector, until a thread has at most eight groups
    while (columns > 8 && schedule.groups * columns > 8 * kMostThreads) columns /= 2;
    const dim3 blocks(divide_up(args.width, columns), Kernel::kColumnSums);
    launch(columns_kernel<Kernel>, blocks, kMostThreads, 0, stream, args, schedule.groups, columns);
  }
  return launch_status();
}

}  // namespace kernelgen
