// One cache line of a directory's hash table.
#pragma once
#include "common/base.h"

namespace kernelgen {

constexpr int kBucketCells = 7;

struct alignas(64) Bucket {
  int64_t cells[kBucketCells];  // a tag that is not 0 above a slot, or else 0
  int64_t passed;               // the ids that found it full, and lie further on
};

}  // namespace kernelgen
