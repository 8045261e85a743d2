#include "trainer/optimizer.h"

#include <fnmatch.h>

#include "base/error.h"
#include "kernels/optimizer.h"

namespace switchyard::trainer {
namespace {

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(("*" + pattern + "*").c_str(), name.c_str(), 0) == 0;
}

}  // namespace

void OptimizerSettings::declare(Options& options) {
  options.add("name", name, "The optimiser.").one_of({"AdamW"}, {"Adam", "Muon"});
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
}

bool OptimizerSettings::decays(const std::string& parameter) const {
  return std::ranges::none_of(
      no_decay, [&](const std::string& pattern) { return matches(pattern, parameter); });
}

void OptimizerSettings::check(nn::Module& model) const {
  const std::vector<nn::NamedParameter> all = model.named_parameters();
  for (const std::string& pattern : no_decay) {
    require(std::ranges::any_of(
                all, [&](const auto& parameter) { return matches(pattern, parameter.name); }),
            "optimizer.no_decay: no parameter's name contains '{}'; they look like {} and {}",
            pattern, all[0].name, all[1].name);
  }
}

AdamW::AdamW(const std::vector<nn::Piece>& pieces, OptimizerSettings settings)
    : settings_(std::move(settings)) {
  for (const nn::Piece& piece : pieces) {
    states_.push_back({piece.values, piece.gradients, at::zeros_like(piece.values),
                       at::zeros_like(piece.values),
                       settings_.decays(piece.parameter.name) ? settings_.weight_decay : 0});
  }
}

void AdamW::update(double lr, const at::Tensor& gradient_scale) {
  ++steps_;
  for (const auto& [weight, gradient, mean, variance, weight_decay] : states_) {
    kernels::adamw(weight, gradient, mean, variance, steps_, lr, settings_.beta1, settings_.beta2,
                   settings_.eps, weight_decay, gradient_scale);
  }
}

}  // namespace switchyard::trainer
