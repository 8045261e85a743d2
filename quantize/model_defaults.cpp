#include "quantize/model_defaults.h"

#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "quantize/layout.h"

namespace switchyard::quantize {
namespace {

constexpr int64_t kUsualGroupSize = 128;

// It rounds as the plan would in any folder, with nothing refused or left float by a format.
Layout layout_of_any_folder(Plan plan, const models::ModelConfig& config) {
  plan.format = "fake";
  plan.budget.reset();
  return choose_layout(plan, config, {});
}

// Servers take no short last group, so the usual size shrinks until it divides every layer's
// inputs. One size for the whole model suits every format.
void narrow_groups(Plan& plan, const models::ModelConfig& config) {
  std::vector<Scheme*> schemes{&plan.scheme, &plan.scheme_outside_experts};
  for (Plan::Exception& exception : plan.exceptions) {
    if (exception.scheme) schemes.push_back(&*exception.scheme);
  }
  if (plan.budget) {
    for (MaybeScheme& option : plan.budget->options) {
      if (option) schemes.push_back(&*option);
    }
  }
  std::erase_if(schemes, [](const Scheme* scheme) {
    return !scheme->weights.is_integer() || scheme->weights.group_size != kUsualGroupSize;
  });
  if (schemes.empty()) return;

  const Layout layout = layout_of_any_folder(plan, config);
  int64_t size = kUsualGroupSize;
  for (const FileTensor& tensor : layout.tensors) {
    if (layout.schemes.contains(tensor.name)) size = std::gcd(size, tensor.sizes[1]);
  }
  if (size == kUsualGroupSize) return;
  for (Scheme* scheme : schemes) scheme->weights.group_size = size;
  log::info("groups are of {} weights, since {} does not divide every layer's inputs", size,
            kUsualGroupSize);
}

// With one calibrated scale for their inputs, vLLM's experts need one scale for their weights too.
void scale_static_experts_by_tensor(Plan& plan, const models::ModelConfig& config) {
  if (config.num_experts > 0 && plan.scheme == formats::find_scheme("FP8_STATIC"))
    plan.scheme.weights.group_size = formats::kWholeTensor;
}

// The published form is the only one in which vLLM loads this family's experts rounded.
void choose_for_gpt_oss(Plan& plan, const Settings& settings, const models::ModelConfig& config) {
  const bool is_open = !settings.scheme && !settings.bits && !settings.group_size &&
                       !settings.asym && !settings.act_bits && !settings.data_type;
  const Scheme published = *find_format("mxfp4", plan.prefix)->own_scheme();
  const bool has_exceptions = !plan.exceptions.empty() || plan.rounds_head || plan.budget;
  const bool has_whole_groups = std::gcd(config.hidden_size, config.expert_size) % 32 == 0;
  if (!has_exceptions && has_whole_groups &&
      (is_open || plan.scheme.weights == published.weights)) {
    plan.format = "mxfp4";
    plan.scheme = plan.scheme_outside_experts = published;
  } else {
    plan.format = "llm_compressor";
  }
}

bool loads_everywhere(Plan plan, const char* format, const models::ModelConfig& config,
                      const models::Companions& companions) {
  plan.format = format;
  try {
    return find_format(format, plan.prefix)
        ->drawbacks(choose_layout(plan, config, companions))
        .empty();
  } catch (const InputError&) {
    return false;
  }
}

// If no format loads everywhere, the plan keeps its own, and warn_of_layout() says where it will
// not.
void choose_served_format(Plan& plan, const models::ModelConfig& config,
                          const models::Companions& companions) {
  if (const auto mix = find_fused_mix(layout_of_any_folder(plan, config))) {
    reject(
        "vLLM could not load the result: it fuses {1}, which would have different schemes; give "
        "them one in {0}layer_config and {0}ignore_layers, or ask for {0}format {2} by name",
        plan.prefix, *mix, plan.format);
  }
  // A budget's mix is known only later, and auto_round alone loads with any.
  if (plan.budget || plan.format != "auto_round") return;
  if (!loads_everywhere(plan, "auto_round", config, companions) &&
      loads_everywhere(plan, "llm_compressor", config, companions))
    plan.format = "llm_compressor";
}

}  // namespace

Plan fit_to_model(Plan plan, const Settings& settings, const models::ModelConfig& config,
                  const models::Companions& companions) {
  if (plan.format.starts_with("gguf")) return plan;
  if (!settings.format && config.family == "gpt_oss") choose_for_gpt_oss(plan, settings, config);
  if (!settings.group_size) {
    if (!settings.scheme.value_or("").ends_with("128")) narrow_groups(plan, config);
    scale_static_experts_by_tensor(plan, config);
  }
  if (!settings.format) choose_served_format(plan, config, companions);
  return plan;
}

}  // namespace switchyard::quantize
