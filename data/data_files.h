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
  // For a file that turns out to hold nothing: rejects one that is named, and warns of another.
  void skip_as_empty() const;
  fs::path index() const { return fs::path(path).replace_extension(".idx"); }

  fs::path path;  // For Megatron, the .bin.
  Kind kind;
  int64_t bytes;
  bool is_named = true;  // Not found through a folder or a glob.
};

int64_t total_bytes(std::span<const DataFile> files);

struct DataFiles {
  void warn() const;  // Of files that are left out, or that may not be read as meant.

  std::vector<DataFile> files;
  std::vector<fs::path> left_out;  // In a folder, under a name that does not say what they hold.
  std::vector<fs::path> empty;
};

// In the order of the patterns, and by name within each. `**` stands for any depth of folders.
// Rejects a pattern that names no data, and kinds of file that cannot be read.
DataFiles find_data_files(const std::vector<std::string>& patterns);

// Whether any needs a tokeniser. It guesses for a pattern that find_data_files() would reject.
bool has_text(const std::vector<std::string>& patterns);

}  // namespace switchyard::data
