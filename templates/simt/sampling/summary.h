// The first pass: the whole GPU reads the batch once, and summarizes each tile.
#pragma once
#include "simt/instructions.h"
#include "simt/overlap.h"
#include "simt/sampling/chunk.h"

namespace kernelgen {

constexpr int kThreads = 128;
constexpr int kTilesPerBlock = kThreads / kGroupLanes;
constexpr int64_t kCachedBytes = 32 << 20;  // a larger batch streams faster if it is not kept

// Without them the first pass is a third of the arithmetic, which shows on 16-bit rows.
KERNELGEN_INLINE bool needs_weights(const Rule& rule) { return rule.top_k == 0 || rule.joint; }

// What the first pass learns of a tile. Logits are weighed against the tile's own top, and
// probabilities are summed as they are. A tile with a bad value has an infinite top.
struct alignas(8) Summary {
  float top, weight;

  // A group calls this together. Until `store`, each of its threads has a part of the weight.
  template <class T>
  KERNELGEN_INLINE void add(const Chunk<T>& chunk, const Rule& rule) {
    const float earlier_top = top;
#pragma unroll
    for (const float value : chunk.values) top = quick_larger(top, value);
    bool is_good = top == top;
    if (!rule.logits) {
#pragma unroll
      for (const float value : chunk.values) is_good &= value >= 0;
    }
    top = is_good ? top : INFINITY;
    top = across<kGroupLanes>(top, [](float a, float b) { return fmaxf(a, b); });
    if (!needs_weights(rule)) return;
    if (rule.logits) {
      const Weights weights = Weights::under(rule).below(top);
      weight *= weights(earlier_top);
#pragma unroll
      for (const float value : chunk.values) weight += quick_exp2((value - weights.top) * weights.scale);
    } else {
#pragma unroll
      for (const float value : chunk.values) weight += value;
    }
  }

  KERNELGEN_INLINE void store(Summary* all, const Tiling& tiling, int64_t index, int tile) const {
    const float sum = across<kGroupLanes>(weight, Add{});
    if (group_lane() == 0 && tile < tiling.tiles) all[index * tiling.tiles + tile] = {top, sum};
  }
};

// Deals out the tiles of some rows, one to each group of a launch.
struct Sweep {
  int64_t blocks;
  uint32_t blocks_per_row;
  bool once;

  Sweep(int64_t rows, const Tiling& tiling, int64_t value_bytes)
      : blocks_per_row(divide_up(tiling.tiles, kTilesPerBlock)),
        once(rows * tiling.size * value_bytes > kCachedBytes) {
    blocks = rows * blocks_per_row;
  }

  KERNELGEN_INLINE int64_t row(uint32_t block) const { return block / blocks_per_row; }
  KERNELGEN_INLINE int tile(uint32_t block) const {
    return block % blocks_per_row * kTilesPerBlock + threadIdx.x / kGroupLanes;
  }
};

template <class AnyBatch>
__global__ void __launch_bounds__(kThreads)
    summarize_kernel(uint32_t first_block, AnyBatch batch, Sweep sweep, Summary* summaries) {
  wait_for_earlier_kernels(batch.rows == 1);
  const int64_t index = sweep.row(first_block + blockIdx.x);
  const int tile = sweep.tile(first_block + blockIdx.x);
  const auto row = batch.row(index);
  Summary summary = {row.nothing, 0};
  const auto add = [&](const auto& chunk) { summary.add(chunk, batch.rule(index)); };
  for_each_chunk(row, tile, add, sweep.once);
  summary.store(summaries, row, index, tile);
}

template <class AnyBatch>
void summarize(const AnyBatch& batch, Summary* summaries, Stream stream) {
  const Sweep sweep(batch.rows, batch.tiling, sizeof(typename decltype(batch.row(0))::Value));
  launch_in_slices(summarize_kernel<AnyBatch>, sweep.blocks, kThreads, stream, batch, sweep,
                   summaries);
}

}  // namespace kernelgen
