#pragma once

#include <optional>
#include <string>
#include <vector>

namespace switchyard::data {

// Files whose tokens run on from one to the next, and their share of a mix's samples.
struct Source {
  std::vector<std::string> patterns;  // Paths, globs or folders.
  double weight = 1;
};

struct CorpusSettings {
  std::string text_field = "text";
  std::optional<bool> isolate_documents;  // If unset, for chat and completion records alone.
  std::optional<std::string> cache_dir;
  size_t chunk_bytes = 1 << 18;  // What a thread tokenises at a time.
  double save_seconds = 5;       // The most work that an interruption loses.
};

}  // namespace switchyard::data
