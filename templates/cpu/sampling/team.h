// One thread as the Team of common/sampling/search.h.
#pragma once
#include <fenv.h>

#include <algorithm>
#include <numeric>

#include "cpu/sampling/lanes.h"
#include "common/sampling/search.h"

namespace kernelgen {

// The floor just above zero is subnormal, and torch.set_flush_denormal would make it zero.
struct KeepSubnormals {
  femode_t before;

  KeepSubnormals() {
    fegetmode(&before);
    fesetmode(FE_DFL_MODE);
  }
  ~KeepSubnormals() { fesetmode(&before); }
};

inline bool worth_threads(int64_t rows, int64_t work) { return rows * (work + 4096) > 100000; }

template <class AnyRow>
struct Team : KeepSubnormals {
  static constexpr int kMaxCombs = 8192;

  const AnyRow row;
  float top, lowest_top = INFINITY;
  Mass mass;
  bool is_listed = false;
  int listed = 0, combs = 0;
  float tops[kMaxTiles], comb_tops[kMaxCombs];
  Amount amounts[maximum(kMaxTiles, Bins::kMost)];  // of each tile, or each bin
  float values[kListSize];
  int tokens[kListSize];

  Team(AnyRow source, const Rule& rule) : row(source), top(source.nothing) {
    Ints is_good = ~Ints{};
    for (int tile = 0; tile < row.tiles; ++tile) {
      Vector highest = Floats(source.nothing).lanes;
      for_each_vector(source, tile, [&](Vector lanes, int) {
        highest = highest < lanes ? lanes : highest;
        is_good = lanes >= source.nothing ? is_good : Ints{};
      });
      tops[tile] = greatest_lane(highest);
      top = maximum(top, tops[tile]);
      note_top(tops[tile]);
    }
    if (lanes_where(~is_good)) top = INFINITY;
    mass = {Weights::under(rule).below(top), row.unit};
    const int wanted = 2 * rule.top_k;
    if (wanted > row.tiles && wanted <= minimum(kMaxCombs, row.size / 2)) comb(wanted);
  }

  // Too few tiles give top-k a poor floor, or none. The tops of combs then stand in for theirs:
  // a comb is the tokens that are equal modulo the number of combs.
  void comb(int at_least) {
    for (combs = 16; combs < at_least;) combs *= 2;
    std::fill_n(comb_tops, combs, row.nothing);
    for (int tile = 0; tile < row.tiles; ++tile) {
      for_each_vector(row, tile, [&](Vector lanes, int token) {
        const Span span = {token & (combs - 1), kLanes};
        store(comb_tops, span, maximum(load(comb_tops, span), Floats(lanes)));
      });
    }
    for (int at = 0; at < combs; ++at) note_top(comb_tops[at]);
  }

  KERNELGEN_INLINE void note_top(float value) {
    lowest_top = minimum(lowest_top, value > row.nothing ? value : INFINITY);
  }

  // Calls `body(value, token)` for a tile's values from `low` to `high`.
  template <class Body>
  KERNELGEN_INLINE void for_each_between(int tile, float low, float high, const Body& body) const {
    if (tops[tile] < low) return;
    for_each_vector(row, tile, [&](Vector lanes, int token) {
      uint32_t found = lanes_where(lanes >= low) & lanes_where(lanes <= high);
      for (; found; found &= found - 1) {
        const int lane = __builtin_ctz(found);
        if (token + lane < row.size) body(lanes[lane], token + lane);
      }
    });
  }

  Place locate(int count, Amount target) const {
    Amount before = 0;
    constexpr int kRun = 32;  // most bins are empty, so they are passed a few vectors at a time
    int index = 0;
    for (; index + kRun <= count; index += kRun) {
      Amount after = before;
      for (int i = 0; i < kRun; ++i) after += amounts[index + i];
      if (after >= target) break;
      before = after;
    }
    for (; index < count; before += amounts[index++]) {
      if (before + amounts[index] >= target) return {index, before, amounts[index]};
    }
    return {-1};
  }

