#include "quantize/settings.h"

#include <sstream>

#include "base/error.h"
#include "base/text.h"
#include "quantize/export/format.h"
#include "quantize/scheme_changes.h"

namespace switchyard::quantize {
namespace {

// `fake` can hold any mix of schemes, so it comes last, and another format decides on them.
std::vector<FormatId> list_formats(const std::vector<std::string>& names,
                                   const std::string& prefix) {
  std::vector<FormatId> all;
  for (const std::string& name : names) {
    const FormatId format = name == kGptqPacking || name == kAwqPacking
                                ? FormatId{FormatKind::kAutoRound}
                                : FormatId::parse(name, prefix);
    if (std::ranges::count(all, format) == 0) all.push_back(format);
  }
  std::ranges::stable_partition(all, [](const FormatId& format) { return !format.is_fake(); });
  return all;
}

void check_packing(const std::string& name, const Plan& plan) {
  const formats::Encoding& weights = plan.scheme.weights;
  require(name != kGptqPacking || weights.grid == formats::Grid::kSymmetric,
          "{0}format {1} is for symmetric integers, not for {2}; use {0}format auto_round",
          plan.prefix, name, plan.scheme.name());
  require(name != kAwqPacking || (weights.grid == formats::Grid::kAsymmetric && weights.bits == 4),
          "{0}format {1} is for 4 bits with {0}asym, not for {2}; use {0}format auto_awq",
          plan.prefix, name, plan.scheme.name());
}

// With options to choose from, auto-round takes `bits` for their average.
bool bits_are_an_average(const Settings& settings) {
  return !settings.options.empty() && !settings.avg_bits;
}

SchemeChanges changes_of(const Settings& settings, const std::string& prefix) {
  SchemeChanges changes{.group_size = settings.group_size,
                        .is_symmetric = settings.asym ? std::optional(false) : std::nullopt,
                        .act_bits = settings.act_bits,
                        .data_type = settings.data_type};
  if (settings.bits && !bits_are_an_average(settings)) {
    require(*settings.bits == std::floor(*settings.bits),
            "{0}bits = {1} is not whole; for an average, name the schemes to mix in {0}options",
            prefix, *settings.bits);
    changes.bits = static_cast<int64_t>(*settings.bits);
  }
  return changes;
}

// Each of the two follows from the other, if it is not given. Returns whether a format was named.
bool choose_format_and_schemes(Plan& plan, const Settings& settings) {
  const std::string name = lower_case(settings.scheme.value_or(""));
  const bool is_mixed = name == "w4a16_mixed";
  const std::vector<std::string> format_names = split_at_commas(
      {lower_case(settings.format.value_or(name.starts_with("gguf:") ? name : ""))});
  if (const std::vector<FormatId> all = list_formats(format_names, plan.prefix); !all.empty()) {
    plan.format = all[0];
    plan.other_formats.assign(all.begin() + 1, all.end());
  }
  const MaybeScheme implied = make_format(plan.format, plan.prefix)->own_scheme();
  const bool leaves_it_to_format =
      name.empty() || (plan.format.is_gguf() && name == plan.format.name());
  const SchemeChanges changes = changes_of(settings, plan.prefix);
  if (plan.format.is_gguf()) {
    const bool is_changed = !leaves_it_to_format || changes.bits || changes.group_size ||
                            changes.is_symmetric || changes.act_bits || changes.data_type;
    require(!is_mixed && (implied || !is_changed),
            "{0}format {1} has its own scheme; leave out {0}scheme and the like", plan.prefix,
            plan.format.name());
  }
  const Scheme base = leaves_it_to_format || is_mixed
                          ? implied.value_or(Scheme())
                          : named_scheme(settings.scheme.value_or(""), plan.prefix + "scheme");
  plan.scheme = changed(base, changes, plan.prefix);
  plan.scheme_outside_experts = changed(
      plan.scheme, {.bits = is_mixed ? std::optional<int64_t>(8) : std::nullopt}, plan.prefix);
  for (const std::string& format_name : format_names) check_packing(format_name, plan);
  return !format_names.empty();
}

std::optional<Plan::Budget> choose_budget(const Plan& plan, const Settings& settings) {
  const std::vector<std::string> names = split_at_commas(settings.options);
  const std::optional<double> bits =
      bits_are_an_average(settings) ? settings.bits : settings.avg_bits;
  require(bits ? names.size() >= 2 : names.empty(),
          "{0}avg_bits and {0}options go together, as in 3.5 with W2A16G32,W4A16G32", plan.prefix);
  if (!bits) return std::nullopt;
  Plan::Budget budget{*bits, {}, !settings.ignore_scale_zp_bits, !settings.uniform_experts};
  SchemeChanges changes = changes_of(settings, plan.prefix);
  changes.bits.reset();
  for (const std::string& name : names) {
    const MaybeScheme option = scheme_or_float(name, plan.prefix + "options");
    budget.options.push_back(option ? changed(*option, changes, plan.prefix) : option);
  }
  return budget;
}

int64_t iterations_of(Recipe recipe) {
  if (recipe == Recipe::kRtn || recipe == Recipe::kOptRtn) return 0;
  return recipe == Recipe::kLight ? 50 : 200;
}

std::string scheme_name(const MaybeScheme& scheme) { return scheme ? scheme->name() : "float"; }

}  // namespace

std::vector<std::string> split_at_commas(const std::vector<std::string>& lists) {
  std::vector<std::string> all;
  for (const std::string& list : lists) {
    std::istringstream words(list);
    for (std::string word; std::getline(words >> std::ws, word, ',');) {
      word.erase(word.find_last_not_of(' ') + 1);
      if (!word.empty()) all.push_back(word);
    }
  }
  return all;
}

void Settings::declare(Options& options) {
  options.add("dataset", dataset,
              "Files to calibrate on, of any kind that data.train takes. In a job, those if unset. "
              "rtn, opt_rtn and gguf:f16 need none, and are then not measured.");
  options.add("scheme", scheme,
              "W4A16 (groups of 128), W2A16G32, W8A8, FP8, MXFP4, NVFP4, GGUF:Q4_K_M and so on. If "
              "unset, the format's own, or W4A16.");
  options.add("bits", bits, "2, 3, 4 or 8, over the scheme's. With options, their average.")
      .above(0)
      .at_most(32);
  options
      .add("group_size", group_size,
           "Weights per scale, over the scheme's; -1 is a whole row, and 0 a whole tensor.")
      .at_least(-1);
  options.add("asym", asym, "Give each group of integers a zero point.");
  options.add("data_type", data_type, "int, fp8, mx_fp4, mx_fp8 or nv_fp4, over the scheme's.");
  options.add("act_bits", act_bits, "8 rounds each layer's inputs too, and 16 leaves them float.");
  options.add("layer_config", layer_config,
              "Other schemes by pattern: {o_proj: W8A16, 'layers.0.': {bits: 8, sym: false}}.");
  options
      .add("ignore_layers", ignore_layers,
           "Layers whose names contain one of these patterns stay float.")
      .alias("fp_layers");
  options.add("quant_lm_head", quant_lm_head, "Round the output head too.");
  options.add("avg_bits", avg_bits, "Choose among the options so as to average this many bits.")
      .alias("target_bits")
      .above(0);
  options.add("options", this->options, "The schemes to choose from; BF16 is float.")
      .alias("schemes");
  options.add("ignore_scale_zp_bits", ignore_scale_zp_bits,
              "Leave scales and zeros out of that average.");
  options.add("uniform_experts", uniform_experts,
              "Choose one option for all experts of a layer, as vLLM needs.");
  options.add(
      "recipe", recipe, kRecipes,
      "rtn rounds to nearest, and opt_rtn searches for scales. From there, light tunes each "
      "block for 50 iterations, default for 200, and best then tunes the whole model.");
  options.add("iters", iters, "Iterations per block, over the recipe's.")
      .at_least(0)
      .at_most(INT32_MAX);
  options.add("lr", lr, "The first step's size; 1 / iters if unset.").above(0);
  options.add("model_iters", model_iters, "Iterations on the whole model, over the recipe's.")
      .at_least(0)
      .at_most(1 << 20);
  options
      .add("routing_weight", routing_weight,
           "In those, what the routers' KL counts beside the next token's.")
      .at_least(0);
  options.add("nsamples", nsamples, "Calibration sequences for the blocks.").at_least(1);
  options
      .add("seqlen", seqlen,
           "Their length; if unset, training.seq_len or the model's context, up to 2048.")
      .alias("seq_len")
      .at_least(1)
      .at_most(1 << 24);
  options.add("batch_size", batch_size, "Sequences per batch, over all ranks.")
      .alias("train_bs")
      .alias("bs")
      .at_least(1);
  options
      .add("gradient_accumulate_steps", gradient_accumulate_steps,
           "Batches per iteration on a block.")
      .at_least(1);
  options
      .add("eval_nsamples", eval_nsamples, "At most this many other sequences measure the result.")
      .at_least(1);
  options
      .add("min_expert_tokens", min_expert_tokens,
           "An expert with fewer borrows tokens; if unset, a quarter of an even share.")
      .at_least(0);
  options.add("enable_alg_ext", enable_alg_ext,
              "SignRoundV2: below 4 bits, ignore the largest errors while tuning.");
  options.add("disable_opt_rtn", disable_opt_rtn, "With no iterations, do not search for scales.");
  options.add("disable_torch_compile", disable_torch_compile,
              "Run the quantiser and the blocks eagerly.");
  options.add("disable_amp", disable_amp, "On a GPU, tune in float32, not bfloat16.");
  options.add("low_gpu_mem_usage", low_gpu_mem_usage,
              "Keep the calibration's activations in the host's memory.");
  options
      .add("format", format,
           "auto_round, auto_gptq, auto_awq, llm_compressor, fp8, mxfp4, gguf:TYPE, or fake for "
           "plain floats. If unset, the first that suits the scheme.")
      .alias("formats");
  options.add("seed", seed, "Chooses the sequences and their order.").at_least(0);
  options.add("overwrite", overwrite, "Replace an earlier result, finished or not.");
}

Plan::Plan(const Settings& settings, int64_t default_seqlen, std::string key_prefix,
           bool has_fast_bfloat16)
    : prefix(std::move(key_prefix)),
      rounds_head(settings.quant_lm_head),
      routing_weight(settings.routing_weight),
      nsamples(settings.nsamples),
      seqlen(settings.seqlen.value_or(std::min<int64_t>(default_seqlen, 2048))),
      batch_size(settings.batch_size),
      gradient_accumulate_steps(settings.gradient_accumulate_steps),
      eval_nsamples(settings.eval_nsamples),
      min_expert_tokens(settings.min_expert_tokens),
      seed(settings.seed),
      compile(!settings.disable_torch_compile),
      amp(has_fast_bfloat16 && !settings.disable_amp),
      offloads_activations(settings.low_gpu_mem_usage) {
  const bool has_format = choose_format_and_schemes(*this, settings);
  budget = choose_budget(*this, settings);
  if (budget && !settings.scheme && !changes_of(settings, prefix).bits && !format.is_gguf()) {
    const auto bits = [](const MaybeScheme& option) { return option ? option->weights.bits : 0; };
    scheme = scheme_outside_experts = std::ranges::max(budget->options, {}, bits).value_or(scheme);
  }
  if (!has_format && (!scheme.weights.is_integer() || scheme.inputs))
    format = {FormatKind::kCompressed};
  require(other_formats.empty() || prefix == "--",
          "{}format names {} formats, but a job writes one; `switchyard quantize` takes several",
          prefix, all_formats().size());
  for (const auto& [pattern, entry] : settings.layer_config.items()) {
    exceptions.push_back(
        {"layer_config", pattern, layer_scheme(entry, scheme, prefix + "layer_config." + pattern)});
  }
  for (const std::string& pattern : split_at_commas(settings.ignore_layers)) {
    // As in auto-round, layers.1 is not also layers.10.
    const bool ends_in_digit = pattern.back() >= '0' && pattern.back() <= '9';
    exceptions.push_back({"ignore_layers", ends_in_digit ? pattern + "." : pattern});
  }

  const Recipe recipe = settings.recipe;
  iters = settings.iters.value_or(iterations_of(recipe));
  lr = recipe == Recipe::kLight ? settings.lr.value_or(0.005) : settings.lr;
  model_iters = recipe == Recipe::kBest ? settings.model_iters : settings.model_iters.value_or(0);
  const bool tunes = iters > 0 || model_iters != 0;
  searches =
      tunes || settings.enable_alg_ext || (recipe != Recipe::kRtn && !settings.disable_opt_rtn);
  ignores_outliers = settings.enable_alg_ext &&
                     (scheme.weights.bits < 4 || (scheme.inputs && scheme.inputs->bits <= 4));
}

std::vector<FormatId> Plan::all_formats() const {
  std::vector all{format};
  all.insert(all.end(), other_formats.begin(), other_formats.end());
  return all;
}

std::string Plan::format_names(std::string_view separator) const {
  std::string names = format.name();
  for (const FormatId& other : other_formats) names.append(separator).append(other.name());
  return names;
}

double Plan::lr_at(int64_t bits) const {
  const double reach = iters >= 1000 && bits <= 3 ? 2 : 1;
  return lr.value_or(reach / static_cast<double>(std::max<int64_t>(iters, 1)));
}

Json Plan::to_json() const {
  Json json = {{"scheme", scheme.name()},
               {"bits", scheme.weights.bits},
               {"group_size", scheme.weights.group_size},
               {"format", format_names(",")},
               {"quant_lm_head", rounds_head},
               {"iters", iters},
               {"lr", lr_at(scheme.weights.bits)},
               {"searches_scales", searches},
               {"ignores_outliers", ignores_outliers},
               {"routing_weight", routing_weight},
               {"seqlen", seqlen},
               {"seed", seed},
               {"amp", amp}};
  if (scheme_outside_experts != scheme) json["outside_experts"] = scheme_outside_experts.name();
  for (const Exception& each : exceptions)
    json["layer_config"].push_back(Json::array({each.pattern, scheme_name(each.scheme)}));
  if (gradient_accumulate_steps > 1) json["gradient_accumulate_steps"] = gradient_accumulate_steps;
  if (min_expert_tokens) json["min_expert_tokens"] = *min_expert_tokens;
  if (!budget) return json;
  json["avg_bits"] = budget->bits;
  for (const MaybeScheme& option : budget->options) json["options"].push_back(scheme_name(option));
  json["ignore_scale_zp_bits"] = !budget->counts_scales;
  json["uniform_experts"] = !budget->mixes_experts;
  return json;
}

}  // namespace switchyard::quantize
