// fp8: the form that DeepSeek-V3 is published in, with E4M3 weights and a scale for each block.
#include <set>

#include "base/error.h"
#include "models/family.h"
#include "quantize/export/folder_format.h"
#include "quantize/export/folder_weights.h"
#include "quantize/fused_layers.h"
#include "quantize/scheme_assignment.h"

namespace switchyard::quantize {
namespace {

constexpr int64_t kFp8Block = 128;
constexpr Scheme kBlockScheme{{formats::Grid::kFp8, 8, kFp8Block, kFp8Block},
                              formats::Encoding{formats::Grid::kFp8, 8, kFp8Block}};

FolderItem pack_fp8_blocks(const Rounded& model, const FileTensor& tensor) {
  const std::string name = models::locate(tensor, model.layout.config.file_layout).name;
  const auto blocks = [&](size_t side) { return tensor.sizes[side] / kFp8Block; };
  const auto make = [&model, &tensor] {
    const QuantizedWeight weight = model.quantized(tensor);
    return std::vector{weight.codes.view(at::kFloat8_e4m3fn), weight.scales};
  };
  return {{{name, at::kFloat8_e4m3fn, tensor.sizes},
           {name + "_scale_inv", at::kFloat, {blocks(0), blocks(1)}}},
          make};
}

// By their names in the file and in a loaded model. Loaders round every layer that is not listed.
std::set<std::string> list_float_layers(const Rounded& model) {
  std::set<std::string> layers{std::string(kHeadLayer)};
  const auto add = [&](const std::string& name) { layers.insert(name.substr(0, name.rfind('.'))); };
  for (const FileTensor& tensor : model.layout.tensors) {
    if (tensor.sizes.size() != 2 || model.layout.schemes.contains(tensor.name)) continue;
    std::ranges::for_each(models::known_names(tensor, model.layout.config.file_layout), add);
  }
  std::ranges::copy(model.carried.layer_names(), std::inserter(layers, layers.end()));
  std::ranges::copy(tower_names(model.layout.config, model.carried),
                    std::inserter(layers, layers.end()));
  return layers;
}

class Fp8Format final : public FolderFormat {
 public:
  explicit Fp8Format(std::string prefix) : prefix_(std::move(prefix)) {}

  std::optional<Scheme> own_scheme() const override { return kBlockScheme; }
  bool mixes_experts() const override { return false; }

  // transformers cannot expand a short block. A layer that is published with one stays float, with
  // what vLLM fuses it to.
  void adapt(Layout& layout) const override {
    const models::ModelConfig& config = layout.config;
    std::set<std::string> uneven;
    for (const std::string& layer : models::family_named(config.family).serving.float_if_uneven) {
      for (const FileTensor& tensor : layout.tensors) {
        if (tensor.name.ends_with("." + layer + ".weight") && tensor.sizes[0] % kFp8Block != 0)
          uneven.insert(fused_name(config, tensor));
      }
    }
    for (const FileTensor& tensor : layout.tensors) {
      if (uneven.contains(fused_name(config, tensor))) layout.schemes.erase(tensor.name);
    }
  }

  void check(const Layout& layout,
             const models::TokenizerFiles& /*tokenizer_files*/) const override {
    const auto need = [&](bool ok, const std::string& what) {
      require(ok, "{0}format fp8 cannot hold {1}; try {0}format llm_compressor", prefix_, what);
    };
    need(!layout.config.file_layout.stacked, "the stacked experts of " + layout.config.family);
    for (const FileTensor& tensor : layout.tensors) {
      const MaybeScheme scheme = scheme_of(layout, tensor);
      need(scheme || !tensor.expert, "float experts, such as " + tensor.name);
      if (!scheme) continue;
      need(scheme == kBlockScheme, fmt::format("{}, but only FP8_BLOCK", scheme->name()));
      need(!tensor.name.starts_with(kHeadLayer), "a rounded head");
      need(tensor.sizes[0] % kFp8Block == 0 && tensor.sizes[1] % kFp8Block == 0,
           fmt::format("{}, since {} does not divide both its sides", tensor.name, kFp8Block));
    }
    if (const auto mix = find_fused_mix(layout))
      need(false, fmt::format("different schemes for {}, which vLLM fuses", *mix));
  }

  fs::path write(const Rounded& model, const fs::path& folder) const override {
    write_folder_weights(
        model, model.layout.config.file_layout,
        [&](const auto& weights) { return pack_fp8_blocks(model, *weights[0]); }, folder);
    return finish(model, folder,
                  {{"quant_method", "fp8"},
                   {"fmt", "e4m3"},
                   {"activation_scheme", "dynamic"},
                   {"weight_block_size", {kFp8Block, kFp8Block}},
                   {"modules_to_not_convert", list_float_layers(model)}});
  }

 private:
  std::string prefix_;
};

}  // namespace

std::unique_ptr<Format> make_fp8_format(const std::string& prefix) {
  return std::make_unique<Fp8Format>(prefix);
}

}  // namespace switchyard::quantize
