// What a lookup records for the update. genscript/operators/embedding.py describes the format.
#pragma once
#include "common/base.h"

namespace kernelgen {

KERNELGEN_INLINE int64_t pack(uint32_t high, uint32_t low) { return uint64_t(high) << 32 | low; }
KERNELGEN_INLINE uint32_t key_of(int64_t entry) { return uint64_t(entry) >> 32; }

// Where one id's gradient starts, and what to apply to it.
struct alignas(8) Route {
  uint32_t detail;  // the bits of a scale; under max pooling, the id's position
  uint32_t start;
};

KERNELGEN_INLINE Route route_of(int64_t entry, const int64_t* routes) {
  const uint32_t payload = uint32_t(entry);
  return routes ? bit_cast<Route>(routes[payload]) : Route{bit_cast<uint32_t>(1.0f), payload};
}

}  // namespace kernelgen
