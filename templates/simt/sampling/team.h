// A block as the Team of common/sampling/search.h. Every function gives all threads one answer.
// A search is mostly straight-line code that runs once, so its time follows its length.
#pragma once
#include "simt/sampling/summary.h"
#include "simt/sampling/votes.h"
#include "common/sampling/search.h"

namespace kernelgen {

constexpr int kTeamThreads = 512;
constexpr int kTeamWaves = kTeamThreads / kWaveLanes;
constexpr int kOwned = kMaxTiles / kTeamThreads;  // the adjacent tiles, or bins, of a thread
constexpr int kFew = 128;                         // so few values that all pairs are compared
static_assert(Bins::kMost == kMaxTiles && kSamples == kMaxTiles);

KERNELGEN_INLINE int owned(int i) { return threadIdx.x * kOwned + i; }

struct Scratch {
  // An amount for each bin, tile or listed value, in halves: 64-bit atomics are slow here.
  alignas(16) uint32_t low[kMaxTiles], high[kMaxTiles];
  alignas(16) float values[kListSize];
  int tokens[kListSize];
  uint16_t chosen[kMaxTiles];
  Amount wave_totals[kTeamWaves];
  uint32_t cells[Votes::kCells][Votes::kWords];
  Place place;

  template <class Sum = Amount>
  KERNELGEN_INLINE Sum amount(int index) const {
    return Sum(Amount(high[index]) << 32 | low[index]);
  }

  template <class Sum>
  KERNELGEN_INLINE void set(int index, Sum amount) {
    low[index] = uint32_t(amount);
    if constexpr (sizeof(Sum) == 8) high[index] = amount >> 32;
  }

  template <class Sum>
  KERNELGEN_INLINE void add(int index, Sum amount) {
    const uint32_t before = atomicAdd(&low[index], uint32_t(amount));
    if constexpr (sizeof(Sum) == 8) {
      if (const uint32_t carry = (amount + before) >> 32) atomicAdd(&high[index], carry);
    }
  }
};

template <class AnyRow>
struct Team {
  using T = typename AnyRow::Value;

  Scratch& scratch;
  Votes votes;
  const AnyRow row;
  const Summary* const summaries;
  float tops[kOwned];
  float top, lowest_top;
  Mass mass;
  bool has_weights, is_listed = false;
  int listed = 0;

  // Only starts the loads, so that a caller's own loads overlap them. `begin` must follow.
  KERNELGEN_INLINE Team(Scratch& scratch, const AnyRow& row, const Summary* all, int64_t index)
      : scratch(scratch), votes(scratch.cells), row(row), summaries(all + index * row.tiles) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      tops[i] = owned(i) < row.tiles ? summaries[owned(i)].top : row.nothing;
    }
  }

  KERNELGEN_INLINE void begin(const Rule& rule) {
    mass = {Weights::under(rule), row.unit};  // divides while the loads are on their way
    has_weights = needs_weights(rule);
    __syncthreads();
    float highest = row.nothing, lowest = INFINITY;
#pragma unroll
    for (const float own : tops) {
      highest = fmaxf(highest, own);
      lowest = own > row.nothing ? fminf(lowest, own) : lowest;
    }
    const uint32_t* ends = votes.gather([&](uint32_t* cell) {
      atomicMax(cell, rank_of(highest));
      atomicMax(cell + 1, ~rank_of(lowest));
    });
    top = value_at(ends[0]);
    lowest_top = value_at(~ends[1]);
    mass.weights = mass.weights.below(top);
  }

  template <class Sum>
  KERNELGEN_INLINE Sum sum_of_earlier_threads(Sum own) {
    Sum running = own;
#pragma unroll
    for (int distance = 1; distance < kWaveLanes; distance *= 2) {
      const Sum earlier = shuffle_up(running, distance);
      if (wave_lane() >= distance) running += earlier;
    }
    const int wave = threadIdx.x / kWaveLanes, other_wave = threadIdx.x % kTeamWaves;
    if (wave_lane() == kWaveLanes - 1) scratch.wave_totals[wave] = running;
    __syncthreads();
    const Sum other = other_wave < wave ? scratch.wave_totals[other_wave] : 0;
    return running - own + across<kTeamWaves>(other, Add{});
  }

  template <class Sum>
  KERNELGEN_INLINE Place locate(Sum target) {
    Sum own = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) own += scratch.amount<Sum>(owned(i));
    Sum before = sum_of_earlier_threads(own);
    if (before < target && target <= before + own) {
      int index = owned(0);
      while (before + scratch.amount<Sum>(index) < target) before += scratch.amount<Sum>(index++);
      scratch.place = {index, before, scratch.amount<Sum>(index)};
    } else if (threadIdx.x == kTeamThreads - 1 && before < target) {
      scratch.place.index = -1;
    }
    __syncthreads();
    return scratch.place;
  }

  // Deals the tiles that reach `floor` out to the groups, each of which goes on until its
  // `body(tile, counter)` is false. Gives the last value of the counter, which all of them share.
  template <class Body>
  KERNELGEN_INLINE uint32_t for_each_tile(float floor, Body body) {
    uint32_t* cell = votes.next_cell();
    uint32_t count = 0;
#pragma unroll
    for (const float own : tops) count += own >= floor;
    uint32_t slot = count ? atomicAdd(cell, count) : 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (tops[i] >= floor) scratch.chosen[slot++] = owned(i);
    }
    __syncthreads();
    const int chosen = cell[0];
