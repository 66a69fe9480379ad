// Looks up one bag of ids for each feature, takes the pooled row as logits, and samples a token.
//
//   serve_cpu FILE SEED BAG...      where a bag is ids with commas between them
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <numeric>
#include <sstream>
#include <string>

#include "device.h"
#include "serving_file.h"

namespace tables = backend::quantized::lookup_keyed_int8_to_fp32;
namespace sampler = backend::sampling::sampler_fp32;

constexpr int64_t kUnitBytes = 16;    // the log is measured in these, and records aligned to them
constexpr int64_t kPrefixBytes = 12;  // a record's id and link, which come before an int8 row

struct Bags {
  std::vector<int64_t> ids, offsets = {0};
};

static int64_t parse_number(const std::string& text) {
  std::istringstream stream(text);
  int64_t number;
  if (char more; stream >> number && !(stream >> more)) return number;
  throw std::runtime_error("'" + text + "' is not an int64");
}

static int32_t bits_of(float value) {
  int32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

static std::vector<tables::Keys> keys_of(const ServingFile& file) {
  std::vector<tables::Keys> all;
  for (const KeyedTable& table : file.tables) {
    tables::Keys& keys = all.emplace_back();
    keys.salt = table.salt;
    keys.buckets = table.buckets;
    keys.slots = table.slots;
    keys.first_pilot = table.first_pilot;
    keys.first_record = table.first_record;
    keys.record_bytes = table.record_bytes;
    keys.is_changed = table.is_changed;
    keys.first_log = file.first_log;
    keys.log_units = (file.log_end - file.first_log) / kUnitBytes;
    keys.log_room = (file.bytes.size() - file.first_log) / kUnitBytes;
    keys.has_padding = table.padding_id.has_value();
    keys.draws = table.draws;
    keys.seed = table.seed;
    keys.center = bits_of(table.center);
    keys.scale = bits_of(table.scale);
    keys.uniform = table.uniform;
  }
  return all;
}

// The features' outputs lie side by side.
static std::vector<tables::Segment> segments_of(const ServingFile& file) {
  std::vector<tables::Segment> all;
  int64_t columns = 0;
  for (const int64_t index : file.feature_tables) {
    const KeyedTable& table = file.tables[index];
    tables::Segment segment = {};
    segment.table = index;
    segment.first_weight = table.first_record + kPrefixBytes;
    segment.rows = segment.stored_rows = table.slots;
    segment.row_bytes = table.record_bytes;
    segment.width = table.width;
    segment.padding_id = table.padding_id.value_or(INT64_MIN);
    segment.first_remapping = -1;
    segment.first_bag = all.size();
    segment.bag_count = 1;
    segment.first_output = columns;
    all.push_back(segment);
    columns += table.width;
  }
  for (tables::Segment& segment : all) segment.output_stride = columns;
  return all;
}

// A server would keep these on the device from one request to the next, as here.
class Model {
 public:
  explicit Model(const ServingFile& file)
      : weights_(file.bytes),
        keys_(keys_of(file)),
        segments_(segments_of(file)),
        fault_(std::vector<kernelgen_fault>(1)) {
    lookup_.weights = weights_.data;
    lookup_.byte_count = weights_.size;
    lookup_.keys = keys_.data;
    lookup_.table_count = keys_.size;
    lookup_.segments = segments_.data;
    lookup_.segment_count = segments_.size;
    lookup_.fault = fault_.data;
    lookup_.mean = file.mean;
    lookup_.count_padding = file.count_padding;
    lookup_.row_alignment = kUnitBytes;
    lookup_.alignment = 256;
    for (const int64_t index : file.feature_tables) {
      const int64_t width = file.tables[index].width;
      lookup_.output_columns += width;
      lookup_.widest = std::max(lookup_.widest, width);
      lookup_.alignment = std::gcd(lookup_.alignment, width);
    }
  }

  int64_t vocabulary() const { return lookup_.output_columns; }

  void look_up(const Bags& bags, Array<float>& logits) {
    const Array<int64_t> ids(bags.ids), offsets(bags.offsets);
    tables::LookupArgs args = lookup_;
    args.indices = ids.data;
    args.id_count = ids.size;
    args.offsets = offsets.data;
    args.offset_count = offsets.size;
    args.indices_type = args.offsets_type = KERNELGEN_INT64;
    args.output = logits.data;
    args.batch = args.output_rows = 1;
    if (const int status = tables::lookup(&args, nullptr)) {
      throw std::runtime_error(tables::describe_status(status));
    }
    if (fault_.read()[0].code) throw std::runtime_error("the lookup met bad offsets");
  }

  int64_t sample(const Array<float>& logits, int64_t seed) {
    const Array<int64_t> token(1);
    sampler::StrictDrawArgs args = {};
    args.values = logits.data;
    args.logits = true;
    args.rows = args.draws = args.values_stride1 = 1;
    args.vocabulary = args.values_stride0 = logits.size;
    args.shared_temperature = 0.8f;
    args.shared_top_k = 20;
    args.shared_top_p = 0.95f;
    args.shared_seed = seed;
    args.tokens = token.data;
    args.tokens_type = KERNELGEN_INT64;
    args.fault = fault_.data;
    const Array<char> workspace(sampler::strict_draw_workspace(&args));
    args.workspace = workspace.data;
    if (const int status = sampler::strict_draw(&args, nullptr)) {
      throw std::runtime_error(sampler::describe_status(status));
    }
    if (fault_.read()[0].code) throw std::runtime_error("no token can be drawn from these logits");
    return token.read()[0];
  }

 private:
  const Array<uint8_t> weights_;
  const Array<tables::Keys> keys_;
  const Array<tables::Segment> segments_;
  const Array<kernelgen_fault> fault_;
  tables::LookupArgs lookup_ = {};
};

int main(int count, char** words) try {
  if (count < 4) throw std::runtime_error(std::string("usage: ") + words[0] + " FILE SEED BAG...");
  const ServingFile file(words[1]);
  if (const size_t features = file.feature_tables.size(); size_t(count - 3) != features) {
    throw std::runtime_error("give a bag for each of " + std::to_string(features) + " features");
  }
  Bags bags;
  for (int at = 3; at < count; ++at) {
    std::istringstream bag(words[at]);
    for (std::string id; std::getline(bag, id, ',');) bags.ids.push_back(parse_number(id));
    bags.offsets.push_back(bags.ids.size());
  }

  Model model(file);
  Array<float> logits(model.vocabulary());
  model.look_up(bags, logits);
  const int64_t token = model.sample(logits, parse_number(words[2]));
  std::printf("logits");
  for (const float logit : logits.read()) std::printf(" %.9g", logit);
  std::printf("\ntoken %" PRId64 "\n", token);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
