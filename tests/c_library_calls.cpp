// Calls rendered variants as a C++ program does, and prints what test_c_library.py compares.
#include <cstdio>
#include <string>
#include <vector>

#include "cpu/embedding/lookup_fp16.h"
#include "cpu/embedding/lookup_fp32.h"
#include "cpu/embedding/update_adagrad_fp32.h"

using namespace kernelgen::cpu::embedding;

kernelgen_fault fault = {};

// Of a table with one row and one column.
template <class Segment, class Args, class Weight>
float look_up(int (&lookup)(const Args*, void*), Weight weight, int32_t id) {
  const int32_t offsets[] = {0, 1};
  float output;
  Segment segment = {};
  segment.rows = segment.width = segment.bag_count = segment.output_stride = 1;
  segment.padding_id = INT64_MIN;
  Args args = {};
  args.weights = &weight, args.segments = &segment, args.output = &output, args.fault = &fault;
  args.indices = &id, args.offsets = offsets, args.offset_count = 2;
  args.indices_type = args.offsets_type = KERNELGEN_INT32;
  args.weight_count = args.segment_count = args.id_count = args.output_count = 1;
  args.batch = args.most_bags = args.widest = args.alignment = 1;
  lookup(&args, nullptr);
  return output;
}

// What a gradient of 3 makes of a weight of 0.
float step(const update_adagrad_fp32::Settings& settings) {
  float weight = 0, momentum = 0, gradient = 3;
  int64_t clock[2] = {}, receipt, entry = 0;
  update_adagrad_fp32::Table table = {};
  table.rows = table.width = 1;
  update_adagrad_fp32::UpdateArgs args = {};
  args.weights = &weight, args.momentum1_state = &momentum, args.gradient = &gradient;
  args.tables = &table, args.settings = &settings, args.entries = &entry;
  args.clock = clock, args.receipt = &receipt, args.fault = &fault;
  args.weight_count = args.table_count = args.module_tables = args.id_count = 1;
  args.gradient_count = args.row_count = args.widest = args.alignment = args.advance = 1;
  struct alignas(256) Block {};
  std::vector<Block> workspace(update_adagrad_fp32::update_workspace(&args) / sizeof(Block) + 1);
  args.workspace = workspace.data();
  update_adagrad_fp32::update(&args, nullptr);
  return weight;
}

int main(int, char** words) {
  const std::string test = words[1];
  if (test == "variants") {
    std::printf("%g %g\n", look_up<lookup_fp32::Segment>(lookup_fp32::lookup, 3.0f, 0),
                look_up<lookup_fp16::Segment>(lookup_fp16::lookup, uint16_t(0x4000), 0));
  } else if (test == "fault") {
    look_up<lookup_fp32::Segment>(lookup_fp32::lookup, 3.0f, 99);
    std::printf("%d %d\n", fault.code == lookup_fp32::kBadId, int(fault.value));
  } else {
    auto settings = update_adagrad_fp32::kDefaultSettings;
    const float by_default = step(settings);
    settings.lr = 0.5, settings.eps = 1;
    std::printf("%g %g\n", by_default, step(settings));
  }
}
