// The weights of an id that has no row. They are the same bits on every backend.
#pragma once
#include "common/rounding.h"

namespace kernelgen {

// `row_seed` is `mix(table's seed, id)`. A `uniform` value lies within `center` +- `scale`.
// Otherwise four uniform 16-bit numbers are summed, for a bell whose deviation is `scale`.
// Integers and one fused operation round one way only.
KERNELGEN_INLINE float draw_one(uint64_t row_seed, int64_t column, float center, float scale,
                                bool uniform) {
  const uint64_t bits = mix(row_seed, column);
  const uint64_t pairs = (bits & 0x0000ffff0000ffffull) + (bits >> 16 & 0x0000ffff0000ffffull);
  const int bell = int(uint32_t(pairs) + uint32_t(pairs >> 32)) - 2 * 0xffff;
  const int flat = int(bits >> 40 | 1) - (1 << 23);
  constexpr float kInverseDeviation = 1.7320508f / 0x10000;
  const int chosen = (flat & -int(uniform)) | (bell & (uniform - 1));  // so that loops vectorise
  return fmaf(chosen * (uniform ? 0x1p-23f : kInverseDeviation), scale, center);
}

}  // namespace kernelgen
