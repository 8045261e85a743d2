// Low-rank adaptation (Hu et al., arXiv:2106.09685) of dense layers and of each expert.
//
// K inputs, N outputs, R the rank. Experts' factors have a first dimension that counts experts.
#pragma once

#include "models/adapters/lora_config.h"
#include "models/language_model.h"

namespace switchyard::models {

// Adds scale * x transpose(B A) to a layer's result, and never forms B A.
class LowRankUpdate final : public Projection, public nn::BuiltIn {
 public:
  // What the factors' names add to their layer's.
  static constexpr std::string_view kA = "lora.a";
  static constexpr std::string_view kB = "lora.b";

  // The factors have shapes, but no memory yet. With a `sibling`, this one uses its A.
  static LowRankUpdate& add_to(LinearLayer& layer, int64_t rank, double scale,
                               LowRankUpdate* sibling = nullptr);
  LowRankUpdate(const nn::Parameter& weight, int64_t rank, double scale, LowRankUpdate* sibling);

  Tensor multiply(const Operands& in) const override;
  bool is_linear() const override { return true; }

  nn::Parameter& a_RK;
  nn::Parameter& b_NR;

 private:
  nn::Attr<double>& scale_;
};

// Freezes the model, but for modules_to_save, and gives its target layers their factors. Rejects a
// pattern that matches nothing. Does nothing if `config` is off.
void add_lora(LanguageModel& model, const LoraConfig& config);

// Whether a parameter of such a model stays as the base's files have it.
inline bool is_of_base(const nn::Parameter& slot) { return slot.is_frozen() && !slot.is_state(); }

// The module that a parameter belongs to, as in model.norm. A router is one module.
std::string module_of(const std::string& parameter);

// For a name under an expert's up_proj, the same under its gate_proj. Otherwise the name itself.
// peft keeps those two as one matrix, so they share their A.
std::string name_in_gate(std::string name);

}  // namespace switchyard::models
