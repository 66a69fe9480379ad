// A team takes one row at a time: a few lanes of a wave if rows are narrow, and otherwise a block.
// Each thread has the same columns in every row and pass, so it alone touches their sums.
#pragma once
#include "simt/floats.h"
#include "common/rowwise/elements.h"

namespace kernelgen {

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWaveLanes;
constexpr int kMostWaveColumns = 1024;  // a wider row gets a block

// The device's own functions are already quick.
template <class T>
KERNELGEN_INLINE T quick_exponential(T a) {
  return exponential(a);
}

template <class T>
KERNELGEN_INLINE T quick_logarithm(T a) {
  return logarithm(a);
}

struct Team {
  int size;
  int width;
  bool is_packed;

  template <class Body, class... Reductions>
  KERNELGEN_INLINE void pass(const Body& body, Reductions&... reductions) const {
    for (int column = (threadIdx.x & (size - 1)) * kLanes; column < width; column += size * kLanes) {
      body(Span{column, minimum(width - column, kLanes), is_packed});
    }
    (reductions.settle(), ...);
  }

  // Every thread of the team gets the same bits.
  template <class Reduction>
  KERNELGEN_INLINE float finish(const Reduction& reduction) const {
    __shared__ float of_waves[kWaves];
    const int lanes = minimum(size, kWaveLanes);
    float value = reduction.over_lanes();
    for (int distance = 1; distance < lanes; distance *= 2) {
      value = Reduction::join(value, shuffle_xor(value, distance, lanes));
    }
    if (size <= kWaveLanes) return shuffle(value, 0, lanes);  // a maximum may be 0 or -0
    if (wave_lane() == 0) of_waves[threadIdx.x / kWaveLanes] = value;
    __syncthreads();
    value = of_waves[0];
    for (int wave = 1; wave < kWaves; ++wave) value = Reduction::join(value, of_waves[wave]);
    __syncthreads();
    return value;
  }

  KERNELGEN_INLINE bool is_leader() const { return (threadIdx.x & (size - 1)) == 0; }
};

inline int team_size(int64_t width) {
  return width > kMostWaveColumns ? kThreads : lanes_for(divide_up(width, kLanes));
}

// It depends on the shape alone, and not on the device, because it decides the order of the sums.
template <class Kernel>
int64_t count_teams(const typename Kernel::Args& args) {
  constexpr int64_t kMostSums = 1 << 22;  // for one gradient, so 16 MiB
  const int64_t most = minimum(divide_up(kMostSums, args.width), 8192);
  return minimum(args.rows, Kernel::kColumnSums ? most : 1 << 20);
}

template <class Kernel>
int64_t workspace_bytes(const typename Kernel::Args& args) {
  return ColumnSums::bytes<Kernel>(args, count_teams<Kernel>(args));
}

template <class Kernel>
__global__ void KERNELGEN_RESIDENT(kThreads, 2)
    rows_kernel(typename Kernel::Args args, Team team, int64_t teams) {
  const int64_t own = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / team.size;
  if (own >= teams) return;
  const ColumnSums sums = ColumnSums::of<Kernel>(args, own);
  Kernel::for_each_column_sum(args, [&](int index, const void*) {
    team.pass([&](Span span) { store(sums[index], span, 0.0f); });
  });
  for (int64_t row = own; row < args.rows; row += teams) Kernel::on_row(args, row, team, sums);
}

// A wave adds up the teams' sums of one column.
template <class Kernel>
__global__ void __launch_bounds__(kThreads)
    columns_kernel(typename Kernel::Args args, int64_t teams) {
  const int64_t first = int64_t(blockIdx.x) * kWaves + threadIdx.x / kWaveLanes;
  for (int64_t column = first; column < args.width; column += int64_t(gridDim.x) * kWaves) {
    Kernel::for_each_column_sum(args, [&](int index, auto* gradient) {
      float total = 0;
      for (int64_t team = wave_lane(); team < teams; team += kWaveLanes) {
        total += ColumnSums::of<Kernel>(args, team)[index][column];
      }
      total = group_sum(total);
      if (wave_lane() == 0) write_one(gradient + column, total);
    });
  }
}

template <class Kernel>
int run(const typename Kernel::Args& args, Stream stream) {
  const Team team = {team_size(args.width), int(args.width), Kernel::is_aligned(args, kLanes)};
  const int64_t teams = count_teams<Kernel>(args), blocks = divide_up(teams * team.size, kThreads);
  if (blocks) launch(rows_kernel<Kernel>, blocks, kThreads, 0, stream, args, team, teams);
  if constexpr (Kernel::kColumnSums > 0) {
    const int64_t column_blocks = minimum(divide_up(args.width, kWaves), 1 << 16);
    launch(columns_kernel<Kernel>, column_blocks, kThreads, 0, stream, args, teams);
  }
  return launch_status();
}

}  // namespace kernelgen
