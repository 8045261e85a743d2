#include "quantize/tuner.h"

#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "data/sample_order.h"
#include "formats/gptq.h"

namespace switchyard::quantize {
namespace {

constexpr std::string_view kBlocks = "model.layers.";

bool widths_vary(const std::vector<nn::NamedParameter>& weights, int64_t group_size) {
  std::set<int64_t> widths;
  for (const auto& [name, slot] : weights)
    widths.insert(formats::group_width(group_size, (*slot)->size(-1)));
  return widths.size() > 1;
}

// transformers takes a layer whose last group is short for a float one, and fails to load it.
void require_whole_groups(const std::vector<nn::NamedParameter>& weights, const Plan& plan) {
  for (const auto& [name, slot] : weights) {
    const int64_t inputs = (*slot)->size(-1);
    require(inputs % formats::group_width(plan.group_size, inputs) == 0,
            "{}group_size = {} does not divide the {} inputs of {}, as the {} format needs; choose "
            "32 or another divisor, -1 for whole rows, or {}format fake",
            plan.prefix, plan.group_size, inputs, name, plan.format, plan.prefix);
  }
}

}  // namespace

WeightChoice choose_weights(models::LanguageModel& model, const Plan& plan) {
  const auto has = [](const std::string& name, const std::string& part) {
    return name.find(part) != std::string::npos;
  };
  const std::vector<nn::NamedParameter> all = model.named_parameters();
  for (const std::string& pattern : plan.ignore_layers) {
    require(std::ranges::any_of(all, [&](const auto& p) { return has(p.name, pattern); }),
            "{}ignore_layers: no layer's name contains '{}'; they look like {}0.self_attn.q_proj "
            "and {}0.mlp.experts.up_proj, which is all of a layer's experts",
            plan.prefix, pattern, kBlocks, kBlocks);
  }
  const bool rounds_experts = plan.format == "fake" || can_pack_experts(model.config().file_layout);
  WeightChoice choice;
  model.walk([&](nn::Module& module, const std::string& path) {
    const auto* projection = dynamic_cast<models::Projection*>(&module);
    if (projection == nullptr || !path.starts_with(kBlocks)) return;
    const std::string name = path + projection->weight.name();
    if (std::ranges::any_of(plan.ignore_layers, [&](const auto& p) { return has(name, p); }))
      return;
    if (!rounds_experts && projection->weight.sharding() == nn::Sharding::kByExpert) return;
    if (projection->weight->size(-1) % 32 == 0 && projection->weight->size(-2) % 32 == 0) {
      choice.rounded.push_back({name, &projection->weight});
    } else {
      choice.unfit.push_back(name);
    }
  });
  require(!choice.rounded.empty(),
          "there is nothing to quantize: every layer is in {}ignore_layers, or has a size that 32 "
          "does not divide",
          plan.prefix);
  if (plan.format != "fake") require_whole_groups(choice.rounded, plan);
  return choice;
}

Tuner::Tuner(models::LanguageModel& model, const Plan& plan, const Tensor& calibration_ids_NS)
    : model_(model),
      plan_(plan),
      dtype_(plan.amp ? at::kBFloat16 : at::kFloat),
      weights_(choose_weights(model, plan).rounded),
      quantizer_(plan.bits, widths_vary(weights_, plan.group_size), {.enable = plan.compile}),
      runner_(model.config()),
      rope_(model.config(), at::arange(calibration_ids_NS.size(1), model.device())),
      float_NSD_(model.embed(calibration_ids_NS).detach().to(dtype_)),
      quantized_NSD_(float_NSD_) {
  runner_.regions = models::BlockRegions({.enable = plan.compile});
  plan_.batch_size = std::min(plan.batch_size, calibration_ids_NS.size(0));
}

QuantizedWeights Tuner::round_to_nearest() const {
  QuantizedWeights rounded;
  for (const auto& [name, slot] : weights_) {
    rounded.emplace(name, quantizer_.quantize(Rounding(**slot, plan_.group_size)));
  }
  return rounded;
}

BlockReport Tuner::tune_next_block(QuantizedWeights& into) {
  models::Block& block = *model_.blocks().at(next_block_);
  std::vector<Layer> layers;
  for (const nn::NamedParameter& weight : weights_) {
    if (!weight.name.starts_with(fmt::format("{}{}.", kBlocks, next_block_))) continue;
    layers.push_back({weight, Rounding(**weight.slot, plan_.group_size)});
  }
  nn::ScopedBinding in_compute_type;
  for (const auto& [name, slot] : block.named_parameters()) {
    if (!slot->is_always_float32()) in_compute_type.bind(*slot, (*slot)->to(dtype_));
  }
  const Tensor target_NSD = run_all(block, float_NSD_).x_BSD;
  Outcome best = measure(block, layers, target_NSD);
  const double rtn_loss = best.loss;
  if (plan_.iters > 0 && !layers.empty()) {
    descend(block, layers, target_NSD);
    if (Outcome tuned = measure(block, layers, target_NSD); tuned.loss < best.loss)
      best = std::move(tuned);
  }

  into.merge(best.weights);
  float_NSD_ = target_NSD;
  quantized_NSD_ = best.output.x_BSD;
  ++next_block_;
  BlockReport report{rtn_loss, best.loss};
  for (const Tensor& count : best.output.load_E.cpu().unbind())
    report.tokens_per_expert.push_back(count.item<int64_t>());
  return report;
}

// Signed gradient descent with a step that falls linearly to zero. Leaves the layers at the
// iterate with the lowest batch loss.
void Tuner::descend(models::Block& block, std::vector<Layer>& layers, const Tensor& target_NSD) {
  const at::AutoGradMode with_gradients(true);
  const data::SampleOrder order(target_NSD.size(0), true, hash_number(next_block_, plan_.seed));
  double lowest = std::numeric_limits<double>::infinity();
  std::vector<Tensors> best;
  for (int64_t t = 0; t < plan_.iters; ++t) {
    std::vector<int64_t> samples(plan_.batch_size);
    for (int64_t i = 0; i < plan_.batch_size; ++i)
      samples[i] = order.window(t * plan_.batch_size + i);
    const Tensor batch = at::tensor(samples, at::kLong).to(model_.device());

    nn::ScopedBinding binding;
    for (Layer& layer : layers)
      binding.bind(*layer.parameter.slot, quantizer_.fake_quantize(layer.rounding).to(dtype_));
    const Tensor y_BSD = block.forward(quantized_NSD_.index_select(0, batch), rope_, runner_).x_BSD;
    // Only the gradient's sign is used, so the sum serves, and cannot underflow as a mean could.
    const Tensor loss = at::mse_loss(
        y_BSD.to(at::kFloat), target_NSD.index_select(0, batch).to(at::kFloat), at::Reduction::Sum);
    if (const auto value = loss.item<double>(); value < lowest) {
      lowest = value;
      best.clear();
      for (const Layer& layer : layers) best.push_back(layer.rounding.snapshot());
    }
    loss.backward();
    const double remaining = 1 - static_cast<double>(t) / static_cast<double>(plan_.iters);
    for (Layer& layer : layers) layer.rounding.step(plan_.lr * remaining);
  }
  for (size_t i = 0; i < best.size(); ++i) layers[i].rounding.restore(best[i]);
}

Tuner::Outcome Tuner::measure(models::Block& block, const std::vector<Layer>& layers,
                              const Tensor& target_NSD) {
  Outcome outcome;
  nn::ScopedBinding binding;
  for (const auto& [parameter, rounding] : layers) {
    const auto added = outcome.weights.emplace(parameter.name, quantizer_.quantize(rounding));
    binding.bind(*parameter.slot, added.first->second.dequantize().to(dtype_));
  }
  outcome.output = run_all(block, quantized_NSD_);
  outcome.loss =
      at::mse_loss(outcome.output.x_BSD.to(at::kFloat), target_NSD.to(at::kFloat)).item<double>();
  return outcome;
}

models::BlockOutput Tuner::run_all(models::Block& block, const Tensor& x_NSD) {
  const at::NoGradGuard no_grad;
  int64_t batch_size = plan_.batch_size;
  while (x_NSD.size(0) % batch_size != 0) --batch_size;  // Equal batches need one graph.
  models::BlockOutput all{.x_BSD = at::empty_like(x_NSD)};
  for (int64_t start = 0; start < x_NSD.size(0); start += batch_size) {
    const models::BlockOutput part =
        block.forward(x_NSD.narrow(0, start, batch_size), rope_, runner_);
    all.x_BSD.narrow(0, start, batch_size).copy_(part.x_BSD);
    all.load_E = start == 0 ? part.load_E : all.load_E + part.load_E;
  }
  return all;
}

std::vector<compile::RegionReport> Tuner::reports() const {
  std::vector<compile::RegionReport> all = quantizer_.reports();
  std::ranges::move(runner_.regions.reports(), std::back_inserter(all));
  return all;
}

}  // namespace switchyard::quantize
