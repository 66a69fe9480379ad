// A processor's lists of tokens, such as a prompt. Include a platform's team.h first.
//
// A count for every token would be as much to read as the logits. So the few tokens that a row's
// lists name are processed beforehand, each into a patch, and a bit for each token says which have
// one. For the rest, which are processed as they are loaded, every list's count is a constant 0.
#pragma once
#include "common/sampling/batch.h"

namespace kernelgen {

// Which of some adjacent tokens have a patch, and the slot of the first one's.
struct alignas(8) Mark {
  uint32_t bits, first;

  // Of the tokens from `bit` on.
  KERNELGEN_INLINE Mark from(uint32_t bit) const {
    return {bits >> bit, first + __builtin_popcount(bits & ((1u << bit) - 1))};
  }
};

// One row's list. The `values` of a `Sparse` parameter are read only for its patches.
struct TokenList {
  const void* tokens;
  int type;
  int64_t start, stride;
  int length;
  bool has_values;
};

struct ListEntry {
  int list, position;
  bool has_value;
  int64_t token;
};

// A row's lists, laid end to end.
template <int kLists>
struct TokenLists {
  TokenList lists[kLists];

  KERNELGEN_INLINE ListEntry operator[](int at) const {
    TokenList own = lists[0];
    int list = 0;
    for (int next = 1; next < kLists; ++next) {
      if (list == next - 1 && at >= own.length) {
        at -= own.length;
        own = lists[next];
        list = next;
      }
    }
    return {list, at, own.has_values, read_index(own.tokens, own.type, own.start + at * own.stride)};
  }
};

// What is known of a row's lists as a whole.
template <int kLists>
struct Census {
  uint32_t lengths[kLists];  // without their padding
  uint32_t bad_entry;        // 1 more than the place of one past the vocabulary, or 0
};

// For each list, a token's count, or 1 more than the last position that gives it a value.
template <int kLists>
struct alignas(kLists % 4 ? 4 : 16) Tally {
  uint32_t of_list[kLists];
};

// A call's scratch memory for its lists. All is null if they are empty. Slots are numbered through
// the batch in 32 bits, which spares a GPU most of the instructions that finding a patch takes.
template <int kLists>
struct Patches {
  int entries, words, slots;  // of each row
  Mark* marks = nullptr;
  float* values = nullptr;
  Tally<kLists>* tallies = nullptr;
  Census<kLists>* censuses = nullptr;

  Patches(Arena& arena, int64_t rows, int size, int entries)
      : entries(entries), words(divide_up(size, 32)), slots(minimum(entries, size)) {
    if (entries == 0) return;
    marks = arena.take<Mark>(rows * words);
    values = arena.take<float>(rows * slots);
    tallies = arena.take<Tally<kLists>>(rows * slots);
    censuses = arena.take<Census<kLists>>(rows);
  }

