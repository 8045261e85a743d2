// Safetensors in several files with an index, named as transformers names them.
#pragma once

#include "formats/safetensors.h"

namespace switchyard::formats {

inline constexpr double kUsualShardBytes = 5e9;

// A SafetensorsWriter that writes `path` if all fits into one shard, and otherwise numbered files
// beside it. A tensor above the limit gets a shard to itself.
class ShardWriter {
 public:
  ShardWriter(fs::path path, std::vector<TensorEntry> entries,
              double shard_bytes = kUsualShardBytes);

  void write(const Tensor& tensor);
  void finish();

 private:
  fs::path path_of(size_t shard) const;

  fs::path path_;
  std::vector<std::vector<TensorEntry>> shards_;
  int64_t total_bytes_ = 0;
  std::optional<SafetensorsWriter> writer_;
  size_t shard_ = 0;
  size_t written_ = 0;  // To that shard.
};

}  // namespace switchyard::formats
