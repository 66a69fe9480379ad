// Finds a row's cutoff and draws from above it, without sorting.
//
// One pass has found the top, the largest value, of every tile. The k-th largest top is a floor
// under the k-th largest value, so about k tiles need a second look, and what they hold above the
// floor fits in a short list. Only when it does not is the whole row read again.
//
// A `Team` is whatever works on one row: a CPU thread or a GPU block. It has the members `row`,
// `top`, `lowest_top`, `mass` and `is_listed`, and these functions, which all its threads call:
//   histogram<source>(bins, measure, target)  the Place, from the highest bin down
//   list_from(floor)                          lists the values from `floor` up, if they fit
//   cutoff_in_list(measure, target, floor)    as `narrow` over the list, with no slack
//   mass_in_list(floor)
//   weigh_tiles(floor)                        notes each tile's mass from `floor` up; gives the sum
//   reweigh_tiles(floor, budget)              the same from a higher floor, but it may stop as soon
//                                             as the sum is below `budget`
//   tile_at(target)                           where the running sum of those reaches `target`
//   first_top_tile()
//   best_in_list(floor, bidder), best_in_tile(tile, floor, bidder)
//   for_each(count, body)                     shares the numbers below `count` out
// The list has `listed` entries, which any thread reads as `listed_value(at)`, `listed_token(at)`.
#pragma once
#include "common/sampling/measures.h"

