#include "models/hf/stored_weights.h"

#include <set>

#include "base/error.h"
#include "formats/safetensors.h"
#include "models/hf/file_names.h"
#include "models/hf/folder_files.h"
#include "models/quantized/layer_schemes.h"

namespace switchyard::models {
namespace {

using formats::Packing;
using formats::QuantizedWeight;
using formats::Window;
using nlohmann::json;
using Tensors = std::vector<Tensor>;

std::vector<fs::path> find_weight_files(const fs::path& folder) {
  const fs::path single = file_within(folder, "model.safetensors");
  if (fs::exists(single)) return {single};
  const fs::path index = file_within(folder, "model.safetensors.index.json");
  if (!fs::exists(index)) {
    for (const char* pickle : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
      require(!fs::exists(folder / pickle),
              "{} has its weights only as {}, but we read safetensors; to convert them, load the "
              "model in transformers and call save_pretrained()",
              folder.string(), pickle);
    }
    reject("{} holds no weights: it has neither {} nor {}", folder.string(),
           single.filename().string(), index.filename().string());
  }
  std::set<std::string> names;
  for (const json& name : read_json_object(index).value("weight_map", json())) {
    require(name.is_string(), "{} names {}, which is not a file", index.string(), name.dump());
    names.insert(name.get<std::string>());
  }
  std::vector<fs::path> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back(file_within(folder, name));
  return files;
}

std::string layer_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

// transformers 5.27 gives Kimi K2.5's layers the name of those of its vision tower as it saves
// them.
void rename_blocks_to_layers(std::map<std::string, Tensor>& tensors) {
  const std::string saved = "language_model.model.blocks.";
  for (auto next = tensors.lower_bound(saved);
       next != tensors.end() && next->first.starts_with(saved);) {
    auto entry = tensors.extract(next++);
    entry.key().replace(0, saved.size(), "language_model.model.layers.");
    tensors.insert(std::move(entry));
  }
}

// Without making floats of the codes.
bool is_finite(const QuantizedWeight& weight) {
  const formats::Encoding& encoding = weight.scheme.weights;
  const auto all = [](const Tensor& truths) { return truths.all().item<bool>(); };
  const auto is_positive = [&](const Tensor& x) {
    return !x.defined() || all(x.isfinite() & (x > 0));
  };
  const bool has_e4m3_codes = !encoding.is_integer() && encoding.bits == 8;
  return all(encoding.grid == formats::Grid::kMx ? weight.scales != 255
                                                 : weight.scales.to(at::kFloat).isfinite()) &&
         is_positive(weight.outer_scales) && is_positive(weight.input_range) &&
         (!has_e4m3_codes || all(weight.codes.bitwise_and(127) != 127));
}

}  // namespace

StoredWeight StoredWeight::expert(int64_t index) const {
  StoredWeight one{{sizes.begin() + 1, sizes.end()}, tensors, decode};
  for (Tensor& tensor : one.tensors) tensor = tensor[index];
  return one;
}

StoredWeights::StoredWeights(const fs::path& folder, const json& quantization) : folder_(folder) {
  if (!quantization.is_null()) read_quantization(quantization);
  for (const fs::path& file : find_weight_files(folder)) {
    std::map<std::string, Tensor> shard = formats::read_safetensors(file);
    tensors_.merge(shard);
    if (!shard.empty())
      reject("{} has the tensor {}, and so has another shard", file.string(), shard.begin()->first);
  }
  rename_blocks_to_layers(tensors_);
}

void StoredWeights::read_quantization(const json& quantization) {
  const ConfigFields config(quantization, folder_ + ": quantization_config");
  schemes_ = LayerSchemes::read(config);
  if (schemes_) {
    method_ = Method::kPacked;
  } else if (config["quant_method"] == "fp8") {
    method_ = Method::kFp8;
    if (config["fmt"] != "float8_e4m3fn") config.only("fmt", "e4m3");
    config.only("activation_scheme", "dynamic");
    block_ = {128, 128};
    if (quantization.contains("weight_block_size"))
      std::tie(block_.rows, block_.columns) = config.block("weight_block_size");
  } else {
    method_ = Method::kMxfp4;
    config.expect(config["quant_method"] == "mxfp4", "quant_method",
                  "auto-round, gptq, awq, compressed-tensors, fp8 or mxfp4");
  }
}

std::optional<StoredWeight> StoredWeights::take(const Location& location,
                                                const std::string& own_name) {
  const std::string& name = location.name;
  if (method_ == Method::kPacked) {
    if (auto weight = take_packed(location, own_name)) return weight;
  }
  if (method_ == Method::kMxfp4 && tensors_.contains(name + "_blocks")) return take_mxfp4(name);
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  if (method_ == Method::kFp8 && found->second.element_size() == 1) {
    require(!location.is_transposed,
            "{}: {} is a transposed stack in FP8, which is not supported yet", folder_, name);
    return take_fp8(name);
  }

  Tensor floats = take_tensor(name);
  require(floats.is_floating_point(), "{}: {} holds integers", folder_, name);
  // Codes that lost their scales would pass for weights.
  require(method_ != Method::kPacked || floats.element_size() > 1, "{} lacks the tensor {}_scale",
          folder_, name);
  if (location.is_transposed && floats.dim() >= 2) floats = floats.mT();
  return StoredWeight{floats.sizes().vec(), {floats}, [](const Tensors& x, const Window& window) {
                        return window.of(x[0]);
                      }};
}

Tensor StoredWeights::take_tensor(const std::string& name) {
  auto node = tensors_.extract(name);
  require(!node.empty(), "{} lacks the tensor {}", folder_, name);
  return std::move(node.mapped());
}

std::optional<StoredWeight> StoredWeights::take_packed(const Location& location,
                                                       const std::string& own_name) {
  if (location.sizes.size() != 2 || !location.name.ends_with(".weight")) return std::nullopt;
  const std::string name = layer_of(location.name);
  const auto has = [&](const char* part) { return tensors_.contains(name + "." + part); };
  Packing packing = schemes_->packing();
  if (packing == Packing::kCompressed) {
    if (!has("weight_packed") && !has("weight_scale")) return std::nullopt;
    if (has("weight")) packing = Packing::kCompressedBytes;
  } else {
    if (!has("qweight")) return std::nullopt;
    if (has("g_idx") && packing == Packing::kGptq) packing = Packing::kGptqIndexed;
  }
  const auto schemes = schemes_->find(std::array{name, layer_of(own_name)});
  require(!schemes.empty(), "{}: {} is quantised, but quantization_config gives it no scheme",
          folder_, name);

  const auto layer_in = [&](const formats::Scheme& scheme) {
    return formats::PackedLayer{packing, scheme, location.sizes[0], location.sizes[1]};
  };
  const auto fitting = std::ranges::find_if(schemes, [&](const formats::Scheme& scheme) {
    return std::ranges::all_of(layer_in(scheme).entries(), [&](const formats::TensorEntry& entry) {
      const auto found = tensors_.find(name + "." + entry.name);
      return found != tensors_.end() && found->second.sizes() == entry.shape;
    });
  });
  const formats::PackedLayer layer = layer_in(fitting == schemes.end() ? schemes[0] : *fitting);
  StoredWeight weight{location.sizes};
  formats::Parts parts;
  for (const formats::TensorEntry& entry : layer.entries())
    weight.tensors.push_back(parts[entry.name] = take_tensor(name + "." + entry.name));
  const std::string source = folder_ + ": " + name;
  parts = layer.checked(std::move(parts), source);
  weight.decode = [layer, parts](const Tensors&, const Window& window) {
    return layer.read(parts, window);
  };
  weight.unpack = [layer, parts, source] {
    QuantizedWeight whole = layer.unpack(parts);
    require(is_finite(whole), "{} holds a NaN, an infinity or a scale that cannot divide", source);
    return whole;
  };
  return weight;
}

StoredWeight StoredWeights::take_fp8(const std::string& name) {
  // In spite of their name, the scales multiply.
  const Tensors parts{take_tensor(name), take_tensor(name + "_scale_inv")};
  return {formats::fp8_shape(parts[0], parts[1], block_, folder_ + ": " + name), parts,
          [block = block_](const Tensors& x, const Window& window) {
            return formats::unpack_fp8(x[0], x[1], block, window);
          }};
}

StoredWeight StoredWeights::take_mxfp4(const std::string& name) {
  const Tensors parts{take_tensor(name + "_blocks"), take_tensor(name + "_scales")};
  return {formats::mxfp4_shape(parts[0], parts[1], folder_ + ": " + name), parts,
          [](const Tensors& x, const Window& window) {
            return formats::unpack_mxfp4(x[0], x[1], window);
          }};
}

}  // namespace switchyard::models
