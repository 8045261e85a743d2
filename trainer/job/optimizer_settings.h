#pragma once

#include "base/options.h"
#include "nn/module.h"

namespace switchyard::trainer {

// The `optimizer` section of a job.
struct OptimizerSettings {
  static constexpr double kFromScratchLr = 8e-4;

  // What updates a parameter.
  enum class Method : uint8_t { kNone, kAdamW, kMuon };

  Method name = Method::kAdamW;
  std::optional<double> lr;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  std::vector<std::string> no_decay;
  std::vector<std::string> freeze;
  double momentum = 0.95;
  bool nesterov = true;
  int64_t ns_steps = 5;

  // How many of a model's weights each method has. States are left out.
  struct ParameterCounts {
    int64_t frozen = 0;
    int64_t adamw = 0;
    int64_t muon = 0;
    int64_t base = 0;  // Frozen under adapters. They are neither saved nor kept in float32.

    std::string describe() const;
    // The float32 numbers of a checkpoint: each weight, and its one or two moments.
    int64_t saved() const { return frozen + 2 * muon + 3 * adamw; }
  };

  void declare(Options& options);
  // Rejects a pattern that matches none of the model's parameters, and a model with none to train.
  void check(nn::Module& model) const;
  void apply_freeze(nn::Module& model) const;

  bool freezes(const std::string& parameter) const;
  Method method(const nn::NamedParameter& parameter) const;
  double decay(const std::string& parameter) const;
  ParameterCounts count(nn::Module& model) const;
};

}  // namespace switchyard::trainer
