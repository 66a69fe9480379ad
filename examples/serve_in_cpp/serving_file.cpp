#include "serving_file.h"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "cpu/serving/upkeep.h"

namespace {

namespace upkeep = kernelgen::cpu::serving::upkeep;
using nlohmann::json;

struct Header {
  char magic[16];
  int64_t version, size, description, first_log, state, end, checksum, reach;
  char rest[172];
  uint32_t crc;
};
static_assert(sizeof(Header) == 256);

uint32_t crc32(const uint8_t* bytes, size_t count) {
  uint32_t crc = ~0u;
  for (size_t at = 0; at < count; ++at) {
    crc ^= bytes[at];
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
  }
  return ~crc;
}

int64_t checksum(const std::vector<uint8_t>& bytes, int64_t start, int64_t stop) {
  int64_t sum;
  upkeep::ChecksumArgs args = {};
  args.words = reinterpret_cast<const int32_t*>(bytes.data() + start);
  args.word_count = (stop - start) / 4;
  args.first = start / 4;
  args.sum = &sum;
  upkeep::checksum(&args, nullptr);
  return sum;
}

KeyedTable keyed_table(const json& described, int64_t chained_ids) {
  KeyedTable table;
  table.width = described.at("dim");
  table.slots = described.at("rows");
  table.first_record = described.at("first_byte");
  table.record_bytes = described.at("padded_bytes");
  table.salt = described.at("salt");
  table.buckets = described.at("buckets");
  table.first_pilot = described.at("first_pilot");
  if (const json& id = described.at("padding_id"); !id.is_null()) table.padding_id = int64_t(id);
  table.is_changed = chained_ids > 0;
  table.draws = described.at("draws");
  const json& first_weights = described.at("first_weights");
  table.seed = first_weights.at(0);
  table.center = first_weights.at(1);
  table.scale = first_weights.at(2);
  table.uniform = first_weights.at(3);
  return table;
}

}  // namespace

ServingFile::ServingFile(const std::string& path) : bytes(std::filesystem::file_size(path)) {
  const auto require = [&](bool holds, const std::string& problem) {
    if (!holds) throw std::runtime_error(path + " " + problem);
  };
  std::ifstream file(path, std::ios::binary);
  require(bool(file.read(reinterpret_cast<char*>(bytes.data()), bytes.size())), "cannot be read");

  Header header = {};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  require(!std::memcmp(header.magic, "kernelgen serve\n", 16), "is not a serving file");
  require(header.crc == crc32(bytes.data(), offsetof(Header, crc)), "has a damaged header");
  require(header.version == 1, "has a format that this program does not know");
  require(header.size == int64_t(bytes.size()), "is cut short, or too long");
  require(header.reach <= header.end, "has an unfinished change. Serve a copy that `save` wrote");
  require(header.checksum == checksum(bytes, sizeof header, header.end), "is damaged");
  first_log = header.first_log;
  log_end = header.end;

  const json description = json::parse(&bytes[header.description], &bytes[header.first_log]);
  const json state = json::parse(&bytes[header.state], bytes.data() + header.end);
  for (const json& table : description.at("tables")) {
    require(table.contains("salt") && table.at("format") == "int8",
            "has a table that is not virtual with int8 rows: " + table.at("name").dump());
    tables.push_back(keyed_table(table, state.at("chained").at(tables.size())));
  }
  const json& options = description.at("options");
  require(options.at("pooling") != "none", "has tables that are not pooled");
  options.at("feature_tables").get_to(feature_tables);
  mean = options.at("pooling") == "mean";
  count_padding = options.at("count_padding");
}