  template <Source kSource, class Measure>
  Place histogram(Bins bins, Measure measure, Amount target) {
    const int count = bins.index_of(bins.low) + 1;
    std::fill_n(amounts, count, 0);
    const auto add = [&](float value, int = 0) {
      const uint32_t rank = rank_of(value);
      if (bins.holds(rank)) amounts[bins.index_of(rank)] += measure(value);
    };
    if constexpr (kSource == Source::kTops) {
      std::for_each_n(combs ? comb_tops : tops, combs ? combs : row.tiles, add);
    } else if constexpr (kSource == Source::kSample) {
      for (int i = 0; i < kSamples; ++i) add(row[row.sample(i)]);
    } else if constexpr (kSource == Source::kList) {
      std::for_each_n(values, listed, add);
    } else {
      const float low = value_at(bins.low), high = value_at(bins.high);
      for (int tile = 0; tile < row.tiles; ++tile) for_each_between(tile, low, high, add);
    }
    return locate(count, target);
  }

  bool list_from(float floor) {
    listed = 0;
    for (int tile = 0; tile < row.tiles && listed <= kListSize; ++tile) {
      for_each_between(tile, floor, top, [&](float value, int token) {
        if (listed++ >= kListSize) return;
        values[listed - 1] = value;
        tokens[listed - 1] = token;
      });
    }
    return is_listed = listed <= kListSize;
  }

  // Floors only rise, so what lies below this one leaves the list.
  template <class Measure>
  float cutoff_in_list(Measure measure, Amount target, float floor) {
    floor = narrow<Source::kList>(*this, measure, target, 0, floor, floor);
    int kept = 0;
    for (int at = 0; at < listed; ++at) {
      values[kept] = values[at];
      tokens[kept] = tokens[at];
      kept += values[at] >= floor;
    }
    listed = kept;
    return floor;
  }

  Amount mass_in_list(float floor) const {
    Amount sum = 0;
    for (int at = 0; at < listed; ++at) sum += values[at] >= floor ? mass(values[at]) : 0;
    return sum;
  }

  Amount mass_of(int tile, float floor) const {
    if (tops[tile] < floor) return 0;
    Vector weight = {};
    for_each_vector(row, tile, [&](Vector lanes, int) {
      weight += lanes >= floor ? weigh(mass.weights, lanes) : Vector{};
    });
    return mass.of_weight(sum_lanes(weight));
  }

  Amount weigh_tiles(float floor) {
    Amount sum = 0;
    for (int tile = 0; tile < row.tiles; ++tile) sum += amounts[tile] = mass_of(tile, floor);
    return sum;
  }

  Amount reweigh_tiles(float floor, Amount budget) {
    Amount sum = std::accumulate(amounts, amounts + row.tiles, Amount(0));
    for (int tile = 0; tile < row.tiles && sum >= budget; ++tile) {
      sum -= amounts[tile];
      sum += amounts[tile] = mass_of(tile, floor);
    }
    return sum;
  }

  template <class Body>
  void for_each(int count, const Body& body) const {
    for (int at = 0; at < count; ++at) body(at);
  }

  float listed_value(int at) const { return values[at]; }
  int listed_token(int at) const { return tokens[at]; }
  int tile_at(Amount target) const { return maximum(locate(row.tiles, target).index, 0); }
  int first_top_tile() const { return std::max_element(tops, tops + row.tiles) - tops; }

  template <class Bidder>
  int best_in_list(float floor, Bidder bidder) const {
    Bid best = 0;
    for (int at = 0; at < listed; ++at) {
      if (values[at] >= floor) best = maximum(best, bidder(values[at], tokens[at]));
    }
    return token_of(best);
  }

  template <class Bidder>
  int best_in_tile(int tile, float floor, Bidder bidder) const {
    Bid best = 0;
    for_each_between(tile, floor, top, [&](float value, int token) {
      best = maximum(best, bidder(value, token));
    });
    return token_of(best);
  }
};

}  // namespace kernelgen
