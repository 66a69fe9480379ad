// Stands in for templates/hopper/instructions.h in the host emulator, as the PTX manual describes
// each instruction. Whatever runs in the background happens at the last moment that is allowed, and
// a copy spoils its destination at the first. A call on the deleted line does nothing.
#pragma once
#include <deque>
#include <functional>
#include <utility>

// A private copy, to which this adds numbered barriers. It poisons this library's thread-locals.
#define thread_local
#include "scheduler.cpp"
#undef thread_local
#include "simt/platform.h"

#define KERNELGEN_GROUP_PRODUCTS
#define CALLER int line = __builtin_LINE()
#define UNLESS_DELETED if (emulator::keeps_barrier(line))

namespace kernelgen {

struct Block {
  float at[8];
};

template <class T>
struct Packed {
  uint32_t quarters[4];
};

using SharedAddress = uint32_t;

namespace chip {

struct Background {
  std::vector<std::function<void()>> open;
  std::deque<decltype(open)> closed;

  void close() { closed.push_back(std::exchange(open, {})); }
  void wait(size_t pending) {
    for (; closed.size() > pending; closed.pop_front()) {
      for (const auto& work : closed.front()) work();
    }
  }
};

struct Barrier {
  int arrived;
  std::vector<int> waiting;
};

constexpr size_t kSharedBytes = 227 << 10;
alignas(1024) inline char shared[kSharedBytes], seen_by_groups[kSharedBytes];
inline Background copies[emulator::kMaxThreads], products[emulator::kMaxThreads];
inline bool is_fenced[emulator::kMaxThreads], turns[emulator::kMaxThreads];
inline Barrier barriers[16];
inline unsigned threads_started;
inline int processors = emulator::kProcessors;

struct Words {
  uint32_t at[4];
  uint16_t half(int i) const { return at[i / 2] >> i % 2 * 16; }
};

// What every lane of the warp passed. It lasts until the warp's next call but one.
inline const Words* gather(Words own) {
  static Words all[2][emulator::kMaxThreads];
  Words* values = all[turns[threadIdx.x] ^= 1];
  values[threadIdx.x] = own;
  emulator::vote(false, 32, {__FILE__, __LINE__});
  return values + threadIdx.x / 32 * 32;
}

// Of a quarter that the lanes hold in word `quarter`.
inline uint16_t element(const Words* lanes, int quarter, int row, int column) {
  return lanes[row * 4 + column / 2].half(quarter * 2 + column % 2);
}

// This lane's pair of an 8 x 8 matrix, or of its transpose.
template <class Element>
uint32_t own_pair(bool flip, Element at) {
  const int row = wave_lane() / 4, column = wave_lane() % 4 * 2;
  return flip ? at(column, row) | uint32_t(at(column + 1, row)) << 16
              : at(row, column) | uint32_t(at(row, column + 1)) << 16;
}

// The two rows of a left factor that this lane's sums need.
template <class T>
struct LeftRows {
  float at[2][16];

  explicit LeftRows(Packed<T> a) {
    const Words* lanes = gather(bit_cast<Words>(a));
    for (int i = 0; i < 32; ++i) {
      const int quarter = i / 16 + i % 16 / 8 * 2;
      at[i / 16][i % 16] = to_float(T{element(lanes, quarter, wave_lane() / 4, i % 8)});
    }
  }

  template <class Right>
  void add_to(float* sums, int count, Right right) const {
    for (int i = 0; i < count; ++i) {
      const int column = i / 4 * 8 + wave_lane() % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k) sums[i] += at[i / 2 % 2][k] * to_float(T{right(column, k)});
    }
  }
};

inline void arrive(int id, int threads, bool waits, int line) {
  Barrier& barrier = barriers[id];
  emulator::Thread& self = emulator::threads[threadIdx.x];
  if (waits) barrier.waiting.push_back(threadIdx.x);
  self.waits_for = waits;
  self.place = {"a numbered barrier", line};
  if (++barrier.arrived == threads) {
    for (const int index : std::exchange(barrier, {}).waiting) {
      emulator::threads[index].waits_for = 0;
      emulator::wake(emulator::threads[index]);
    }
  }
  if (!waits) emulator::wake(self);
  emulator::run_next(self.fiber);
}

}  // namespace chip

extern "C" __attribute__((visibility("default"))) void set_processors(int count) {
  chip::processors = count;
}

template <class Kernel, class... Args>
void launch_on_chip(Kernel kernel, dim3 blocks, dim3 threads, size_t bytes, Stream stream,
                    Args... args) {
  if (bytes > chip::kSharedBytes) abort();
  chip::threads_started = 0;
  launch(kernel, blocks, threads, 0, stream, args...);
}
#define launch launch_on_chip

