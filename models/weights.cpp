#include "models/weights.h"

#include <ATen/CPUGeneratorImpl.h>

#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "formats/gptq.h"
#include "formats/mapped_tensor.h"
#include "formats/safetensors.h"
#include "models/folder_files.h"

namespace switchyard::models {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens.weight";

std::string layer_of(const std::string& weight_name) {
  return weight_name.substr(0, weight_name.rfind('.'));
}

std::vector<fs::path> find_weight_files(const fs::path& folder) {
  const fs::path single = file_within(folder, "model.safetensors");
  if (fs::exists(single)) return {single};
  const fs::path index = file_within(folder, "model.safetensors.index.json");
  require(fs::exists(index), "{} holds no weights: it has neither {} nor {}", folder.string(),
          single.filename().string(), index.filename().string());
  std::set<std::string> names;
  for (const nlohmann::json& name : read_json_object(index).value("weight_map", nlohmann::json())) {
    require(name.is_string(), "{} names {}, which is not a file", index.string(), name.dump());
    names.insert(name.get<std::string>());
  }
  std::vector<fs::path> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back(file_within(folder, name));
  return files;
}

// The bits and the group size.
std::pair<int64_t, int64_t> read_packing(const nlohmann::json& quantization,
                                         const fs::path& folder) {
  const auto get = [&](const char* key) {
    return quantization.contains(key) ? quantization[key] : nlohmann::json();
  };
  const nlohmann::json bits = get("bits");
  require(get("quant_method") == "auto-round" && get("packing_format") == "auto_round:auto_gptq" &&
              (bits == 2 || bits == 3 || bits == 4 || bits == 8) &&
              get("group_size").is_number_integer(),
          "{}: this quantization_config is not supported yet; only symmetric auto_round is",
          folder.string());
  return {bits, get("group_size")};
}

// transformers can also save a layer's experts stacked, with gate and up side by side.
void unstack_experts(std::map<std::string, Tensor>& tensors) {
  std::map<std::string, Tensor> single;
  std::erase_if(tensors, [&](const auto& entry) {
    const auto& [name, stack] = entry;
    const bool fused = name.ends_with("experts.gate_up_proj");
    if (stack.dim() != 3 || !(fused || name.ends_with("experts.down_proj"))) return false;
    const int64_t half = stack.size(1) / 2;
    for (int64_t e = 0; e < stack.size(0); ++e) {
      const std::string expert = fmt::format("{}.{}.", layer_of(name), e);
      if (fused) {
        single[expert + "gate_proj.weight"] = stack[e].slice(0, 0, half);
        single[expert + "up_proj.weight"] = stack[e].slice(0, half);
      } else {
        single[expert + "down_proj.weight"] = stack[e];
      }
    }
    return true;
  });
  tensors.merge(single);
}

}  // namespace

void initialize_weights(const ModelConfig& config, Pieces pieces, uint64_t seed) {
  fill_pieces(pieces, [&](const FileTensor& tensor) {
    // Drawn on the CPU, so that every device starts from the same numbers.
    Tensor values = at::empty(tensor.sizes, at::kFloat);
    if (values.dim() == 1) return values.fill_(1);  // A norm's gain.
    values.normal_(0, config.init_std,
                   at::make_generator<at::CPUGeneratorImpl>(hash_bytes(tensor.name, seed)));
    if (tensor.name == kEmbedding && config.pad_token) values[*config.pad_token].zero_();
    return values;
  });
}

WeightFiles::WeightFiles(const fs::path& folder, const ModelConfig& config) : folder_(folder) {
  for (const fs::path& file : find_weight_files(folder)) {
    std::map<std::string, Tensor> shard = formats::read_safetensors(file);
    tensors_.merge(shard);
    if (!shard.empty())
      reject("{} has the tensor {}, and so has another shard", file.string(), shard.begin()->first);
  }
  if (const auto quantization = config.json.value("quantization_config", nlohmann::json());
      !quantization.is_null()) {
    std::tie(bits_, group_size_) = read_packing(quantization, folder);
  }
  unstack_experts(tensors_);
  // Some writers keep a copy of a tied head.
  const auto head = tensors_.extract(config.tie_embeddings ? "lm_head.weight" : "");
  check(config);
  require(!head || head.mapped().to(read(kEmbedding).dtype()).equal(read(kEmbedding)),
          "{} has an lm_head.weight of its own, which tie_word_embeddings = true would discard",
          folder.string());
  dtype_ = read(kEmbedding).scalar_type();
}

void WeightFiles::check(const ModelConfig& config) const {
  std::set<std::string> unused;
  for (const auto& [name, tensor] : tensors_) unused.insert(name);
  const auto take = [&](const std::string& name) {
    require(unused.erase(name) > 0, "{} lacks the tensor {}", folder_.string(), name);
    return tensors_.at(name);
  };
  LanguageModel shapes(config);
  for (const auto& [name, expected, parameter, expert] : file_tensors(shapes)) {
    const std::string layer = layer_of(name);
    std::vector<int64_t> shape;
    if (bits_ > 0 && tensors_.contains(layer + ".qweight")) {
      shape = formats::gptq_shape(
          {take(layer + ".qweight"), take(layer + ".qzeros"), take(layer + ".scales")}, bits_,
          group_size_, layer);
    } else {
      const Tensor found = take(name);
      require(found.is_floating_point(), "{}: {} holds integers", folder_.string(), name);
      shape = found.sizes().vec();
    }
    require(expected == shape, "{}: {} has shape {}, but the model's config gives {}",
            folder_.string(), name, shape, expected);
  }
  if (!unused.empty()) {
    reject("{} has the tensor {}, for which the model's config has no place", folder_.string(),
           *unused.begin());
  }
}

uint64_t WeightFiles::fingerprint() const {
  uint64_t hash = 0;
  for (const auto& [name, tensor] : tensors_)
    hash = hash_bytes(formats::bytes_of(tensor).substr(0, 4096), hash);
  return hash;
}

Tensor WeightFiles::read(const std::string& name) const {
  if (const auto plain = tensors_.find(name); plain != tensors_.end()) return plain->second;
  const auto part = [&](const char* suffix) { return tensors_.at(layer_of(name) + suffix); };
  return formats::unpack_gptq({part(".qweight"), part(".qzeros"), part(".scales")}, bits_,
                              group_size_);
}

void WeightFiles::load_into(Pieces pieces) const {
  fill_pieces(pieces, [&](const FileTensor& tensor) { return read(tensor.name); });
  for (const nn::Piece& piece : pieces) {
    const auto [lowest, highest] = piece.values.aminmax();
    require(std::isfinite(lowest.item<double>()) && std::isfinite(highest.item<double>()),
            "{}: {} holds a NaN or an infinity", folder_.string(), piece.parameter.name);
  }
}

void save_weights(LanguageModel& model, Pieces pieces, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& ranks) {
  std::optional<formats::SafetensorsWriter> writer;
  if (ranks.rank() == 0) {
    std::vector<formats::TensorEntry> entries;
    for (const FileTensor& tensor : file_tensors(model))
      entries.push_back({tensor.name, dtype, tensor.sizes});
    writer.emplace(file, std::move(entries));
  }
  gather_pieces(model, pieces, &nn::Piece::values, ranks,
                [&](const FileTensor&, const Tensor& value) { writer->write(value); });
  if (writer) writer->finish();
}

}  // namespace switchyard::models
