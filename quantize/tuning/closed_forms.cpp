#include "quantize/tuning/closed_forms.h"

#include "quantize/fused_layers.h"
#include "quantize/scheme_assignment.h"

namespace switchyard::quantize {
namespace {

QuantizedReader closed_form(const Task& task, const Store& store, bool takes_chosen_ranges) {
  const auto quantizers =
      std::make_shared<Quantizers>(task.layout, Quantizer::Options{.region = {.enable = false}});
  return [&task, &store, takes_chosen_ranges, quantizers](const FileTensor& tensor) {
    const auto stored = [&](const char* part) {
      return store.tensor(fmt::format("{}/{}", tensor.name, part)).to(task.device);
    };
    QuantizedWeight weight = store.quantized(task.layout, tensor);
    const formats::Encoding& encoding = weight.scheme.weights;
    Rounding rounding(task.floats(tensor).to(task.device).unsqueeze(0), encoding,
                      stored("largest").flatten().narrow(0, 0, 1));
    if (takes_chosen_ranges) rounding.set_ranges(stored("low"), stored("high"));
    take_matrix(quantizers->of(encoding).quantize(rounding), 0, weight);
    return weight;
  };
}

// By fused_name(): matrices that a server joins share NVFP4's outer scale.
NamedTensors largest_of_fused(const Layout& layout, const WeightReader& floats, at::Device device) {
  NamedTensors largest;
  for (const FileTensor& tensor : layout.tensors) {
    const MaybeScheme scheme = scheme_of(layout, tensor);
    if (!scheme || scheme->weights.grid != formats::Grid::kNvfp4) continue;
    const Tensor own = floats(tensor).abs().max().to(device, at::kFloat).view(1);
    Tensor& shared = largest[fused_name(layout.config, tensor)];
    shared = shared.defined() ? at::maximum(shared, own) : own;
  }
  return largest;
}

}  // namespace

QuantizedReader rounded_to_nearest(const Task& task, const Store& store) {
  return closed_form(task, store, false);
}

QuantizedReader rounded_without_tuning(const Task& task, const Store& store) {
  return closed_form(task, store, true);
}

QuantizedReader rounded_without_data(const Plan& plan, const Layout& layout, WeightReader floats,
                                     at::Device device) {
  const auto quantizers =
      std::make_shared<Quantizers>(layout, Quantizer::Options{.region = {.enable = plan.compile}});
  const NamedTensors largest = largest_of_fused(layout, floats, device);
  return [&layout, floats = std::move(floats), device, searches = plan.searches, quantizers,
          largest](const FileTensor& tensor) {
    QuantizedWeight weight{layout.schemes.at(tensor.name)};
    const formats::Encoding& encoding = weight.scheme.weights;
    const bool shares_scale = encoding.grid == formats::Grid::kNvfp4;
    const Tensor largest_1 =
        shares_scale ? largest.at(fused_name(layout.config, tensor)) : Tensor();
    take_matrix(
        quantizers->of(encoding).round(floats(tensor).to(device), encoding, searches, largest_1), 0,
        weight);
    return weight;
  };
}

}  // namespace switchyard::quantize
