#include "formats/shards.h"

#include <c10/util/accumulate.h>

#include "base/json.h"
#include "base/log.h"

namespace switchyard::formats {

ShardWriter::ShardWriter(fs::path path, std::vector<TensorEntry> entries, double shard_bytes)
    : path_(std::move(path)) {
  int64_t filled = 0;
  for (TensorEntry& entry : entries) {
    const int64_t bytes =
        c10::multiply_integers(entry.shape) * static_cast<int64_t>(at::elementSize(entry.dtype));
    if (shards_.empty() || static_cast<double>(filled + bytes) > shard_bytes) {
      shards_.emplace_back();
      filled = 0;
    }
    shards_.back().push_back(std::move(entry));
    filled += bytes;
    total_bytes_ += bytes;
  }
}

fs::path ShardWriter::path_of(size_t shard) const {
  if (shards_.size() == 1) return path_;
  return path_.parent_path() / fmt::format("{}-{:05}-of-{:05}.safetensors", path_.stem().string(),
                                           shard + 1, shards_.size());
}

void ShardWriter::write(const Tensor& tensor) {
  if (!writer_) writer_.emplace(path_of(shard_), shards_.at(shard_));
  writer_->write(tensor);
  if (++written_ < shards_[shard_].size()) return;
  writer_->finish();
  writer_.reset();
  if (shards_.size() > 1) log::info("wrote {}", path_of(shard_).filename().string());
  ++shard_;
  written_ = 0;
}

void ShardWriter::finish() {
  TORCH_CHECK(shard_ == shards_.size(), "wrote ", shard_, " of ", shards_.size(), " shards");
  if (shards_.size() == 1) return;
  nlohmann::json index = {{"metadata", {{"total_size", total_bytes_}}}};
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    const std::string file = path_of(shard).filename();
    for (const TensorEntry& entry : shards_[shard]) index["weight_map"][entry.name] = file;
  }
  write_file(path_.string() + ".index.json", index.dump(2) + "\n");
}

}  // namespace switchyard::formats
