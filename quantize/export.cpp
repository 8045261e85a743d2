#include "quantize/export.h"

#include "formats/gptq.h"
#include "models/file_names.h"
#include "models/weight_writer.h"

namespace switchyard::quantize {
namespace {

using models::FileTensor;
using nlohmann::json;

std::string layer_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

Tensor own_part(const FileTensor& tensor, const Tensor& x) {
  return tensor.expert ? x[*tensor.expert] : x;
}

std::optional<QuantizedWeight> find_rounded(const QuantizedWeights& weights,
                                            const FileTensor& tensor) {
  const auto found = weights.find(tensor.parameter);
  if (found == weights.end()) return std::nullopt;
  const auto& [codes, scales, bits, width] = found->second;
  return QuantizedWeight{own_part(tensor, codes), own_part(tensor, scales), bits, width};
}

void write_fake(models::LoadedModel& source, const QuantizedWeights& weights,
                const fs::path& file) {
  models::WeightWriter writer(source.model, file, source.stored_dtype);
  for (const FileTensor& tensor : models::file_tensors(source.model)) {
    const auto rounded = find_rounded(weights, tensor);
    writer.write(tensor, rounded ? rounded->dequantize() : own_part(tensor, **tensor.slot));
  }
  writer.finish();
}

// Returns the layers that depart from the plan.
json write_packed(models::LoadedModel& source, const QuantizedWeights& weights, const Plan& plan,
                  const fs::path& file) {
  const models::FileLayout& published = source.model.config().file_layout;
  const models::FileLayout layout =
      can_pack_experts(published) ? models::one_by_one(published) : published;
  std::map<std::string, Tensor> tensors;
  json extra = json::object();
  for (const FileTensor& tensor : models::file_tensors(source.model)) {
    const models::Location location = models::locate(tensor, layout);
    const std::string layer = layer_of(location.name);
    const auto note = [&](const json& setting) {
      // Readers look for the name that their module has, which for some is ours.
      extra[layer] = extra[layer_of(tensor.name)] = setting;
    };
    const Tensor value = own_part(tensor, **tensor.slot);
    if (const auto rounded = find_rounded(weights, tensor)) {
      if (rounded->group_width < plan.group_size) note({{"group_size", rounded->group_width}});
      const formats::GptqLayer parts =
          formats::pack_gptq(rounded->codes, rounded->scales, plan.bits);
      tensors[layer + ".qweight"] = parts.qweight;
      tensors[layer + ".qzeros"] = parts.qzeros;
      tensors[layer + ".scales"] = parts.scales;
    } else if (location.is_stack) {
      location.put(tensors[location.name], *tensor.expert, value, source.stored_dtype);
    } else {
      tensors[location.name] = value.to(at::kCPU, models::saved_type(tensor, source.stored_dtype));
      if (value.dim() == 2 && layer.starts_with("model.layers."))
        note({{"bits", 16}, {"data_type", "fp"}});
    }
  }
  formats::write_shards(file, tensors);
  return extra;
}

}  // namespace

void export_model(models::LoadedModel& source, const QuantizedWeights& weights, const Plan& plan,
                  const fs::path& folder) {
  const fs::path file = folder / "model.safetensors";
  json quantization;
  if (plan.format == "fake") {
    write_fake(source, weights, file);
  } else {
    quantization = {{"quant_method", "auto-round"},
                    {"packing_format", "auto_round:auto_gptq"},
                    {"autoround_version", "0.15.0"},  // The release whose format this is.
                    {"bits", plan.bits},
                    {"group_size", plan.group_size},
                    {"sym", true},
                    {"data_type", "int"},
                    {"block_name_to_quantize", "model.layers"}};
    quantization["extra_config"] = write_packed(source, weights, plan, file);
  }
  source.companions.write(folder);
  models::write_config_json(folder, source.model.config(), source.stored_dtype, quantization);
}

}  // namespace switchyard::quantize
