#include "quantize/export.h"

#include "formats/gptq.h"
#include "formats/safetensors.h"

namespace switchyard::quantize {
namespace {

// `extra` holds the layers that depart from the plan.
nlohmann::json quantization_config(const Plan& plan, const nlohmann::json& extra) {
  return {{"quant_method", "auto-round"},
          {"packing_format", "auto_round:auto_gptq"},
          {"autoround_version", "0.15.0"},  // The release whose format this is.
          {"bits", plan.bits},
          {"group_size", plan.group_size},
          {"sym", true},
          {"data_type", "int"},
          {"block_name_to_quantize", "model.layers"},
          {"extra_config", extra}};
}

}  // namespace

void export_model(models::LoadedModel& source, const QuantizedWeights& weights, const Plan& plan,
                  const fs::path& folder) {
  const bool packed = plan.format == "auto_round";
  std::map<std::string, Tensor> tensors;
  nlohmann::json extra = nlohmann::json::object();
  for (const auto& [parameter, slot] : source.model.named_parameters()) {
    const auto found = weights.find(parameter);
    const bool stacked = slot->sharding() == nn::Sharding::kByExpert;
    for (int64_t e = 0; e < (stacked ? (*slot)->size(0) : 1); ++e) {
      const auto own = [&](const Tensor& x) { return stacked ? x[e] : x; };
      const std::string name = stacked ? models::expert_tensor_name(parameter, e) : parameter;
      const std::string layer = name.substr(0, name.rfind('.'));
      if (found == weights.end()) {
        tensors[name] = own(**slot).to(source.stored_dtype);
        if (tensors[name].dim() == 2 && name.starts_with("model.layers."))
          extra[layer] = {{"bits", 16}, {"data_type", "fp"}};
        continue;
      }
      const auto& [codes, scales, bits, width] = found->second;
      if (packed) {
        if (width < plan.group_size) extra[layer] = {{"group_size", width}};
        const formats::GptqLayer parts = formats::pack_gptq(own(codes), own(scales), bits);
        tensors[layer + ".qweight"] = parts.qweight;
        tensors[layer + ".qzeros"] = parts.qzeros;
        tensors[layer + ".scales"] = parts.scales;
      } else {
        tensors[name] = QuantizedWeight{own(codes), own(scales), bits, width}.dequantize().to(
            source.stored_dtype);
      }
    }
  }
  formats::write_safetensors(folder / "model.safetensors", tensors);
  source.companions.write(folder);
  models::write_config_json(folder, source.model.config(), source.stored_dtype,
                            packed ? quantization_config(plan, extra) : nlohmann::json());
}

}  // namespace switchyard::quantize
