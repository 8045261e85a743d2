#include "models/stored_weights.h"

#include <set>

#include "base/error.h"
#include "formats/gptq.h"
#include "formats/safetensors.h"
#include "models/folder_files.h"

namespace switchyard::models {
namespace {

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
}

void StoredWeights::read_quantization(const json& quantization) {
  const auto get = [&](const char* key, const json& fallback = {}) {
    return quantization.contains(key) ? quantization[key] : fallback;
  };
  const auto expect = [&](bool ok, const char* key, std::string_view supported) {
    require(ok, "{}: quantization_config.{} = {} is not supported yet; only {} is", folder_, key,
            get(key).dump(), supported);
  };
  const auto only = [&](const char* key, const json& value) {
    expect(get(key, value) == value, key, value.dump());
  };

  const json method = get("quant_method");
  if (method == "auto-round") {
    method_ = Method::kAutoRound;
    only("packing_format", "auto_round:auto_gptq");
    const json bits = get("bits");
    expect(bits == 2 || bits == 3 || bits == 4 || bits == 8, "bits", "2, 3, 4 or 8");
    expect(get("group_size").is_number_integer(), "group_size", "a whole number");
    bits_ = bits;
    group_size_ = get("group_size");
  } else if (method == "fp8") {
    method_ = Method::kFp8;
    only("fmt", "e4m3");
    only("activation_scheme", "dynamic");
    const json block = get("weight_block_size", {128, 128});
    const auto is_size = [](const json& x) {
      return x.is_number_integer() && x.get<int64_t>() > 0;
    };
    expect(block.is_array() && block.size() == 2 && std::ranges::all_of(block, is_size),
           "weight_block_size", "a pair of sizes");
    block_ = {block[0], block[1]};
  } else {
    method_ = Method::kMxfp4;
    expect(method == "mxfp4", "quant_method", "fp8, mxfp4 or auto-round");
  }
}

std::optional<StoredWeight> StoredWeights::take(const std::string& name, bool is_transposed) {
  if (method_ == Method::kAutoRound && name.ends_with(".weight")) {
    const std::string layer = name.substr(0, name.rfind('.'));
    if (tensors_.contains(layer + ".qweight")) return take_gptq(layer);
  }
  if (method_ == Method::kMxfp4 && tensors_.contains(name + "_blocks")) return take_mxfp4(name);
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  if (method_ == Method::kFp8 && found->second.element_size() == 1) {
    require(!is_transposed, "{}: {} is a transposed stack in FP8, which is not supported yet",
            folder_, name);
    return take_fp8(name);
  }

  Tensor floats = take_tensor(name);
  require(floats.is_floating_point(), "{}: {} holds integers", folder_, name);
  if (is_transposed && floats.dim() >= 2) floats = floats.mT();
  return StoredWeight{floats.sizes().vec(), {floats}, [](const Tensors& x, const Window& window) {
                        return window.of(x[0]);
                      }};
}

Tensor StoredWeights::take_tensor(const std::string& name) {
  auto node = tensors_.extract(name);
  require(!node.empty(), "{} lacks the tensor {}", folder_, name);
  return std::move(node.mapped());
}

StoredWeight StoredWeights::take_gptq(const std::string& layer) {
  const Tensors parts{take_tensor(layer + ".qweight"), take_tensor(layer + ".qzeros"),
                      take_tensor(layer + ".scales")};
  return {formats::gptq_shape({parts[0], parts[1], parts[2]}, bits_, group_size_, layer), parts,
          [bits = bits_, group_size = group_size_](const Tensors& x, const Window& window) {
            return formats::unpack_gptq({x[0], x[1], x[2]}, bits, group_size, window);
          }};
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
