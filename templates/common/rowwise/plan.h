// How a call is shared out, and what its workspace holds. A platform chooses the numbers from the
// shape alone, and never from the device, because they decide the order of the sums.
#pragma once
#include "common/base.h"

namespace kernelgen {

// The rows go to groups of threads, and a wide row is cut into parts. A row that has several parts
// takes one round for each pass: a part leaves its totals in the workspace, and the next round
// joins them. Each group sums the per-column gradients of its own rows, and the groups' sums are
// added up last.
template <class Kernel>
struct Plan {
  using Args = typename Kernel::Args;
  static constexpr int kTotalBytes = 8;  // of the largest in totals.h

  int64_t groups;
  int parts;
  int part_columns;
  int this_round = 0;

  KERNELGEN_HOST_INLINE bool is_split() const { return Kernel::kReductions > 0 && parts > 1; }
  KERNELGEN_HOST_INLINE int rounds() const { return is_split() ? Kernel::kStages : 1; }
  KERNELGEN_HOST_INLINE bool is_last_round() const { return this_round == rounds() - 1; }
  KERNELGEN_HOST_INLINE bool makes_pass(int stage) const { return !is_split() || stage == this_round; }

  // A last round that writes only per-row values needs one part of each row.
  KERNELGEN_HOST_INLINE int busy_parts() const {
    return is_last_round() && !Kernel::kWritesElements ? 1 : parts;
  }

  static KERNELGEN_HOST_INLINE int64_t pitch(const Args& args) {
    return divide_up(args.width, 16) * 16;
  }

  KERNELGEN_HOST_INLINE int64_t column_sum_bytes(const Args& args) const {
    return groups * Kernel::kColumnSums * pitch(args) * int64_t(sizeof(float));
  }

  int64_t workspace_bytes(const Args& args) const {
    const int64_t totals = is_split() ? args.rows * Kernel::kReductions * parts : 0;
    return column_sum_bytes(args) + totals * kTotalBytes;
  }

  static KERNELGEN_INLINE float* column_sums(const Args& args, int64_t group, int index) {
    const int64_t start = (group * Kernel::kColumnSums + index) * pitch(args);
    return reinterpret_cast<float*>(args.workspace) + start;
  }

  // One for each part of the row.
  template <class Total>
  KERNELGEN_INLINE Total* totals(const Args& args, int64_t row, int reduction) const {
    static_assert(sizeof(Total) <= kTotalBytes);
    const int64_t start = (row * Kernel::kReductions + reduction) * parts * kTotalBytes;
    return reinterpret_cast<Total*>(args.workspace + column_sum_bytes(args) + start);
  }
};

}  // namespace kernelgen
