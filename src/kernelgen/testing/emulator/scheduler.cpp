#include "scheduler.h"

#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

enum Order { kForward, kReversed, kSeeded };
constexpr int kPoison = 0xff;  // a NaN in every float type, and -1
constexpr int kVotes = -1;     // in place of a source thread

struct Thread {
  Fiber fiber;
  dim3 index;
  int rank;  // 0 runs first
  bool has_returned;
  int waits_for;  // the size of the group, or 0
  Place place;
  int source;
  uint64_t value, result;
};

std::mutex one_launch_at_a_time;
Order order;
std::mt19937 generator;
uint32_t deleted_barrier;
thread_local int status;
thread_local char message[512];

const Launch* launch;
void* shared;
Fiber host;
Thread threads[kMaxThreads];
int thread_count, current, running_count;
std::vector<int> by_rank;
uint64_t runnable[kMaxThreads / 64];  // by rank

// Groups form a binary tree over the threads, with the block at its root.
struct Group {
  int waiting, returned;
} groups[2 * kMaxThreads];

Group& group_of(int thread, int size) { return groups[(kMaxThreads + thread) >> __builtin_ctz(size)]; }

template <class... Values>
void fail(const char* format, Values... values) {
  if (!status) snprintf(message, sizeof message, format, values...);
  status = 1;
}

template <class... Values>
void abandon(const char* format, Values... values) {
  fail(format, values...);
  threads[current].fiber.switch_to(host);
}

void wake(const Thread& thread) { runnable[thread.rank / 64] |= uint64_t(1) << thread.rank % 64; }

void run_next(Fiber& from) {
  for (int word = 0; word * 64 < thread_count; ++word) {
    if (!runnable[word]) continue;
    current = by_rank[word * 64 + __builtin_ctzll(runnable[word])];
    runnable[word] &= runnable[word] - 1;
    threadIdx = threads[current].index;
    if (&from != &threads[current].fiber) from.switch_to(threads[current].fiber);
    return;
  }
  for (int index = 0; running_count && index < thread_count; ++index) {
    const Thread& stuck = threads[index];
    if (!stuck.waits_for) continue;
    abandon("deadlock: thread %d waits at %s:%d for threads that wait elsewhere", index,
            stuck.place.file, stuck.place.line);
  }
  from.switch_to(host);
}

void release_if_complete(int member, int size) {
  Group& group = group_of(member, size);
  const int first = member & -size, end = std::min(first + size, thread_count);
  if (!group.waiting || group.waiting + group.returned < end - first) return;
  group.waiting = 0;

  uint64_t votes = 0;
  const Place* place = nullptr;
  for (int index = first; index < end; ++index) {
    const Thread& thread = threads[index];
    if (thread.has_returned) continue;
    if (place && place->line != thread.place.line) {
      abandon("divergence: threads that must meet wait at %s:%d and at %s:%d", place->file,
              place->line, thread.place.file, thread.place.line);
    }
    place = &thread.place;
    votes += thread.value << (size == kMaxThreads ? 0 : index & (launch->wave_lanes - 1));
  }
  for (int index = first; index < end; ++index) {
    Thread& thread = threads[index];
    if (thread.has_returned) continue;
    if (thread.source == kVotes) {
      thread.result = votes;
    } else if (thread.source >= end || threads[thread.source].has_returned) {
      memset(&thread.result, kPoison, sizeof thread.result);
    } else {
      thread.result = threads[thread.source].value;
    }
    thread.waits_for = 0;
    wake(thread);
  }
}

uint64_t meet(uint64_t value, int source, int size, Place place) {
  Thread& thread = threads[current];
  thread.value = value;
  thread.source = source;
  thread.waits_for = size;
  thread.place = place;
  ++group_of(current, size).waiting;
  release_if_complete(current, size);
  run_next(thread.fiber);
  return thread.result;
}

void check_group(int lanes, Place place) {
  if (lanes < 1 || lanes > launch->wave_lanes || lanes & (lanes - 1)) {
    abandon("%s:%d: %d lanes are not a group", place.file, place.line, lanes);
  }
}

