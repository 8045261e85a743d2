// The files that a job's paths, globs and folders stand for.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace switchyard::data {

struct DataFile {
  enum class Kind : uint8_t { kText, kJson, kParquet, kNpy, kMegatron };

  bool holds_ids() const { return kind == Kind::kNpy || kind == Kind::kMegatron; }
  fs::path index() const { return fs::path(path).replace_extension(".idx"); }

  fs::path path;  // For Megatron, the .bin.
  Kind kind;
  int64_t bytes;
};

int64_t total_bytes(std::span<const DataFile> files);

struct DataFiles {
  void warn_of_those_left_out() const;

  std::vector<DataFile> files;
  std::vector<fs::path> left_out;  // In a folder, under a name that does not say what they hold.
};

// In the order of the patterns, and by name within each. `**` stands for any depth of folders.
// Rejects a pattern that names no data, and kinds of file that cannot be read.
DataFiles find_data_files(const std::vector<std::string>& patterns);

// Whether any needs a tokeniser. It guesses for a pattern that find_data_files() would reject.
bool has_text(const std::vector<std::string>& patterns);

}  // namespace switchyard::data
