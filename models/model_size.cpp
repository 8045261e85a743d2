// Sizes come from a model without memory, so that they hold for any family.
#include "models/model_size.h"

#include "models/language_model.h"

namespace switchyard::models {
namespace {

// Walks a model's parts in the order of the forward pass.
class PassCounter {
 public:
  explicit PassCounter(std::function<bool(const std::string&)> freezes)
      : freezes_(std::move(freezes)) {}

  // For each multiply-add with a weight: the forward pass, the input's gradient and its own.
  double of_weight(const nn::NamedParameter& weight) const {
    return 2 + (follows_trained_part_ ? 2 : 0) + (is_trained(weight) ? 2 : 0);
  }
  // For one between two activations, as in attention.
  double of_activations() const { return follows_trained_part_ ? 6 : 2; }

  void leave(const std::vector<nn::NamedParameter>& part) {
    for (const nn::NamedParameter& weight : part) follows_trained_part_ |= is_trained(weight);
  }

 private:
  bool is_trained(const nn::NamedParameter& weight) const {
    return !weight.slot->is_state() && !weight.slot->is_frozen() &&
           !(freezes_ && freezes_(weight.name));
  }

  std::function<bool(const std::string&)> freezes_;
  bool follows_trained_part_ = false;
};

double size_of(const nn::NamedParameter& weight) {
  return weight.slot->is_state() ? 0 : static_cast<double>((*weight.slot)->numel());
}

std::vector<nn::NamedParameter> parameters_under(std::vector<nn::NamedParameter> all,
                                                 const std::string& prefix) {
  std::erase_if(all, [&](const auto& each) { return !each.name.starts_with(prefix); });
  return all;
}

}  // namespace

int64_t ModelConfig::num_parameters() const {
  const auto shapes = build_model(*this);
  int64_t count = 0;
  for (const auto& [name, slot] : shapes->named_parameters())
    count += slot->is_state() ? 0 : (*slot)->numel();
  return count;
}

double ModelConfig::flops_per_token(int64_t seq_len) const {
  const auto length = static_cast<double>(seq_len);
  return FlopCounter(*this).count({at::ones({seq_len}, at::kDouble), length}) / length;
}

// The order within a mixer or an MLP is not known here. So the first one that is trained counts no
// gradient of an activation, which errs on the low side, as does leaving out sparse attention's
// indexer.
FlopCounter::FlopCounter(const ModelConfig& config,
                         const std::function<bool(const std::string&)>& freezes) {
  const auto shapes = build_model(config);
  PassCounter passes(freezes);
  passes.leave(shapes->embedding_parameters());
  for (int64_t i = 0; i < std::ssize(config.layers); ++i) {
    const LayerConfig& layer = config.layers[i];
    const std::vector<nn::NamedParameter> block = shapes->block_parameters(i);
    for (const std::string& name :
         {layer.norms.mixer_input, layer.mixer.name, layer.norms.mixer_output,
          layer.norms.mlp_input, std::string("mlp"), layer.norms.mlp_output}) {
      const auto part = parameters_under(block, fmt::format("model.layers.{}.{}.", i, name));
      for (const nn::NamedParameter& weight : part) {
        if (layer.mixer.selection.count > 0 && weight.slot->is_frozen()) continue;  // An indexer's.
        const bool is_stack = weight.slot->sharding() == nn::Sharding::kByExpert;
        (is_stack ? per_routed_token_ : per_token_) += size_of(weight) * passes.of_weight(weight);
      }
      if (name == layer.mixer.name) {
        const MixerCost& cost = layer.mixer.cost;
        per_token_ += passes.of_activations() * static_cast<double>(cost.multiply_adds);
        per_key_[layer.window > 0 ? layer.window : layer.mixer.selection.count] +=
            passes.of_activations() * static_cast<double>(cost.multiply_adds_per_position);
      }
      passes.leave(part);
    }
  }
  if (config.num_experts > 0)
    per_routed_token_ *=
        static_cast<double>(config.top_k) / static_cast<double>(config.num_experts);

  const std::vector<nn::NamedParameter> head = shapes->head_parameters();
  for (const auto& part : {parameters_under(head, "model.norm."),
                           config.tie_embeddings ? shapes->embedding_parameters()
                                                 : parameters_under(head, "lm_head.")}) {
    for (const nn::NamedParameter& weight : part)
      per_label_ += size_of(weight) * passes.of_weight(weight);
    passes.leave(part);
  }
  if (!config.has_prediction_layer()) return;
  per_label_ *= 2;
  for (const nn::NamedParameter& weight : parameters_under(head, PredictionLayer::kPath))
    per_token_ += size_of(weight) * passes.of_weight(weight);
}

double FlopCounter::count(const TokenCounts& tokens, double dropped) const {
  double flops = tokens.total() * (per_token_ + per_routed_token_ * (1 - dropped)) +
                 tokens.labelled * per_label_;
  const Tensor keys_S = at::arange(1, tokens.by_position_S.size(0) + 1, at::kDouble);
  for (const auto& [window, per_key] : per_key_) {
    const Tensor seen_S = window > 0 ? keys_S.clamp_max(window) : keys_S;
    flops += per_key * seen_S.dot(tokens.by_position_S).item<double>();
  }
  return flops;
}

}  // namespace switchyard::models