namespace kernelgen {

constexpr int kListSize = 3328;  // what a GPU block's shared memory has room for

enum class Source { kTops, kSample, kList, kRow };

// The highest floor from which the source's amounts reach `target`, or a lower one from which they
// exceed it by no more than `slack`. It is `floor` if they fall short from `start` up.
template <Source kSource, class Team, class Measure>
KERNELGEN_INLINE float narrow(Team& team, Measure measure, SumOf<Measure> target,
                              SumOf<Measure> slack, float start, float floor) {
  for (Bins bins = Bins::between(rank_of(start), rank_of(team.top));;) {
    const Place place = team.template histogram<kSource>(bins, measure, target);
    if (place.index < 0) return floor;
    bins = bins.inside(place.index);
    target -= place.before;
    const SumOf<Measure> excess = place.amount - target;
    if (bins.low == bins.high || excess <= slack) return value_at(bins.low);
  }
}

// The floor that drops only tokens that cannot be drawn.
template <class Team>
KERNELGEN_INLINE float ground(const Team& team) {
  return next_above(team.row.nothing);
}

// A floor that very likely has k values above it, and not many more.
template <class Team>
KERNELGEN_INLINE float guess_floor(Team& team, uint32_t k) {
  const float expected = float(k) * kSamples / team.row.size;
  const uint32_t target = expected + 3 * sqrtf(expected) + 3;
  return narrow<Source::kSample>(team, Count{}, target, target / 4, ground(team), ground(team));
}

// A value is kept if the amounts of greater ones fall short of `target`. `room` is the excess over
// the target that the list is sure to hold.
template <class Team, class Measure>
KERNELGEN_INLINE float find_cutoff(Team& team, Measure measure, SumOf<Measure> target,
                                   SumOf<Measure> slack, SumOf<Measure> room) {
  constexpr bool kIsCount = std::is_same_v<Measure, Count>;
  float floor = narrow<Source::kTops>(team, measure, target, slack, team.lowest_top, ground(team));
  float start = floor;  // unless it is a guess, which spares the row's first histogram most values
  const bool should_guess = kIsCount && floor == ground(team) && team.row.size > 4 * kListSize;
  if (__builtin_expect(should_guess, false)) start = guess_floor(team, target);
  for (bool is_last_try = false;;) {
    const bool may_fit = start == floor && !(kIsCount && target > kListSize);
    if (may_fit && team.list_from(floor)) return team.cutoff_in_list(measure, target, floor);
    if (is_last_try) return floor;
    const float found = narrow<Source::kRow>(team, measure, target, room, start, floor);
    is_last_try = start == floor || found != floor;
    start = floor = found;
  }
}

template <class Team>
KERNELGEN_INLINE float top_k_cutoff(Team& team, int k) {
  return k ? find_cutoff(team, Count{}, k, k / 4 + 8, maximum(kListSize - k, 0)) : ground(team);
}

template <class Team>
KERNELGEN_INLINE float min_p_cutoff(const Team& team, const Rule& rule) {
  return rule.logits ? team.top + rule.temperature * logf(rule.min_p) : team.top * rule.min_p;
}

// Draws as if there were no top-p, then checks the token by weighing what lies above it. A rejected
// token becomes the next floor, which halves the mass on average: 1 + ln(1 / p) rounds in all.
template <class Team>
KERNELGEN_INLINE int draw_by_rejection(Team& team, float floor, Amount total, Amount budget,
                                       uint64_t key) {
  constexpr uint64_t kNextRound = 1ull << 32, kTileDraw = 2ull << 32;  // no token has these numbers
  for (;; key = mix(key, kNextRound)) {
    const int tile = team.tile_at(share_of(total, (mix(key, kTileDraw) >> 11) * 0x1p-53));
    const int token = team.best_in_tile(tile, floor, Race{team.mass.weights, key});
    if (budget == 0 || token == kNoToken || team.row[token] == team.top) return token;
    floor = next_above(team.row[token]);
    total = team.reweigh_tiles(floor, budget);
    if (total < budget) return token;
  }
}

template <class Team>
KERNELGEN_INLINE int draw_token(Team& team, const Rule& rule, uint64_t key) {
  if (!rule.admits(team.top)) return kBadValue;
  if (!rule.is_valid() || team.top == team.row.nothing) return kNoToken;
  if (rule.temperature == 0) return team.best_in_tile(team.first_top_tile(), team.top, First{});

  float floor = top_k_cutoff(team, rule.top_k);
  float shared_out = rule.joint ? ground(team) : floor;
  if (rule.min_p > 0) floor = maximum(floor, min_p_cutoff(team, rule));
  if (rule.min_p_first) shared_out = floor;

  Amount total = 0, budget = 0;  // no budget means no top-p
  if (rule.top_p < 1) {
    const bool is_in_list = team.is_listed && !rule.joint;
    total = is_in_list ? team.mass_in_list(shared_out) : team.weigh_tiles(shared_out);
    budget = share_of(total, rule.top_p);
  }
  if (team.is_listed) {
    if (budget) floor = team.cutoff_in_list(team.mass, budget, floor);
    return team.best_in_list(floor, Race{team.mass.weights, key});
  }
  if (budget == 0 || floor != shared_out) total = team.weigh_tiles(floor);
  return draw_by_rejection(team, floor, total, budget, key);
}

// The lowest value that a rule keeps, which a draw need not find. The rule is not joint.
template <class Team>
KERNELGEN_INLINE float find_floor(Team& team, const Rule& rule) {
  float floor = top_k_cutoff(team, rule.top_k);
  const float least = rule.min_p > 0 ? min_p_cutoff(team, rule) : floor;
  if (rule.min_p_first) floor = maximum(floor, least);
  if (rule.top_p < 1) {
    const Amount total = team.weigh_tiles(floor), budget = share_of(total, rule.top_p);
    floor = maximum(floor, find_cutoff(team, team.mass, budget, (total - budget) / 8, 0));
  }
  return maximum(floor, least);
}

// The mass from `floor` up, in weights.
template <class Team>
KERNELGEN_INLINE float weight_from(Team& team, float floor) {
  return float(team.is_listed ? team.mass_in_list(floor) : team.weigh_tiles(floor)) / team.row.unit;
}

// How a row is written out: the values from `floor` up are kept, and the rest become `dropped`.
struct Cut {
  Weights weights;
  float floor, factor, dropped;
  bool mask;

  KERNELGEN_INLINE float operator()(float value) const {
    return value >= floor ? (mask ? value : weights(value) * factor) : dropped;
  }
};

template <class Team>
KERNELGEN_INLINE Cut find_cut(Team& team, const Rule& rule, bool mask) {
  Cut cut = {team.mass.weights, NAN, 0, NAN, mask};
  if (!rule.is_valid() || !rule.admits(team.top)) return cut;
  cut.dropped = mask ? -INFINITY : 0;
  if (team.top == team.row.nothing) return cut;

  cut.floor = find_floor(team, rule);
  if (!mask) cut.factor = 1 / weight_from(team, cut.floor);
  return cut;
}

}  // namespace kernelgen
