// Reads the file that `quantize(..., path=...)` writes. docs/serving.md describes its format.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

struct KeyedTable {
  int64_t width, slots, first_record, record_bytes;
  int64_t salt, buckets, first_pilot;  // of the hash that finds an id's slot
  std::optional<int64_t> padding_id;
  bool is_changed;  // whether any of its rows are in the log

  // How an id with no row gets its first weights.
  bool draws, uniform;
  int64_t seed;
  float center, scale;
};

struct ServingFile {
  // Throws unless the file is whole, and holds pooled virtual tables with int8 rows.
  explicit ServingFile(const std::string& path);

  std::vector<uint8_t> bytes;
  int64_t first_log, log_end;
  std::vector<KeyedTable> tables;
  std::vector<int64_t> feature_tables;
  bool mean, count_padding;
};
