// On a CPU a team is one thread, which takes a run of rows. Each pass after a row's first finds it
// in the cache. The runs depend on the shape alone, so the number of threads changes no bits.
#pragma once
#include "cpu/rowwise/vectors.h"

namespace kernelgen {

using Stream = void*;

constexpr int kMostTeams = 64;
constexpr int kLeastElements = 16384;  // of a team: fewer are not worth a thread

struct Team {
  int width;

  template <class Body, class... Reductions>
  KERNELGEN_INLINE void pass(const Body& body, Reductions&... reductions) const {
    constexpr int kBlock = 256 * kLanes;
    const int whole = width - width % kLanes;
    for (int column = 0; column < whole;) {
      const int stop = minimum(column + kBlock, whole);
      for (; column < stop; column += kLanes) body(Span{column, kLanes});
      (reductions.settle(), ...);
    }
    if (whole < width) {
      body(Span{whole, width % kLanes});
      (reductions.settle(), ...);
    }
  }

  template <class Reduction>
  KERNELGEN_INLINE float finish(const Reduction& reduction) const {
    return reduction.over_lanes();
  }

  KERNELGEN_INLINE bool is_leader() const { return true; }
};

template <class Kernel>
int64_t count_teams(const typename Kernel::Args& args) {
  const int least_rows = Kernel::kColumnSums ? 8 : 1;  // or its sums would cost more than its rows
  const int64_t rows = maximum(divide_up(kLeastElements, args.width), least_rows);
  return minimum(divide_up(args.rows, rows), kMostTeams);
}

template <class Kernel>
int64_t workspace_bytes(const typename Kernel::Args& args) {
  return ColumnSums::bytes<Kernel>(args, count_teams<Kernel>(args));
}

// `args` is a copy, so that no store can be thought to change it.
template <class Kernel>
KERNELGEN_LOOP void run_rows(const typename Kernel::Args args, int64_t first, int64_t stop,
                             ColumnSums sums) {
  const Team team = {int(args.width)};
  Kernel::for_each_column_sum(args, [&](int index, auto*) {
    __builtin_memset(sums[index], 0, sums.pitch * sizeof(float));
  });
  for (int64_t row = first; row < stop; ++row) Kernel::on_row(args, row, team, sums);
}

template <class Kernel>
int run(const typename Kernel::Args& args, Stream) {
  const int64_t teams = count_teams<Kernel>(args);
  parallel_for(teams, true, [&](int64_t team) {
    const int64_t first = args.rows * team / teams, stop = args.rows * (team + 1) / teams;
    run_rows<Kernel>(args, first, stop, ColumnSums::of<Kernel>(args, team));
  });
  Kernel::for_each_column_sum(args, [&](int index, auto* gradient) {
    constexpr int kColumns = 1024;
    const bool is_large = teams * args.width > 4 * kLeastElements;
    parallel_for(divide_up(args.width, kColumns), is_large, [&](int64_t part) {
      const int stop = minimum((part + 1) * kColumns, args.width);
      for (int column = part * kColumns; column < stop; column += kLanes) {
        const Span span = {column, minimum(stop - column, kLanes)};
        Floats total = 0.0f;
        for (int64_t team = 0; team < teams; ++team) {
          total += load(ColumnSums::of<Kernel>(args, team)[index], Span{column, kLanes});
        }
        write(gradient, span, total);
      }
    });
  });
  return 0;
}

}  // namespace kernelgen
