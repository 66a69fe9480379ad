// What a draw tells besides its token: log-probabilities, and the row's likeliest tokens.
#pragma once
#include "common/sampling/search.h"

namespace kernelgen {

// A greedy draw filters nothing, so it shows the row at temperature 1.
KERNELGEN_INLINE Rule shown(const Rule& rule) {
  return rule.temperature == 0 ? Rule::keeping_all(true) : rule;
}

// Logits as they were drawn from. The floor of a draw that failed is NaN.
struct Scores {
  float floor, temperature;

  KERNELGEN_INLINE float operator()(float value) const {
    return value >= floor ? value / temperature : floor == floor ? -INFINITY : NAN;
  }
};

// Under the distribution of some scores. It is NaN for raw logits that make none.
struct Logprob {
  Scores scores;
  float top, log_total;

  template <class Team>
  KERNELGEN_INLINE static Logprob of(Team& team, Scores scores) {
    const bool is_finite = fabsf(team.top) < INFINITY;
    return {scores, team.top, is_finite ? logf(weight_from(team, scores.floor)) : NAN};
  }

  KERNELGEN_INLINE float operator()(float value) const {
    return (value - top) / scores.temperature - log_total;
  }
};

// Bids for the first token after `last` that has this value.
struct NextTie {
  float tied;
  int last;

  KERNELGEN_INLINE Bid operator()(float value, int token) const {
    return value == tied && token > last ? bid(0, token) : 0;
  }
};

// Calls `put(place, token, value)` for up to `count` of the largest values from `floor` up. Of
// equal ones, the lower token comes first.
template <class Team, class Put>
KERNELGEN_INLINE void rank_top(Team& team, int count, float floor, Put put) {
  const float cutoff = maximum(top_k_cutoff(team, count), floor);
  const bool has_many_ties = !team.is_listed;
  if (__builtin_expect(has_many_ties, false)) team.list_from(next_above(cutoff));
  team.for_each(team.listed, [&](int at) {
    const float value = team.listed_value(at);
    const int token = team.listed_token(at);
    if (value < cutoff) return;
    int place = 0;
    for (int other = 0; other < team.listed; ++other) {
      const float rival = team.listed_value(other);
      place += (rival > value) | ((rival == value) & (team.listed_token(other) < token));
    }
    if (place < count) put(place, token, value);
  });
  if (!has_many_ties) return;
  for (int place = team.listed, tile = 0, last = -1; place < count && tile < team.row.tiles;) {
    const int token = team.best_in_tile(tile, cutoff, NextTie{cutoff, last});
    if (token == kNoToken) {
      ++tile;
      continue;
    }
    team.for_each(1, [&](int) { put(place, token, cutoff); });
    last = token;
    ++place;
  }
}

struct Reports {
  float *logprobs, *top_logprobs;
  void* top_tokens;
  int top_tokens_type, top_count;

  template <class Args>
  explicit Reports(const Args& args)
      : logprobs(args.logprobs),
        top_logprobs(args.top_logprobs),
        top_tokens(args.top_tokens),
        top_tokens_type(args.top_tokens_type),
        top_count(args.top_tokens && args.top_logprobs ? args.top_count : 0) {}

  KERNELGEN_INLINE void put(int64_t draw, int place, int token, float logprob) const {
    write_token(top_tokens, top_tokens_type, draw * top_count + place, token);
    top_logprobs[draw * top_count + place] = logprob;
  }

  KERNELGEN_INLINE void write_no_top(int64_t draw) const {
    for (int place = 0; place < top_count; ++place) put(draw, place, -1, NAN);
  }

  template <class Team>
  KERNELGEN_INLINE void write_drawn(Team& team, int64_t draw, int token, Logprob logprob) const {
    team.for_each(1, [&](int) { logprobs[draw] = logprob(team.row[token]); });
  }

  template <class Team>
  KERNELGEN_INLINE void write_top(Team& team, int64_t draw, Logprob logprob) const {
    const bool is_distribution = logprob.log_total == logprob.log_total;
    team.for_each(top_count, [&](int place) {
      put(draw, place, -1, is_distribution ? -INFINITY : NAN);
    });
    if (top_count == 0 || !is_distribution) return;
    rank_top(team, top_count, logprob.scores.floor, [&](int place, int token, float value) {
      put(draw, place, token, logprob(value));
    });
  }
};

template <class Team>
KERNELGEN_INLINE Scores find_scores(Team& team, const Rule& rule, int token) {
  const float floor = find_floor(team, rule), drawn = team.row[token];
  // A draw adds up top-p's mass in another way, so it may round a token at the boundary in.
  if (drawn < floor) team.is_listed = false;
  return {minimum(floor, drawn), rule.temperature};
}

}  // namespace kernelgen