  KERNELGEN_INLINE Census<kLists> census(int64_t row) const {
    return censuses ? censuses[row] : Census<kLists>{};
  }
};

// Marks are made in quick memory, a window of the row at a time.
template <int kLists>
struct Window {
  static constexpr int kWords = 5632;  // what a GPU block's shared memory has room for
  uint32_t bits[kWords], firsts[kWords];
  uint32_t slots_taken;
  Census<kLists> census;
};

// A `Crew` is a CPU thread or a GPU block. It has `for_each(count, body)`, which ends in a barrier,
// `request(address)`, and the atomic `add`, `raise` and `set_bits`. Slots are taken in no fixed
// order, but no value depends on its slot.
template <class Processor, class Crew, class T, int kLists>
KERNELGEN_INLINE void patch_row(Crew crew, Window<kLists>& window,
                                const typename Processor::Args& args, const Row<T>& row,
                                const Patches<kLists>& patches, int64_t index) {
  const TokenLists<kLists> lists = Processor::lists(args, index);
  Mark* const marks = patches.marks + index * patches.words;
  const uint32_t first_slot = index * patches.slots;
  crew.for_each(patches.slots, [&](int slot) {
    patches.tallies[first_slot + slot] = {};
    if (slot == 0) window.slots_taken = first_slot, window.census = {};
  });
  for (int first = 0; first < patches.words; first += window.kWords) {
    const int count = minimum(patches.words - first, int(window.kWords));
    const auto for_each_entry = [&](bool takes_census, auto body) {
      crew.for_each(patches.entries, [&](int at) {
        const ListEntry entry = lists[at];
        if (takes_census && entry.token > row.size) crew.raise(&window.census.bad_entry, at + 1);
        if (entry.token < 0 || entry.token >= row.size) return;
        if (takes_census && Processor::is_summed(entry.list)) {
          crew.add(window.census.lengths + entry.list, 1);
        }
        const uint32_t token = entry.token, word = token / 32 - first;
        if (word < uint32_t(count)) body(entry, word, token % 32);
      });
    };
    const auto slot_of = [&](int word, int bit) {
      return Mark{window.bits[word], window.firsts[word]}.from(bit).first;
    };

    crew.for_each(count, [&](int word) { window.bits[word] = 0; });
    for_each_entry(first == 0, [&](ListEntry entry, int word, int bit) {
      crew.set_bits(window.bits + word, 1u << bit);
      crew.request(row.values + entry.token * row.stride);
    });
    crew.for_each(count, [&](int word) {
      const uint32_t bits = window.bits[word];
      window.firsts[word] = bits ? crew.add(&window.slots_taken, __builtin_popcount(bits)) : 0;
      marks[first + word] = {bits, window.firsts[word]};
      if (word == 0) patches.censuses[index] = window.census;
    });
    const Processor processor(args, index, window.census);
    for_each_entry(false, [&](ListEntry entry, int word, int bit) {
      uint32_t* const tally = patches.tallies[slot_of(word, bit)].of_list + entry.list;
      entry.has_value ? crew.raise(tally, entry.position + 1) : void(crew.add(tally, 1));
    });
    // A token that is listed several times gets the same patch from each.
    for_each_entry(false, [&](ListEntry entry, int word, int bit) {
      const uint32_t slot = slot_of(word, bit);
      const int token = entry.token;
      patches.values[slot] = processor(row[token], Span{token, 1}, patches.tallies[slot]).lanes[0];
    });
  }
}

// Which lanes of a span have a patch. Few spans have two, so only the first is loaded ahead.
struct Marked {
  Mark mark;
  float first_patch;

  KERNELGEN_INLINE explicit operator bool() const { return mark.bits; }
};

template <class T, class Processor>
struct ProcessedRow : Row<T> {
  static constexpr bool kIsProcessed = true;

  Processor processor;
  const Mark* marks;
  const float* patches;

  KERNELGEN_INLINE Floats process(Floats logits, Span span) const {
    return processor(logits, span, {});
  }

  // A span lies within one word, or past the row's end.
  KERNELGEN_INLINE Marked marked(Span span) const {
    const uint32_t token = span.column;
    Mark mark = (marks && span.count > 0 ? marks[token / 32] : Mark{}).from(token % 32);
    mark.bits &= (1u << kLanes) - 1;
    return {mark, mark.bits ? patches[mark.first] : 0};
  }

  KERNELGEN_INLINE void patch(Floats& values, Marked marked) const {
    const uint32_t bits = marked.mark.bits;
    values = where(bits_as_floats(bits), Floats(marked.first_patch), values);
    uint32_t slot = marked.mark.first;
    for (uint32_t rest = bits; (rest &= rest - 1);) {
      values = where(bits_as_floats(rest), Floats(patches[++slot]), values);
    }
  }

  KERNELGEN_INLINE float operator[](int token) const {
    const Span span = {token, 1};
    const Marked found = marked(span);
    const float value = process(Row<T>::operator[](token), span).lanes[0];
    return found.mark.bits & 1 ? found.first_patch : value;
  }
};

// What a `Sparse` parameter holds for a token, given its tally.
KERNELGEN_INLINE float last_value(const float* values, int64_t start, int64_t stride, int tally) {
  return tally && values ? values[start + (tally - 1) * stride] : 0;
}

// 1 for each token whose bit is set. A bitmask that is absent has them all.
KERNELGEN_INLINE Floats read_bits(const int32_t* bitmask, int64_t row, int size, Span span) {
  const uint32_t words = (uint32_t(size) + 31) / 32, token = span.column;
  const uint32_t word = bitmask && span.count > 0 ? (bitmask + row * words)[token / 32] : ~0u;
  return bits_as_floats(word >> token % 32);
}

}  // namespace kernelgen
