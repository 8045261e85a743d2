#include "models/hf/weight_writer.h"

#include "models/hf/file_names.h"

namespace switchyard::models {

at::ScalarType saved_type(const FileTensor& tensor, at::ScalarType dtype) {
  return tensor.slot->is_saved_as_float32() ? at::kFloat : dtype;
}

WeightWriter::WeightWriter(LanguageModel& model, const fs::path& file, at::ScalarType dtype,
                           double shard_bytes, Carried carried)
    : layout_(model.config().file_layout),
      dtype_(dtype),
      carried_(std::move(carried)),
      shards_(file, plan(model), shard_bytes) {}

// A stack stands where its last part does, so this goes backwards.
std::vector<formats::TensorEntry> WeightWriter::plan(LanguageModel& model) {
  std::vector<FileTensor> tensors = file_tensors(model);
  std::ranges::reverse(tensors);
  std::vector<formats::TensorEntry> entries;
  for (const FileTensor& tensor : tensors) {
    const Location location = locate(tensor, layout_);
    if (location.is_stack && ++stacks_[location.name].missing > 1) continue;
    for (const auto& [ours, theirs] : layout_.copies) {
      if (ours == tensor.name) entries.push_back({theirs, dtype_, tensor.sizes});
    }
    entries.push_back(
        {location.name, saved_type(tensor, dtype_), location.as_stored(location.sizes)});
  }
  std::ranges::reverse(entries);
  std::ranges::copy(carried_.entries(), std::back_inserter(entries));
  return entries;
}

void WeightWriter::write(const FileTensor& tensor, const Tensor& value) {
  const Location location = locate(tensor, layout_);
  for (const Rename& copy : layout_.copies) {
    if (copy.ours == tensor.name) shards_.write(value);
  }
  if (!location.is_stack) return shards_.write(value);
  auto& [missing, values] = stacks_.at(location.name);
  location.put(values, *tensor.expert, value, dtype_);
  if (--missing == 0) shards_.write(std::exchange(values, Tensor()));
}

void WeightWriter::finish() {
  for (const formats::TensorEntry& entry : carried_.entries())
    shards_.write(carried_.read(entry.name));
  shards_.finish();
}

void save_weights(LanguageModel& model, Pieces pieces, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& ranks, const Carried& carried) {
  std::optional<WeightWriter> writer;
  if (ranks.rank() == 0) writer.emplace(model, file, dtype, formats::kUsualShardBytes, carried);
  gather_pieces(
      model, pieces, &nn::Piece::values, ranks,
      [&](const FileTensor& tensor, const Tensor& value) { writer->write(tensor, value); });
  if (writer) writer->finish();
}

}  // namespace switchyard::models