void thread_main() {
  Fiber::arrive();
  launch->body(launch->closure);
  threads[current].has_returned = true;
  --running_count;
  for (int size = 2; size <= kMaxThreads; size *= 2) {
    ++group_of(current, size).returned;
    release_if_complete(current, size);
  }
  run_next(threads[current].fiber);
}

std::vector<int> in_order(size_t count) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == kReversed) std::reverse(items.begin(), items.end());
  if (order == kSeeded) std::shuffle(items.begin(), items.end(), generator);
  return items;
}

uint64_t volume(dim3 shape) { return uint64_t(shape.x) * shape.y * shape.z; }

dim3 coordinates(unsigned index, dim3 shape) {
  return {index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y};
}

void run_block() {
  memset(groups, 0, sizeof groups);
  memset(runnable, 0, sizeof runnable);
  by_rank = in_order(thread_count);
  for (int rank = 0; rank < thread_count; ++rank) {
    Thread& thread = threads[by_rank[rank]];
    thread.fiber.reset(thread_main, by_rank[rank]);
    thread.rank = rank;
    thread.has_returned = false;
    thread.waits_for = 0;
    wake(thread);
  }
  running_count = thread_count;
  run_next(host);
}

// `__shared__` variables are thread-local, so that together they form one segment of their library.
struct Segment {
  const char* member;
  char* start = nullptr;
  size_t bytes = 0;
};

int find_segment(dl_phdr_info* library, size_t, void* wanted) {
  Segment& segment = *static_cast<Segment*>(wanted);
  char* start = static_cast<char*>(library->dlpi_tls_data);
  for (int index = 0; start && index < library->dlpi_phnum; ++index) {
    const auto& header = library->dlpi_phdr[index];
    if (header.p_type == PT_TLS && size_t(segment.member - start) < header.p_memsz) {
      segment = {segment.member, start, header.p_memsz};
      return 1;
    }
  }
  return 0;
}

}  // namespace

void run(const Launch& wanted) {
  const std::lock_guard guard(one_launch_at_a_time);
  const dim3 grid = wanted.blocks;
  const uint64_t blocks = volume(grid), size = volume(wanted.threads);
  if (!blocks || !size || size > kMaxThreads || grid.x * size >> 32 || (grid.y | grid.z) >> 16) {
    return fail("invalid launch: %u x %u x %u blocks of %lu threads", grid.x, grid.y, grid.z, size);
  }
  if (wanted.shared_bytes > kMaxSharedBytes) {
    return fail("invalid launch: %zu bytes of shared memory", wanted.shared_bytes);
  }
  launch = &wanted;
  gridDim = grid;
  blockDim = wanted.threads;
  thread_count = size;
  for (int index = 0; index < thread_count; ++index) {
    threads[index].index = coordinates(index, blockDim);
  }
  Segment segment = {static_cast<const char*>(wanted.shared_variable)};
  dl_iterate_phdr(find_segment, &segment);
  if (posix_memalign(&shared, 128, wanted.shared_bytes)) abort();
  for (const int block : in_order(blocks)) {
    if (status) break;
    memset(segment.start, kPoison, segment.bytes);
    memset(shared, kPoison, wanted.shared_bytes);
    blockIdx = coordinates(block, grid);
    run_block();
  }
  free(shared);
}

int take_status() {
  const int taken = status;
  status = 0;
  return taken;
}

const char* status_text(int status) { return status ? message : "no error"; }
void* dynamic_shared() { return shared; }
int lane() { return current & (launch->wave_lanes - 1); }

uint64_t exchange(uint64_t value, int source_lane, int lanes, Place place) {
  check_group(lanes, place);
  return meet(value, (current & -lanes) + (source_lane & (lanes - 1)), lanes, place);
}

uint64_t vote(bool is_for, int lanes, Place place) {
  check_group(lanes, place);
  return meet(is_for, kVotes, lanes, place);
}

int count_in_block(bool is_counted, Place place) {
  return meet(is_counted, kVotes, kMaxThreads, place);
}

bool keeps_barrier(uint32_t barrier) { return barrier != deleted_barrier; }

}  // namespace emulator

void emulator_set_order(int order, uint32_t seed) {
  emulator::order = emulator::Order(order);
  emulator::generator.seed(seed);
}

void emulator_delete_barrier(uint32_t barrier) { emulator::deleted_barrier = barrier; }