#pragma unroll 1
    for (int at = threadIdx.x / kGroupLanes; at < chosen; at += kTeamThreads / kGroupLanes) {
      if (!body(scratch.chosen[at], cell + 1)) break;
    }
    __syncthreads();
    return cell[1];
  }

  template <class Body>
  KERNELGEN_INLINE void for_each(int count, Body body) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < count; at += kTeamThreads) body(at);
  }

  KERNELGEN_INLINE float listed_value(int at) const { return scratch.values[at]; }
  KERNELGEN_INLINE int listed_token(int at) const { return scratch.tokens[at]; }

  template <class Body>
  KERNELGEN_INLINE void for_each_listed(float floor, Body body) {
    for_each(listed, [&](int at) {
      if (listed_value(at) >= floor) body(listed_value(at), listed_token(at));
    });
  }

  template <Source kSource, class Measure>
  KERNELGEN_INLINE Place histogram(Bins bins, Measure measure, SumOf<Measure> target) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) scratch.set(owned(i), SumOf<Measure>(0));
    const auto add = [&](float value, int = 0) {
      const uint32_t rank = rank_of(value);
      if (bins.holds(rank)) scratch.add(bins.index_of(rank), measure(value));
    };
    if constexpr (kSource == Source::kRow) {
      for_each_tile(value_at(bins.low), [&](int tile, uint32_t*) {
        for_each_chunk(row, tile, [&](const Chunk<T>& chunk) {
#pragma unroll
          for (const float value : chunk.values) add(value);
        });
        return true;
      });
    } else {
      __syncthreads();
      if constexpr (kSource == Source::kList) {
        for_each_listed(value_at(bins.low), add);
      } else if constexpr (kSource == Source::kSample) {
        float samples[kOwned];
#pragma unroll
        for (int i = 0; i < kOwned; ++i) samples[i] = row[row.sample(owned(i))];
#pragma unroll
        for (const float own : samples) add(own);
      } else {
#pragma unroll
        for (const float own : tops) add(own);
      }
      __syncthreads();
    }
    return locate(target);
  }

  KERNELGEN_INLINE bool list_from(float floor) {
    if (threadIdx.x < kFew) scratch.values[threadIdx.x] = row.nothing;  // pads a short list
    listed = for_each_tile(floor, [&](int tile, uint32_t* length) {
      uint32_t slot = 0;
      for_each_chunk(row, tile, [&](const Chunk<T>& chunk) {
        uint32_t found = 0;
#pragma unroll
        for (int i = 0; i < kHeld; ++i) found |= (chunk.values[i] >= floor) << i;
        if (found) slot = atomicAdd(length, __popc(found));
#pragma unroll 1
        for (; found && slot < kListSize; found &= found - 1, ++slot) {
          const int token = chunk.token(__ffs(found) - 1);
          scratch.tokens[slot] = token;
          scratch.values[slot] = row[token];
        }
      });
      return slot <= kListSize;
    });
    return is_listed = listed <= kListSize;
  }

  template <class Measure>
  KERNELGEN_INLINE float cutoff_in_list(Measure measure, SumOf<Measure> target, float floor) {
    if (listed > kFew) return narrow<Source::kList>(*this, measure, target, 0, floor, floor);
    constexpr bool kIsCount = std::is_same_v<Measure, Count>;
    if constexpr (!kIsCount) {
      if (threadIdx.x < kFew) scratch.set(threadIdx.x, measure(scratch.values[threadIdx.x]));
      __syncthreads();
    }
    constexpr int kSharers = kTeamThreads / kFew;  // threads for each value
    constexpr int kStep = 4;
    uint32_t dropped = rank_of(floor) - 1;  // the highest rank known to be
    if (int(threadIdx.x) - wave_lane() < listed * kSharers) {
      const float value = scratch.values[threadIdx.x / kSharers];
      SumOf<Measure> above = 0;
#pragma unroll 1
      for (int first = threadIdx.x % kSharers * kStep; first < listed; first += kSharers * kStep) {
        const auto others = read_pack<kStep>(scratch.values + first);
        const auto low = read_pack<kStep>(scratch.low + first);
        const auto high = read_pack<kStep>(scratch.high + first);
#pragma unroll
        for (int i = 0; i < kStep; ++i) {
          const Amount amount = kIsCount ? 1 : Amount(high.elements[i]) << 32 | low.elements[i];
          if (others.elements[i] > value) above += amount;
        }
      }
      if (across<kSharers>(above, Add{}) >= target) dropped = maximum(dropped, rank_of(value));
    }
    return value_at(votes.greatest(dropped) + 1);
  }

  KERNELGEN_INLINE Amount mass_in_list(float floor) {
    Amount sum = 0;
    for_each_listed(floor, [&](float value, int) { sum += mass(value); });
    return votes.sum(sum);
  }

  // A group calls this together.
  KERNELGEN_INLINE Amount weigh(int tile, float floor) const {
    float weight = 0;
    for_each_chunk(row, tile, [&](const Chunk<T>& chunk) {
      weight += chunk.weight_from(floor, mass.weights);
    });
    return mass.of_weight(group_sum(weight, kGroupLanes));
  }

  KERNELGEN_INLINE Amount sum_of_tiles() {
    Amount sum = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) sum += scratch.amount(owned(i));
    return votes.sum(sum);
  }

  KERNELGEN_INLINE Amount weigh_tiles(float floor) {
    const Weights weights = mass.weights;
    if (has_weights && floor == ground(*this)) {
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const float weight = tops[i] >= floor ? summaries[owned(i)].weight : 0;
        scratch.set(owned(i), mass.of_weight(weight * weights(weights.logits ? tops[i] : 1)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOwned; ++i) scratch.set(owned(i), Amount(0));
      for_each_tile(floor, [&](int tile, uint32_t*) {
        const Amount amount = weigh(tile, floor);
        if (group_lane() == 0) scratch.set(tile, amount);
        return true;
      });
    }
    return sum_of_tiles();
  }

  KERNELGEN_INLINE Amount reweigh_tiles(float floor, Amount budget) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (tops[i] < floor) scratch.set(owned(i), Amount(0));
    }
    const Amount total = sum_of_tiles();
    if (total < budget) return total;
    // What the tiles lose is counted in coarser units, rounded down, so that one word holds it.
    const int shift = maximum(33 - __clzll(total), 0);
    const uint32_t spare = (total - budget) >> shift;
    for_each_tile(floor, [&](int tile, uint32_t* shed) {
      const Amount amount = weigh(tile, floor);
      uint32_t so_far = 0;
      if (group_lane() == 0) {
        const Amount before = scratch.amount(tile), after = minimum(amount, before);
        scratch.set(tile, after);
        so_far = atomicAdd(shed, uint32_t((before - after) >> shift));
      }
      return shuffle(so_far, 0, kGroupLanes) <= spare;
    });
    return sum_of_tiles();
  }

  KERNELGEN_INLINE int tile_at(Amount target) { return maximum(locate(target).index, 0); }

  KERNELGEN_INLINE int first_top_tile() {
    uint32_t best = 0;
#pragma unroll
    for (int i = kOwned - 1; i >= 0; --i) best = tops[i] == top ? ~owned(i) : best;
    return ~votes.greatest(best);
  }

  template <class Bidder>
  KERNELGEN_INLINE int best_in_list(float floor, Bidder bidder) {
    Bid best = 0;
    for_each_listed(floor, [&](float value, int at) { best = maximum(best, bidder(value, at)); });
    return token_of(votes.greatest(best));
  }

  template <class Bidder>
  KERNELGEN_INLINE int best_in_tile(int tile, float floor, Bidder bidder) {
    Bid best = 0;
#pragma unroll 1
    for (int at = row.start_of(tile) + threadIdx.x; at < row.end_of(tile); at += kTeamThreads) {
      if (row[at] >= floor) best = maximum(best, bidder(row[at], at));
    }
    return token_of(votes.greatest(best));
  }
};

}  // namespace kernelgen
