#include "models/hf/carried.h"

#include <fmt/format.h>

#include "models/family.h"
#include "models/hf/file_names.h"
#include "models/hf/folder_files.h"
#include "models/hf/model_code.h"
#include "models/hf/weight_writer.h"
#include "models/hf/wrapper.h"
#include "models/language_model.h"
#include "models/prediction_layer.h"

namespace switchyard::models {
namespace {

constexpr std::string_view kMtp = "mtp.";

bool is_under_mtp(const ModelConfig& config) {
  return config.prediction && config.prediction->is_under_mtp;
}

std::string layer_prefix(const ModelConfig& config, int64_t index) {
  return is_under_mtp(config)
             ? fmt::format("{}layers.{}.", kMtp, index)
             : fmt::format("{}layers.{}.", config.file_layout.body, config.num_layers + index);
}

NamedTensors extract_if(NamedTensors& tensors, const std::function<bool(const std::string&)>& is) {
  NamedTensors extracted;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto entry = next++;
    if (is(entry->first)) extracted.insert(tensors.extract(entry));
  }
  return extracted;
}

// By their names in files: the prediction layer's tensors, and its copies of the model's.
std::map<std::string, FileTensor> prediction_tensors(LanguageModel& model) {
  const FileLayout& names = model.config().file_layout;
  std::map<std::string, FileTensor> all;
  for (const FileTensor& tensor : file_tensors(model)) {
    if (is_of_prediction_layer(tensor.name, model.config()))
      all[locate(tensor, names).name] = tensor;
    for (const auto& [ours, theirs] : names.copies) {
      if (ours == tensor.name) all[theirs] = tensor;
    }
  }
  return all;
}

// Packed tensors do not tell their weight's shape.
std::vector<Location> prediction_matrices(ModelConfig config, int64_t layers) {
  std::vector<Location> all;
  if (!config.prediction || layers == 0) return all;
  config.json.erase(config.prediction->count_key);
  const std::string first = layer_prefix(config, 0);
  const auto shapes = build_model(with_prediction_layer(config));
  for (const auto& [name, tensor] : prediction_tensors(*shapes)) {
    if (tensor.sizes.size() != 2) continue;
    all.push_back({name, tensor.sizes});
    for (int64_t i = 1; i < layers && name.starts_with(first); ++i)
      all.push_back({layer_prefix(config, i) + name.substr(first.size()), tensor.sizes});
  }
  return all;
}

std::optional<std::map<std::string, std::string>> code_of(const fs::path& folder,
                                                          const ModelConfig& config) {
  nlohmann::json named = nlohmann::json::array();
  for (const nlohmann::json& part : {config.json, member(config.json, kOuterConfig)}) {
    for (const nlohmann::json& entry : member(part, "auto_map")) named.push_back(entry);
  }
  return read_model_code(folder, named);
}

bool holds_wide_floats(const Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() > 1;
}

// A prediction layer has its own embedding and head. Tokens that a job adds get the mean row.
Tensor with_every_token(const std::string& name, const Tensor& table, const ModelConfig& config) {
  const bool is_table = name.starts_with(config.file_layout.body) &&
                        (name.ends_with(".embed_tokens.weight") || name.ends_with(".head.weight"));
  if (!is_table || table.dim() != 2 || table.size(0) >= config.vocab_size) return table;
  const Tensor mean = table.mean(0, /*keepdim=*/true, at::kFloat).to(table.scalar_type());
  return at::cat({table, mean.expand({config.vocab_size - table.size(0), -1})});
}

StoredWeight as_it_is(const Tensor& tensor) { return {tensor.sizes().vec(), {tensor}}; }

}  // namespace

Carried::Carried(const fs::path& folder, const ModelConfig& config) {
  const nlohmann::json own = unwrapped(read_json_object(file_within(folder, "config.json")));
  // The code knows neither an upcycled model nor another router.
  if (member(own, "model_type") == member(config.json, "model_type"))
    code_ = code_of(folder, config);
  StoredWeights stored(folder, member(config.json, "quantization_config"));
  take_tensors(stored, config);
}

Carried Carried::from_checkpoint(const fs::path& folder, const ModelConfig& config) {
  Carried carried;
  carried.code_ = code_of(folder, config);
  const fs::path file = file_within(folder, kCheckpointFile);
  if (!fs::exists(file)) return carried;
  const NamedTensors tensors = formats::read_safetensors(file);
  carried.prediction_layers_ = count_prediction_layers(tensors, config);
  for (const auto& [name, tensor] : tensors)
    carried.add(name, as_it_is(tensor), tensor.scalar_type());
  return carried;
}

void Carried::add_prediction_layer(const ModelConfig& config, at::ScalarType dtype,
                                   const std::function<Tensor(const FileTensor&)>& read) {
  const std::shared_ptr shapes = build_model(with_prediction_layer(config));
  for (const auto& [name, tensor] : prediction_tensors(*shapes)) {
    const auto decode = [shapes, read, tensor](const auto&, const auto&) { return read(tensor); };
    add(name, {tensor.sizes, {}, decode}, saved_type(tensor, dtype));
  }
  prediction_layers_ = 1;
}

