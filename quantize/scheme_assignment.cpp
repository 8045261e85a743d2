#include "quantize/scheme_assignment.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "models/family.h"
#include "quantize/fused_layers.h"
#include "quantize/layer_pattern.h"

namespace switchyard::quantize {
namespace {

using formats::Grid;

constexpr std::string_view kBlocks = "model.layers.";
constexpr std::string_view kHead = "lm_head.weight";

bool matches(const std::string& pattern, const FileTensor& tensor) {
  return names_layer(pattern, tensor.name) || names_layer(pattern, tensor.parameter);
}

// The matrices of linear layers. Routers, norms and the embedding are never among them.
std::vector<FileTensor> linear_weights(const Layout& layout) {
  std::set<const nn::Parameter*> slots;
  for (const auto& [name, layer] : models::linear_layers(*layout.shapes)) {
    if (name.find(".mlp.gate.") == std::string::npos) slots.insert(&layer->weight);
  }
  std::vector<FileTensor> all;
  std::ranges::copy_if(layout.tensors, std::back_inserter(all),
                       [&](const FileTensor& tensor) { return slots.contains(tensor.slot); });
  return all;
}

bool has_even_sides(const FileTensor& tensor) {
  return tensor.sizes[0] % 32 == 0 && tensor.sizes[1] % 32 == 0;
}

bool is_served_as_floats(const Layout& layout, const FileTensor& tensor) {
  return std::ranges::any_of(
      models::family_named(layout.config.family).serving.floats,
      [&](const std::string& part) { return tensor.name.find(part) != std::string::npos; });
}

// By served_name(): those that stay float unless asked for, since one of the matrices that a server
// fuses has a side that 32 does not divide.
std::set<std::string> find_unfit(const Layout& layout) {
  std::set<std::string> unfit;
  for (const FileTensor& tensor : linear_weights(layout)) {
    if (!has_even_sides(tensor) && !is_served_as_floats(layout, tensor))
      unfit.insert(served_name(layout.config, tensor));
  }
  return unfit;
}

bool asks_for_head(const Plan& plan) {
  return plan.rounds_head || std::ranges::any_of(plan.exceptions, [](const auto& each) {
           return each.scheme && matches(each.pattern, {.name = std::string(kHead)});
         });
}

void make_exceptions(const Plan& plan, Layout& layout) {
  const std::vector<FileTensor> candidates = linear_weights(layout);
  for (const auto& [flag, pattern, scheme] : plan.exceptions) {
    bool was_used = !scheme && matches(pattern, {.name = std::string(kHead)});  // Even a tied one.
    if (was_used && layout.config.tie_embeddings) layout.schemes.erase("model.embed_tokens.weight");
    for (const FileTensor& tensor : scheme ? candidates : layout.tensors) {
      if (!matches(pattern, tensor)) continue;
      was_used = true;
      if (!scheme || has_even_sides(tensor) || layout.schemes.contains(tensor.name))
        set_scheme(layout, tensor, scheme);
    }
    require(was_used,
            "{0}{1}: no layer's name contains '{2}'; they look like {3}0.self_attn.q_proj, "
            "{3}0.mlp.experts.up_proj for all of a layer's experts, and {3}0.mlp.experts.3.up_proj",
            plan.prefix, flag, pattern, kBlocks);
  }
}

// What holds in any format.
void check_shapes(const Layout& layout) {
  std::map<std::string, std::optional<formats::Encoding>> inputs;  // By parameter.
  for (const FileTensor& tensor : layout.tensors) {
    const MaybeScheme scheme = scheme_of(layout, tensor);
    const auto own = scheme ? scheme->inputs : std::nullopt;
    require(inputs.try_emplace(tensor.parameter, own).first->second == own,
            "the experts of {} must all round their inputs in the same way", tensor.parameter);
    if (!scheme) continue;
    const Grid grid = scheme->weights.grid;
    const int64_t size = tensor.sizes[1];
    const int64_t unit = grid == Grid::kQ4K || grid == Grid::kQ6K ? formats::kSuperBlock
                         : own                                    ? own->width(size)
                                                                  : 1;
    require(size % unit == 0, "{} needs inputs in multiples of {}, but {} has {}", scheme->name(),
            unit, tensor.name, size);
  }
}

// A server replaces a packed layer with one plain matmul, and would lose its projections.
void require_plain_layers(const Plan& plan, const Layout& layout) {
  const auto layers = models::linear_layers(*layout.shapes);
  for (const FileTensor& tensor : layout.tensors) {
    const auto layer = layers.find(tensor.parameter);
    if (layer == layers.end() || !layer->second->has_projections()) continue;
    require(!layout.schemes.contains(tensor.name),
            "{0}format {1} cannot hold {2}, since its layer has a projection that loaders would "
            "leave out; name it in {0}ignore_layers, or use {0}format fake",
            plan.prefix, plan.format.name(), tensor.name);
  }
}

// With the free tensors of the first block in another scheme.
Layout mixed(const Plan& plan, Layout layout, const Scheme& other) {
  for (const FileTensor& tensor : layout.tensors) {
    if (tensor.name.starts_with("model.layers.0.") && is_free(plan, layout, tensor))
      set_scheme(layout, tensor, other);
  }
  return layout;
}

void check_budget(const Plan& plan, const Plan::Budget& budget, const Layout& layout,
                  const std::function<void(const Layout&)>& check) {
  const std::unique_ptr<Format> format = make_format(plan.format, plan.prefix);
  double least = INFINITY;
  double most = 0;
  MaybeScheme last;
  for (const MaybeScheme& option : budget.options) {
    Layout all_so = layout;
    double bits = 0;
    double weights = 0;
    for (const FileTensor& tensor : budgeted_matrices(layout)) {
      if (is_free(plan, layout, tensor)) set_scheme(all_so, tensor, option);
      bits += budgeted_bits(plan, *format, scheme_of(all_so, tensor), tensor);
      weights += static_cast<double>(tensor.sizes[0] * tensor.sizes[1]);
    }
    if (option) {
      check(all_so);
      if (last && last != option) check(mixed(plan, all_so, *last));
      last = option;
    }
    least = std::min(least, bits / weights);
    most = std::max(most, bits / weights);
  }
  require(budget.bits >= least - 1e-9 && budget.bits <= most + 1e-9,
          "{0}avg_bits = {1} is out of reach: {0}options give {2:.4g} to {3:.4g}{4}", plan.prefix,
          budget.bits, least, most, budget.counts_scales ? ", with their scales" : "");
}

}  // namespace

MaybeScheme scheme_of(const Layout& layout, const FileTensor& tensor) {
  const auto found = layout.schemes.find(tensor.name);
  return found == layout.schemes.end() ? std::nullopt : MaybeScheme(found->second);
}

void set_scheme(Layout& layout, const FileTensor& tensor, const MaybeScheme& scheme) {
  if (scheme) {
    layout.schemes[tensor.name] = *scheme;
  } else {
    layout.schemes.erase(tensor.name);
  }
}

double bits_per_weight(const MaybeScheme& scheme, const FileTensor& tensor, bool counts_scales) {
  if (!scheme) return 16;
  return counts_scales ? scheme->weights.bits_per_weight(tensor.sizes[0], tensor.sizes[1])
                       : static_cast<double>(scheme->weights.bits);
}

std::vector<FileTensor> budgeted_matrices(const Layout& layout) {
  std::vector<FileTensor> all = linear_weights(layout);
  std::erase_if(all, [](const FileTensor& tensor) { return !tensor.name.starts_with(kBlocks); });
  return all;
}

double budgeted_bits(const Plan& plan, const Format& format, MaybeScheme scheme,
                     const FileTensor& tensor) {
  if (scheme && scheme->weights.is_integer() && format.always_stores_zeros())
    scheme->weights.grid = Grid::kAsymmetric;
  return static_cast<double>(tensor.sizes[0] * tensor.sizes[1]) *
         bits_per_weight(scheme, tensor, plan.budget && plan.budget->counts_scales);
}

bool is_free(const Plan& plan, const Layout& layout, const FileTensor& tensor) {
  return layout.schemes.contains(tensor.name) && tensor.name.starts_with(kBlocks) &&
         std::ranges::none_of(plan.exceptions,
                              [&](const auto& each) { return matches(each.pattern, tensor); });
}

Layout choose_layout(const Plan& plan, const models::ModelConfig& config,
                     const models::TokenizerFiles& tokenizer_files) {
  Layout layout{.config = config, .usual = plan.scheme, .shapes = models::build_model(config)};
  layout.tensors = models::file_tensors(*layout.shapes);
  require(config.dependent_layers(plan.seqlen).empty(),
          "{}seqlen = {} must not exceed index_topk = {}, since this model's layers share their "
          "selected keys, and are tuned one at a time",
          plan.prefix, plan.seqlen, config.layers[0].mixer.selection.count);
  require(!plan.rounds_head || !config.tie_embeddings,
          "{}quant_lm_head: this model's head is its embedding, which stays float", plan.prefix);
  const std::set<std::string> unfit = find_unfit(layout);
  for (const FileTensor& tensor : linear_weights(layout)) {
    if (unfit.contains(served_name(layout.config, tensor)) || is_served_as_floats(layout, tensor) ||
        (tensor.name == kHead && !plan.rounds_head))
      continue;
    layout.schemes[tensor.name] = tensor.expert ? plan.scheme : plan.scheme_outside_experts;
  }
  const bool had_any = !layout.schemes.empty();
  const std::unique_ptr<Format> format = make_format(plan.format, plan.prefix);
  format->adapt(layout);
  const bool is_meant_to_be_float = had_any && layout.schemes.empty();
  make_exceptions(plan, layout);
  require(!layout.schemes.empty() || is_meant_to_be_float,
          "there is nothing to quantize: every layer is in {}ignore_layers, or has a size that 32 "
          "does not divide",
          plan.prefix);

  const auto check = [&](const Layout& candidate) {
    if (plan.format.is_packed_folder()) require_plain_layers(plan, candidate);
    format->check(candidate, tokenizer_files);
    check_shapes(candidate);
  };
  check(layout);
  if (plan.budget) check_budget(plan, *plan.budget, layout, check);
  return layout;
}

std::optional<std::string> find_fused_mix(const Layout& layout) {
  std::map<std::string, FileTensor> first;  // By served_name().
  for (const FileTensor& tensor : linear_weights(layout)) {
    const FileTensor& other =
        first.try_emplace(served_name(layout.config, tensor), tensor).first->second;
    if (scheme_of(layout, other) != scheme_of(layout, tensor))
      return fmt::format("{} and {}", other.name, tensor.name);
  }
  return std::nullopt;
}

void warn_of_layout(const Plan& plan, const Layout& layout) {
  const std::set<std::string> unfit = find_unfit(layout);
  std::vector<std::string> floats;
  for (const FileTensor& tensor : linear_weights(layout)) {
    if (unfit.contains(served_name(layout.config, tensor)) &&
        !layout.schemes.contains(tensor.name) && (tensor.name != kHead || asks_for_head(plan)))
      floats.push_back(tensor.name);
  }
  if (!floats.empty()) {
    log::warn(
        "{} weights stay float, since 32 does not divide both their sides, or those of a matrix "
        "that servers fuse them with; the first is {}",
        floats.size(), floats[0]);
  }
  for (const FormatId& id : plan.all_formats()) {
    for (const std::string& drawback : make_format(id, plan.prefix)->drawbacks(layout))
      log::warn("{}", drawback);
  }
}

}  // namespace switchyard::quantize
