// A call's rows, settings and seeds, as the sampling kernels see them.
#pragma once
#include <float.h>

#include "common/rounding.h"

namespace kernelgen {

// A row is cut into tiles of whole chunks. The cut depends on the row's length alone, so a draw
// does not depend on the batch around it.
constexpr int kChunk = 128;
constexpr int kMaxTiles = 2048;
constexpr int kSamples = 2048;

struct Tiling {
  int size, tile_size, tiles;
  float unit;  // a weight of 1 in fixed point: as fine as lets a whole row's sum fit in 63 bits

  // Evenly spread tokens, in runs of four that share a cache line. The row must have more.
  KERNELGEN_INLINE int sample(int i) const { return int64_t(i / 4 * 4) * size / kSamples + i % 4; }
  KERNELGEN_INLINE int start_of(int tile) const { return tile * tile_size; }
  KERNELGEN_INLINE int end_of(int tile) const { return minimum(start_of(tile + 1), size); }
};

inline Tiling tiling_for(int size) {
  const int tile_size = kChunk * divide_up(size, kChunk * kMaxTiles);
  return {size, tile_size, divide_up(size, tile_size), ldexpf(1, 61 - ilogb(size))};
}

// A row that `kIsProcessed` derives from this one, and changes the values as they are loaded:
//   process(values, span)              what most tokens become, in lanes
//   marked(span), patch(values, ...)   puts in the values of the others
template <class T>
struct Row : Tiling {
  using Value = T;
  static constexpr bool kIsProcessed = false;

  const T* values;
  int64_t stride;
  float nothing;  // the value of a token that cannot be drawn

  KERNELGEN_INLINE float operator[](int token) const { return to_float(values[token * stride]); }
};

KERNELGEN_INLINE bool is_share(float value) { return value >= 0 && value <= 1; }

struct Rule {
  bool logits, joint;
  float temperature, top_p, min_p;
  int top_k;  // 0 if it drops nothing, and negative if it is out of range
  bool min_p_first = false;

  KERNELGEN_INLINE static Rule keeping_all(bool logits) { return {logits, false, 1, 1, 0, 0}; }

  KERNELGEN_INLINE bool has_good_temperature() const {
    return temperature >= 0 && temperature <= FLT_MAX;
  }
  KERNELGEN_INLINE bool is_valid() const {
    return has_good_temperature() && top_k >= 0 && is_share(top_p) && is_share(min_p);
  }

  // Of a row's largest value, which is infinite if the row holds a bad one.
  KERNELGEN_INLINE bool admits(float top) const { return top < (logits ? INFINITY : 0x1p64f); }
};

struct Setting {
  const float* per_row;
  float shared;

  KERNELGEN_INLINE float operator[](int64_t row) const { return per_row ? per_row[row] : shared; }
};

template <class T>
struct Batch {
  const T* values;
  int64_t rows, row_stride, stride;
  Tiling tiling;
  bool logits;
  Setting temperature, top_p;
  const void* top_k;
  int top_k_type;
  int64_t shared_top_k;
  Setting min_p = {};
  bool joint = false;

  template <class Args>
  Batch(const Args& args, bool logits)
      : values(args.values),
        rows(args.rows),
        row_stride(args.values_stride0),
        stride(args.values_stride1),
        tiling(tiling_for(args.vocabulary)),
        logits(logits),
        temperature{args.temperature, args.shared_temperature},
        top_p{args.top_p, args.shared_top_p},
        top_k(args.top_k),
        top_k_type(args.top_k_type),
        shared_top_k(args.shared_top_k) {}

  bool keeps_all() const { return !top_k && !shared_top_k && !top_p.per_row && top_p.shared == 1; }

  KERNELGEN_INLINE Row<T> row(int64_t index) const {
    return {tiling, values + index * row_stride, stride, logits ? -INFINITY : 0.0f};
  }

  KERNELGEN_INLINE Rule rule(int64_t index) const {
    const int64_t k = top_k ? read_index(top_k, top_k_type, index) : shared_top_k;
    const int useful_k = k >= tiling.size || k == -1 ? 0 : maximum(k, -1);
    return {logits, joint, temperature[index], top_p[index], min_p[index], useful_k};
  }
};

template <class T, class DrawArgs>
Batch<T> batch_to_draw_from(const DrawArgs& args) {
  Batch<T> batch(args, args.logits);
  batch.min_p = {args.min_p, args.shared_min_p};
  batch.joint = args.joint;
  return batch;
}

// A draw fails with one of these in place of its token.
constexpr int kNoToken = -1, kBadValue = -2;

struct Seeds {
  const int64_t *seed, *offset;
  int64_t shared_seed, shared_offset;
  bool own_seed, own_offset;

  template <class Args>
  KERNELGEN_HOST_INLINE explicit Seeds(const Args& args)
      : seed(args.seed),
        offset(args.offset),
        shared_seed(args.shared_seed),
        shared_offset(args.shared_offset),
        own_seed(args.seed_count > 1),
        own_offset(args.offset_count > 1) {}

  // The source of all of a draw's randomness. With a seed of its own, its position has no say.
  KERNELGEN_INLINE uint64_t key_of(int64_t draw) const {
    const int64_t its_seed = seed ? seed[own_seed ? draw : 0] : shared_seed;
    const int64_t its_offset = offset ? offset[own_offset ? draw : 0] : shared_offset;
    return mix(mix(mix(0, its_seed), its_offset), own_seed ? 0 : draw);
  }
};

// The counterpart of `read_index`.
KERNELGEN_INLINE void write_token(void* data, int type, int64_t position, int token) {
  if (type) {
    static_cast<int64_t*>(data)[position] = token;
  } else {
    static_cast<int32_t*>(data)[position] = token;
  }
}

// A call's draws, whichever entry it came through.
struct Draws : Seeds {
  int64_t count, rows;
  const void* indices;
  void* tokens;
  bool* valid;
  int indices_type, tokens_type;

  template <class Args>
  explicit Draws(const Args& args)
      : Seeds(args),
        count(args.draws),
        rows(args.rows),
        indices(args.indices),
        tokens(args.tokens),
        valid(args.valid),
        indices_type(args.indices_type),
        tokens_type(args.tokens_type) {}

  KERNELGEN_INLINE int64_t index_of(int64_t draw) const {
    return indices ? read_index(indices, indices_type, draw) : draw;
  }

  KERNELGEN_INLINE bool is_row(int64_t index) const { return index >= 0 && index < rows; }

  KERNELGEN_INLINE void store(int64_t draw, int token) const {
    write_token(tokens, tokens_type, draw, maximum(token, 0));
    if (valid) valid[draw] = token >= 0;
  }
};

}  // namespace kernelgen