// Every thread starts here.
inline void* dynamic_shared_memory() {
  using namespace chip;
  if (threads_started++ % blockDim.x == 0) {
    memset(shared, 0xff, kSharedBytes);
    memset(seen_by_groups, 0xff, kSharedBytes);
    for (Barrier& barrier : barriers) barrier = {};
  }
  copies[threadIdx.x] = products[threadIdx.x] = {};
  is_fenced[threadIdx.x] = turns[threadIdx.x] = false;
  return shared;
}

inline int multiprocessor_count() { return chip::processors; }
inline SharedAddress shared_address(const void* at) { return (const char*)at - chip::shared; }
inline float quick_exp2(float x) { return exp2f(x); }
inline void prefetch_line(const void*) {}
inline void pin(const void*) {}

template <class T>
uint32_t pack_pair(float low, float high) {
  return from_float<T>(low).bits | uint32_t(from_float<T>(high).bits) << 16;
}

inline uint32_t transpose_quarter(uint32_t pair) {
  const chip::Words* lanes = chip::gather(chip::Words{{pair}});
  return chip::own_pair(true, [&](int row, int i) { return chip::element(lanes, 0, row, i); });
}

template <bool kFlip>
void load_quarters(uint32_t (&quarters)[4], SharedAddress own_row) {
  const chip::Words* rows = chip::gather(*(chip::Words*)(chip::shared + own_row));
  for (int q = 0; q < 4; ++q) {
    quarters[q] = chip::own_pair(kFlip, [&](int row, int i) { return rows[8 * q + row].half(i); });
  }
}

template <bool kFlip>
void store_quarters(const uint32_t (&q)[4], SharedAddress own_row) {
  const chip::Words* lanes = chip::gather(chip::Words{{q[0], q[1], q[2], q[3]}});
  for (int i = 0, row = wave_lane() % 8; i < 8; ++i) {
    ((uint16_t*)(chip::shared + own_row))[i] =
        chip::element(lanes, wave_lane() / 8, kFlip ? i : row, kFlip ? row : i);
  }
}

template <class T>
void multiply_half(float* sums, Packed<T> a, uint32_t left, uint32_t right) {
  const chip::LeftRows<T> rows(a);
  const chip::Words* lanes = chip::gather(chip::Words{{left, right}});
  rows.add_to(sums, 4, [&](int row, int k) { return chip::element(lanes, k / 8, row, k % 8); });
}

inline void start_copy(SharedAddress destination, const void* source, bool is_present) {
  uint4* piece = (uint4*)(chip::shared + destination);
  memset(piece, 0xff, 16);
  const auto copy = [=] { *piece = is_present ? *(const uint4*)source : uint4{}; };
  chip::copies[threadIdx.x].open.push_back(copy);
}

inline void close_copy_batch(CALLER) { UNLESS_DELETED chip::copies[threadIdx.x].close(); }

template <int kPending>
void wait_for_copies(CALLER) {
  UNLESS_DELETED chip::copies[threadIdx.x].wait(kPending);
}

inline void signal_barrier(int id, int threads, CALLER) {
  UNLESS_DELETED chip::arrive(id, threads, false, line);
}

inline void wait_at_barrier(int id, int threads, CALLER) {
  UNLESS_DELETED chip::arrive(id, threads, true, line);
}

inline void publish_to_groups(CALLER) {
  UNLESS_DELETED memcpy(chip::seen_by_groups, chip::shared, chip::kSharedBytes);
}

#define group_sync() (emulator::keeps_barrier(__LINE__) ? group_sync() : void())
#define open_product_batch(...) (chip::is_fenced[threadIdx.x] = emulator::keeps_barrier(__LINE__))

inline void close_product_batch(CALLER) { UNLESS_DELETED chip::products[threadIdx.x].close(); }

template <int kPending, int kBlocks>
void wait_for_products(Block (&)[kBlocks], CALLER) {
  UNLESS_DELETED chip::products[threadIdx.x].wait(kPending);
  chip::is_fenced[threadIdx.x] = false;
}

template <int kBlocks, bool kAdd, bool kFlip, class T>
void start_group_product(Block* sums, Packed<T> a, SharedAddress corner) {
  const chip::LeftRows<T> rows(chip::is_fenced[threadIdx.x] ? a : Packed<T>{});
  chip::products[threadIdx.x].open.push_back([=] {
    if (!kAdd) memset(sums, 0, kBlocks * sizeof(Block));
    rows.add_to((float*)sums, 8 * kBlocks, [&](int row, int k) {
      const SharedAddress plain = corner + (kFlip ? k * 128 + row * 2 : row * 128 + k * 2);
      const SharedAddress address = plain ^ (plain >> 7 & 7) << 4;
      const uint16_t seen = *(uint16_t*)(chip::seen_by_groups + address);
      return seen == *(uint16_t*)(chip::shared + address) ? seen : uint16_t(0xffff);  // or a race
    });
  });
}

}  // namespace kernelgen
