#include "models/adapters/adapter.h"

#include <set>

#include "base/error.h"

namespace switchyard::models {
namespace {

constexpr std::string_view kWeightPart = "weight";

std::string with_ending(const std::string& name, std::string_view old, std::string_view ending) {
  return name.substr(0, name.size() - old.size()).append(ending);
}

// The inverse of Adapter::of_trained().
std::map<std::string, Tensor> as_trained(const Adapter& adapter, double scale) {
  std::map<std::string, Tensor> tensors = adapter.replaced;
  for (const auto& [name, update] : adapter.updates) {
    tensors[name_in_gate(with_ending(name, kWeightPart, LowRankUpdate::kA))] = update.a_RK;
    tensors[with_ending(name, kWeightPart, LowRankUpdate::kB)] =
        update.b_NR * (update.scale / scale);
  }
  return tensors;
}

}  // namespace

Adapter Adapter::of_trained(const std::map<std::string, Tensor>& tensors, double scale) {
  Adapter adapter;
  for (const auto& [name, values] : tensors) {
    if (name.ends_with(LowRankUpdate::kB)) {
      const Tensor& a_RK =
          tensors.at(name_in_gate(with_ending(name, LowRankUpdate::kB, LowRankUpdate::kA)));
      adapter.updates[with_ending(name, LowRankUpdate::kB, kWeightPart)] = {a_RK, values, scale};
    } else if (!name.ends_with(LowRankUpdate::kA)) {
      adapter.replaced[name] = values;
    }
  }
  return adapter;
}

Tensor Adapter::merged(const FileTensor& tensor, const WeightFiles& base) const {
  const auto own = replaced.find(tensor.name);
  Tensor values = own == replaced.end() ? base.read(tensor) : own->second;
  const auto found = updates.find(tensor.name);
  if (found == updates.end()) return values;
  const auto& [a_RK, b_NR, scale] = found->second;
  return values.to(at::kFloat).addmm(b_NR, a_RK, 1, scale);
}

void Adapter::attach_to(LanguageModel& model, const at::TensorOptions& options) const {
  std::map<std::string, std::pair<Tensors, Tensors>> factors;  // By parameter.
  for (const FileTensor& tensor : file_tensors(model)) {
    const auto found = updates.find(tensor.name);
    if (found == updates.end()) continue;
    factors[tensor.parameter].first.push_back(found->second.a_RK);
    factors[tensor.parameter].second.push_back(found->second.b_NR * found->second.scale);
  }
  const std::map<std::string, LinearLayer*> layers = linear_layers(model);
  for (const auto& [name, own] : factors) {
    LowRankUpdate& update = LowRankUpdate::add_to(*layers.at(name), own.first[0].size(0), 1);
    const auto bind = [&](nn::Parameter& slot, const Tensors& parts) {
      slot.bind(at::stack(parts)
                    .view(slot->sizes())
                    .to(slot.is_always_float32() ? options.dtype(at::kFloat) : options));
    };
    bind(update.a_RK, own.first);
    bind(update.b_NR, own.second);
  }
}

void Adapter::require_fit(LanguageModel& model, const LoraConfig& config,
                          std::string_view key) const {
  std::set<std::string> trained;
  for (const FileTensor& tensor : file_tensors(model)) {
    if (!is_of_base(*tensor.slot)) trained.insert(tensor.name);
  }
  for (const auto& [name, update] : updates) {
    require(trained.contains(with_ending(name, kWeightPart, LowRankUpdate::kB)),
            "{} adapts {}, so lora.target_modules must have that too", key, module_of(name));
    require(update.a_RK.size(0) == config.r,
            "{} has rank {} in {}, but lora.r = {}; training needs one rank in all layers", key,
            update.a_RK.size(0), module_of(name), config.r);
    const auto gate = updates.find(name_in_gate(name));
    require(gate != updates.end() && gate->second.a_RK.equal(update.a_RK),
            "{} gives {} a lora_A of its own, but in training it shares that of gate_proj", key,
            module_of(name));
  }
}

void Adapter::load_into(LanguageModel& model, Pieces pieces, const LoraConfig& config) const {
  const std::map<std::string, Tensor> tensors = as_trained(*this, config.scale());
  std::set<std::string> parameters;
  for (const FileTensor& tensor : file_tensors(model)) {
    if (tensors.contains(tensor.name)) parameters.insert(tensor.parameter);
  }
  std::vector<nn::Piece> own;
  std::ranges::copy_if(pieces, std::back_inserter(own), [&](const nn::Piece& piece) {
    return parameters.contains(piece.parameter.name);
  });
  fill_pieces(own, [&](const FileTensor& tensor) { return tensors.at(tensor.name); });
}

}  // namespace switchyard::models
