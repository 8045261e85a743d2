#include "trainer/job/optimizer_settings.h"

#include <c10/util/accumulate.h>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace switchyard::trainer {
namespace {

bool any_matches(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const auto& pattern) { return matches_part(pattern, name); });
}

// A router's rows are scores of experts, as the head's are of tokens, so it is no hidden matrix.
bool is_hidden_matrix(const nn::NamedParameter& parameter) {
  const auto& [name, slot] = parameter;
  const int64_t stacked = slot->sharding() == nn::Sharding::kByExpert ? 1 : 0;
  return (*slot)->dim() == 2 + stacked && (*slot)->size(-2) > 1 &&
         name.starts_with("model.layers.") && !matches_part(".mlp.gate.", name);
}

}  // namespace

void OptimizerSettings::declare(Options& options) {
  static constexpr Named<Method> kNames[] = {{"AdamW", Method::kAdamW}, {"Muon", Method::kMuon}};
  options
      .add("name", name, kNames, "Muon takes the blocks' matrices, and leaves the rest to AdamW.")
      .unbuilt({"Adam"});
  options
      .add("lr", lr,
           fmt::format("The peak learning rate; {} if unset. Loaded weights need one.",
                       kFromScratchLr))
      .at_least(0);
  options.add("beta1", beta1, "Decay of the gradient's running mean.").at_least(0).below(1);
  options.add("beta2", beta2, "Decay of its running square.").at_least(0).below(1);
  options.add("eps", eps, "Added to the root of that square.").at_least(1e-30);
  options.add("weight_decay", weight_decay, "Decoupled weight decay.").at_least(0);
  options.add("no_decay", no_decay,
              "No decay for parameters whose names contain one of these; * matches anything.");
  options.add("freeze", freeze, "Parameters that are not trained, named in the same way.");
  options.add("momentum", momentum, "Muon: decay of the gradient's running mean.")
      .at_least(0)
      .below(1);
  options.add("nesterov", nesterov, "Muon: look a step ahead along that mean.");
  options.add("ns_steps", ns_steps, "Muon: Newton-Schulz iterations.").at_least(1).below(100);
}

void OptimizerSettings::check(nn::Module& model) const {
  const std::vector<nn::NamedParameter> all = model.named_parameters();
  const auto require_matches = [&](const char* key, const std::vector<std::string>& patterns) {
    for (const std::string& pattern : patterns) {
      require(
          std::ranges::any_of(
              all, [&](const auto& parameter) { return matches_part(pattern, parameter.name); }),
          "optimizer.{}: no parameter's name contains '{}'; they look like {} and {}{}", key,
          pattern, all[0].name, all[1].name,
          matches_part(pattern, "lm_head.weight") ? ". A tied head is the first of these" : "");
    }
  };
  require_matches("no_decay", no_decay);
  require_matches("freeze", freeze);
  const ParameterCounts parameter_counts = count(model);
  require(parameter_counts.adamw + parameter_counts.muon > 0,
          "optimizer.freeze = [{}] leaves no parameter to train; narrow its patterns",
          fmt::join(freeze, ", "));
}

void OptimizerSettings::apply_freeze(nn::Module& model) const {
  for (const auto& [parameter, slot] : model.named_parameters()) {
    if (freezes(parameter)) slot->freeze();
  }
}

bool OptimizerSettings::freezes(const std::string& parameter) const {
  return any_matches(freeze, parameter);
}

OptimizerSettings::Method OptimizerSettings::method(const nn::NamedParameter& parameter) const {
  if (parameter.slot->is_frozen() || freezes(parameter.name)) return Method::kNone;
  return name == Method::kMuon && is_hidden_matrix(parameter) ? Method::kMuon : Method::kAdamW;
}

double OptimizerSettings::decay(const std::string& parameter) const {
  return any_matches(no_decay, parameter) ? 0 : weight_decay;
}

OptimizerSettings::ParameterCounts OptimizerSettings::count(nn::Module& model) const {
  std::array<int64_t, 3> by_method{};
  for (const nn::NamedParameter& parameter : model.named_parameters()) {
    if (parameter.slot->is_state()) continue;
    by_method.at(static_cast<size_t>(method(parameter))) +=
        c10::multiply_integers(parameter.slot->whole_sizes());
  }
  return {by_method[0], by_method[1], by_method[2]};
}

std::string OptimizerSettings::ParameterCounts::describe() const {
  std::vector<std::string> parts;
  if (muon > 0) parts.push_back(log::with_commas(muon) + " parameters train with Muon");
  if (adamw > 0)
    parts.push_back(log::with_commas(adamw) + (muon > 0 ? "" : " parameters train") +
                    " with AdamW");
  if (frozen + base > 0) parts.push_back(log::with_commas(frozen + base) + " are frozen");
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace switchyard::trainer