void Carried::take_tensors(StoredWeights& stored, const ModelConfig& config) {
  NamedTensors& untaken = stored.untaken();
  const auto norm = untaken.find(with_stored_body({}, untaken).body + "norm.weight");
  const at::ScalarType dtype = norm != untaken.end() && holds_wide_floats(norm->second)
                                   ? norm->second.scalar_type()
                                   : at::kBFloat16;
  NamedTensors kept = extract_towers(untaken, config);
  if (!config.has_prediction_layer()) {
    prediction_layers_ = count_prediction_layers(untaken, config);
    kept.merge(extract_prediction_layers(untaken, config));
  }
  untaken = std::move(kept);

  std::vector<Location> matrices = prediction_matrices(config, prediction_layers_);
  for (const auto& [name, tensor] : untaken) {
    if (untaken.contains(name + "_scale_inv") || untaken.contains(name + "_scale"))
      matrices.push_back({name, tensor.sizes().vec()});
  }
  for (const Location& matrix : matrices) {
    const auto plain = untaken.find(matrix.name);
    if (plain != untaken.end() && holds_wide_floats(plain->second)) continue;
    if (auto weight = stored.take(matrix, matrix.name)) add(matrix.name, std::move(*weight), dtype);
  }
  for (const auto& [name, tensor] : untaken) {
    require(!name.ends_with(".qweight") && !name.ends_with(".weight_packed"),
            "the tensor {} is packed, and its weight's shape is unknown, so it cannot be carried "
            "to the output; start from a folder that has it as floats",
            name);
    add(name, as_it_is(with_every_token(name, tensor, config)), tensor.scalar_type());
  }
}

// The widest type goes first, which keeps every tensor of a file aligned.
void Carried::add(const std::string& name, StoredWeight weight, at::ScalarType dtype) {
  const auto width = [](const formats::TensorEntry& entry) { return at::elementSize(entry.dtype); };
  entries_.insert(std::ranges::upper_bound(entries_, at::elementSize(dtype), std::greater(), width),
                  {name, dtype, weight.sizes});
  weights_[name] = std::move(weight);
}

std::vector<std::string> Carried::layer_names() const {
  std::vector<std::string> all;
  for (const auto& [name, dtype, shape] : entries_) {
    const std::string module = name.substr(0, name.rfind('.'));
    if (name.ends_with(FileLayout().down_stack)) {
      for (const char* projection : {"gate_proj", "up_proj", "down_proj"}) {
        for (int64_t expert = 0; expert < shape.at(0); ++expert)
          all.push_back(fmt::format("{}.{}.{}", module, expert, projection));
      }
    } else if (shape.size() == 2 && name.ends_with(".weight") &&
               !module.ends_with(".embed_tokens")) {
      all.push_back(module);
    }
  }
  return all;
}

Tensor Carried::read(const std::string& name) const {
  const StoredWeight& weight = weights_.at(name);
  if (!weight.decode) return weight.tensors[0];
  return weight.read(formats::Window::whole(weight.sizes)).reshape(weight.sizes);
}

void Carried::write_tensors(const fs::path& file) const {
  formats::SafetensorsWriter writer(file, entries_);
  for (const formats::TensorEntry& entry : entries_) writer.write(read(entry.name));
  writer.finish();
}

void Carried::write_code(const fs::path& folder) const {
  if (!code_) return;
  for (const auto& [name, text] : *code_) write_file(folder / name, text);
}

void Carried::describe(const ModelConfig& config, nlohmann::json& json) const {
  const std::string key = config.prediction.value_or(PredictionConfig()).count_key;
  const int64_t count = config.has_prediction_layer() ? 1 : prediction_layers_;
  if (count > 0 || json.contains(key) ||
      family_named(json.value("model_type", "")).implies_prediction_layer)
    json[key] = count;
  if (code_) return;
  json.erase("auto_map");
  if (json.contains(kOuterConfig)) json[kOuterConfig].erase("auto_map");
}

// Among the model's own layers, only an eh_proj tells them from those that a config leaves out.
int64_t count_prediction_layers(const NamedTensors& tensors, const ModelConfig& config) {
  for (int64_t count = 0;; ++count) {
    const std::string prefix =
        layer_prefix(config, count) + (is_under_mtp(config) ? "" : "eh_proj.");
    const auto next = tensors.lower_bound(prefix);
    if (next == tensors.end() || !next->first.starts_with(prefix)) return count;
  }
}

NamedTensors extract_prediction_layers(NamedTensors& tensors, const ModelConfig& config) {
  const int64_t count = count_prediction_layers(tensors, config);
  NamedTensors extracted;
  for (int64_t i = 0; i < count; ++i) {
    const std::string prefix = is_under_mtp(config) ? std::string(kMtp) : layer_prefix(config, i);
    extracted.merge(
        extract_if(tensors, [&](const auto& name) { return name.starts_with(prefix); }));
  }
  return extracted;
}

NamedTensors extract_towers(NamedTensors& tensors, const ModelConfig& config) {
  if (wrapper_of(config.json) == nullptr) return {};
  const FileLayout names = with_stored_body(config.file_layout, tensors);
  const std::string head = file_name("lm_head.", names);
  return extract_if(tensors, [&](const std::string& name) {
    return !name.starts_with(names.body) && !name.starts_with(head) && !name.starts_with(kMtp);
  });
}

}  // namespace switchyard::models
