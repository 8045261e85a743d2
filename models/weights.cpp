#include "models/weights.h"

#include <ATen/CPUGeneratorImpl.h>

#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "formats/gptq.h"
#include "formats/mapped_tensor.h"
#include "formats/safetensors.h"

namespace switchyard::models {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens.weight";

std::string layer_of(const std::string& weight_name) {
  return weight_name.substr(0, weight_name.rfind('.'));
}

std::vector<fs::path> find_weight_files(const fs::path& folder) {
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (fs::exists(single)) return {single};
  require(fs::exists(index), "{} holds no weights: it has neither {} nor {}", folder.string(),
          single.filename().string(), index.filename().string());
  std::set<fs::path> files;
  for (const nlohmann::json& name : read_json_object(index).value("weight_map", nlohmann::json())) {
    require(name.is_string() && name.get<std::string>().find('/') == std::string::npos,
            "{} names {}, which is not a file of its own folder", index.string(), name.dump());
    files.insert(folder / name.get<std::string>());
  }
  return {files.begin(), files.end()};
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

std::string expert_tensor_name(const std::string& parameter, int64_t expert) {
  constexpr std::string_view kList = "experts.";
  return std::string(parameter).insert(parameter.rfind(kList) + kList.size(),
                                       fmt::format("{}.", expert));
}

void for_each_file_tensor(nn::Module& model, const parallel::Group& experts,
                          const std::function<void(const std::string&, const Tensor&)>& visit,
                          const std::string& prefix) {
  for (const auto& [name, slot] : model.named_parameters(prefix)) {
    const Tensor value = (*slot)->detach();
    if (slot->sharding() == nn::Sharding::kReplicated) {
      visit(name, value);
      continue;
    }
    for (int64_t e = 0; e < value.size(0); ++e) {
      visit(expert_tensor_name(name, experts.rank() * value.size(0) + e), value[e]);
    }
  }
}

void initialize_weights(LanguageModel& model, uint64_t seed, const parallel::Group& experts) {
  const ModelConfig& config = model.config();
  for_each_file_tensor(model, experts, [&](const std::string& name, const Tensor& tensor) {
    if (tensor.dim() == 1) {  // A norm's gain.
      tensor.fill_(1);
      return;
    }
    // Drawn on the CPU, so that every device starts from the same numbers.
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(hash_bytes(name, seed));
    tensor.copy_(at::empty(tensor.sizes(), at::kFloat).normal_(0, config.init_std, generator));
    if (name == kEmbedding && config.pad_token) tensor[*config.pad_token].zero_();
  });
}

WeightFiles::WeightFiles(const fs::path& folder, const ModelConfig& config) : folder_(folder) {
  for (const fs::path& file : find_weight_files(folder))
    tensors_.merge(formats::read_safetensors(file));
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
  for_each_file_tensor(shapes, {}, [&](const std::string& name, const Tensor& expected) {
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
    require(expected.sizes() == shape, "{}: {} has shape {}, but the model's config gives {}",
            folder_.string(), name, shape, expected.sizes().vec());
  });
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

void WeightFiles::load_into(LanguageModel& model, const parallel::Group& experts) const {
  for_each_file_tensor(model, experts, [&](const std::string& name, const Tensor& tensor) {
    tensor.copy_(read(name));
    const auto [lowest, highest] = tensor.aminmax();
    require(std::isfinite(lowest.item<double>()) && std::isfinite(highest.item<double>()),
            "{}: {} holds a NaN or an infinity", folder_.string(), name);
  });
}

void save_weights(LanguageModel& model, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& experts) {
  std::optional<formats::SafetensorsWriter> writer;
  if (experts.rank() == 0) {
    std::vector<formats::TensorEntry> entries;
    LanguageModel whole(model.config());
    for_each_file_tensor(whole, {}, [&](const std::string& name, const Tensor& tensor) {
      entries.push_back({name, dtype, tensor.sizes().vec()});
    });
    writer.emplace(file, std::move(entries));
  }
  for (const auto& [name, slot] : model.named_parameters()) {
    const Tensor local = (*slot)->detach();
    const bool stacked = slot->sharding() == nn::Sharding::kByExpert;
    for (const Tensor& tensor : stacked ? experts.all_gather(local).unbind() : Tensors{local}) {
      if (writer) writer->write(tensor);
    }
  }
  if (writer) writer->finish();
}

}  // namespace switchyard::models
