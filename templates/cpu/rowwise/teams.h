// On a CPU a team is one thread, which takes a run of rows, or one part of each if they are few
// and wide. Each pass after a row's first finds it in the cache.
#pragma once
#include "cpu/rowwise/reductions.h"
#include "common/rowwise/plan.h"

namespace kernelgen {

constexpr int kMostTeams = 64;
constexpr int kLeastElements = 16384;  // of a team: fewer are not worth a thread

// A pass reads its rows where they lie, so there is nothing to fetch.
template <class... Rows>
KERNELGEN_INLINE int reading(Rows...) {
  return 0;
}

template <class Kernel>
Plan<Kernel> plan_for(const typename Kernel::Args& args) {
  const int least_rows = Kernel::kColumnSums ? 8 : 1;  // or its sums would cost more than its rows
  const int64_t rows = maximum(divide_up(kLeastElements, args.width), least_rows);
  const int64_t groups = minimum(divide_up(args.rows, rows), kMostTeams);
  const int64_t most_parts = args.width / Kernel::kLeastSplitWidth;
  const int64_t parts = minimum(most_parts, kMostTeams / maximum(groups, 1));
  const int part_columns = divide_up(args.width, 64 * maximum(parts, 1)) * 64;
  return {groups, int(divide_up(args.width, part_columns)), part_columns};
}

template <class Kernel>
struct Team {
  const typename Kernel::Args& args;
  Plan<Kernel> plan;
  int64_t group;
  int part;
  int first = part * plan.part_columns;
  int stop = minimum(first + plan.part_columns, args.width);
  int64_t row = 0;

  template <class T>
  KERNELGEN_INLINE const T* open(const T* matrix, int64_t stride) const {
    return matrix + row * stride;
  }

  template <class Fetch, class Body, class... Reductions>
  KERNELGEN_INLINE void pass(int stage, const Fetch&, const Body& body,
                             Reductions&... reductions) const {
    if (!plan.makes_pass(stage)) return;
    constexpr int kBlock = 256 * kLanes;
    const int rest = uint32_t(stop) % kLanes, whole = stop - rest;
    for (int column = first; column < whole;) {
      const int block_stop = minimum(column + kBlock, whole);
      if constexpr (sizeof...(Reductions) == 1) {  // such a pass is short, and its loop counts
        for (; column + kTurns * kLanes <= block_stop; column += kTurns * kLanes) {
#pragma GCC unroll 4
          for (int turn = 0; turn < kTurns; ++turn) {
            body(Piece{{column + turn * kLanes, kLanes}, turn});
          }
        }
      }
      for (; column < block_stop; column += kLanes) body(Piece{{column, kLanes}});
      (reductions.settle(), ...);
    }
    if (rest) {
      body(Piece{{whole, rest}});
      (reductions.settle(), ...);
    }
  }

  // In a split row's own round the result is of no use yet.
  template <class Total>
  KERNELGEN_INLINE float finish(int stage, int reduction, Total own) const {
    if (!plan.is_split()) return own.result();
    Total* of_parts = plan.template totals<Total>(args, row, reduction);
    if (stage == plan.this_round) of_parts[part] = own;
    Total total;
    for (int at = 0; at < plan.parts && stage < plan.this_round; ++at) total.join(of_parts[at]);
    return total.result();
  }

  KERNELGEN_INLINE bool is_leader() const { return part == 0 && plan.is_last_round(); }

  KERNELGEN_INLINE void add_to_columns(int index, Span span, Floats value) const {
    float* sums = plan.column_sums(args, group, index);
    store(sums, span, load(sums, span) + value);
  }
};

// `args` is a copy, so that no store can be thought to change it.
template <class Kernel>
KERNELGEN_LOOP void run_team(const typename Kernel::Args args, Plan<Kernel> plan, int64_t group,
                             int part) {
  Team<Kernel> team = {args, plan, group, part};
  Kernel::for_each_column_sum(args, [&](int index, auto* gradient) {
    const size_t bytes = (divide_up(team.stop, kLanes) * kLanes - team.first) * sizeof(float);
    float* sums = plan.column_sums(args, group, index);
    if (plan.is_last_round()) __builtin_memset(sums + team.first, 0, bytes);
  });
  const int64_t stop = args.rows * (group + 1) / plan.groups;
  for (team.row = args.rows * group / plan.groups; team.row < stop; ++team.row) {
    Kernel::on_row(args, team.row, team);
  }
}

template <class Kernel>
int run(const typename Kernel::Args& args, Stream) {
  Plan<Kernel> plan = plan_for<Kernel>(args);
  for (; plan.this_round < plan.rounds(); ++plan.this_round) {
    const int parts = plan.busy_parts();
    parallel_for(plan.groups * parts, true, [&](int64_t team) {
      run_team<Kernel>(args, plan, team / parts, team % parts);
    });
  }
  Kernel::for_each_column_sum(args, [&](int index, auto* gradient) {
    constexpr int kColumns = 1024;
    const bool is_large = plan.groups * args.width > 4 * kLeastElements;
    parallel_for(divide_up(args.width, kColumns), is_large, [&](int64_t part) {
      const int stop = minimum((part + 1) * kColumns, args.width);
      for (int column = part * kColumns; column < stop; column += kLanes) {
        Floats total = 0.0f;
        for (int64_t group = 0; group < plan.groups; ++group) {
          total += load(plan.column_sums(args, group, index), Span{column, kLanes});
        }
        write(gradient, Span{column, minimum(stop - column, kLanes)}, total);
      }
    });
  });
  return 0;
}

}  // namespace kernelgen
