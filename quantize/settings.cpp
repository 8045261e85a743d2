#include "quantize/settings.h"

#include <sstream>

#include "base/error.h"
#include "quantize/format.h"

namespace switchyard::quantize {
namespace {

using formats::Grid;

std::string lower(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// auto-round separates the entries of a list by commas.
std::vector<std::string> split_at_commas(const std::vector<std::string>& lists) {
  std::vector<std::string> all;
  for (const std::string& list : lists) {
    std::istringstream words(list);
    for (std::string word; std::getline(words >> std::ws, word, ',');) {
      if (!word.empty()) all.push_back(word);
    }
  }
  return all;
}

Scheme named_scheme(const std::string& name, const std::string& key) {
  const MaybeScheme scheme = formats::find_scheme(name);
  if (!scheme) reject("{} = {} is unknown; there are {}", key, name, formats::list_schemes());
  return *scheme;
}

MaybeScheme scheme_or_float(const std::string& name, const std::string& key) {
  if (lower(name) == "bf16" || lower(name) == "fp16") return std::nullopt;
  return named_scheme(name, key);
}

struct Changes {
  std::optional<int64_t> bits;
  std::optional<int64_t> group_size;
  std::optional<bool> is_symmetric;
  std::optional<int64_t> act_bits;
};

Scheme changed(Scheme scheme, const Changes& changes, const std::string& prefix) {
  const std::string name = scheme.name();
  formats::Encoding& weights = scheme.weights;
  if (const int64_t bits = changes.bits.value_or(weights.bits); bits != weights.bits) {
    require(weights.is_integer(), "{}bits cannot change {}; choose another scheme", prefix, name);
    require(bits == 2 || bits == 3 || bits == 4 || bits == 8, "{}bits must be 2, 3, 4 or 8, not {}",
            prefix, bits);
    weights.bits = bits;
  }
  if (const int64_t size = changes.group_size.value_or(weights.group_size);
      size != weights.group_size) {
    require(weights.is_integer() || (weights.grid == Grid::kFp8 && weights.group_rows == 1),
            "{}group_size cannot change {}; choose another scheme", prefix, name);
    require(size >= formats::kWholeRow, "{}group_size must be at least -1, not {}", prefix, size);
    weights.group_size = size;
  }
  if (changes.is_symmetric) {
    require(weights.is_integer(), "{}asym and sym are for integers, not for {}", prefix, name);
    weights.grid = *changes.is_symmetric ? Grid::kSymmetric : Grid::kAsymmetric;
  }
  const int64_t own = scheme.inputs ? scheme.inputs->bits : 16;
  if (const int64_t bits = changes.act_bits.value_or(own); bits == 16) {
    scheme.inputs.reset();
  } else if (bits != own) {
    require(bits == 8 && (weights.is_integer() || weights.grid == Grid::kFp8),
            "{}act_bits = {} does not go with {}; integers and FP8 take 8 or 16", prefix, bits,
            name);
    scheme.inputs = {weights.is_integer() ? Grid::kSymmetric : Grid::kFp8, 8, formats::kWholeRow};
  }
  return scheme;
}

// A scheme's name, or changes to the usual one.
MaybeScheme layer_scheme(const Json& entry, const Scheme& usual, const std::string& key) {
  if (entry.is_string()) return scheme_or_float(entry, key);
  require(entry.is_object(), "{} must be a scheme's name, or a section such as {{bits: 8}}", key);
  Changes changes;
  for (const auto& [name, value] : entry.items()) {
    if (name == "sym") {
      require(value.is_boolean(), "{}.sym must be true or false, not {}", key, value.dump());
      changes.is_symmetric = value.get<bool>();
      continue;
    }
    require(name == "bits" || name == "group_size" || name == "act_bits",
            "{} has the key {}; it may have bits, group_size, sym and act_bits", key, name);
    require(value.is_number_integer(), "{}.{} must be a whole number, not {}", key, name,
            value.dump());
    (name == "bits"         ? changes.bits
     : name == "group_size" ? changes.group_size
                            : changes.act_bits) = value.get<int64_t>();
  }
  if (changes.bits == 16) return std::nullopt;
  return changed(usual, changes, key + ".");
}

// Each of the two follows from the other, if it is not given.
void choose_format_and_schemes(Plan& plan, const Settings& settings) {
  const std::string name = lower(settings.scheme.value_or(""));
  const bool is_mixed = name == "w4a16_mixed";
  plan.format = lower(settings.format.value_or(name.starts_with("gguf:") ? name : ""));
  const MaybeScheme implied =
      plan.format.empty() ? std::nullopt : find_format(plan.format, plan.prefix)->own_scheme();
  if (plan.format.starts_with("gguf:")) {
    const bool is_changed = !name.empty() && name != plan.format;
    require(!is_mixed && (implied || (!is_changed && !settings.bits && !settings.group_size &&
                                      !settings.asym && !settings.act_bits)),
            "{0}format {1} has its own scheme; leave out {0}scheme and the like", plan.prefix,
            plan.format);
  }
  const Scheme base = name.empty() || name == plan.format || is_mixed
                          ? implied.value_or(Scheme())
                          : named_scheme(settings.scheme.value_or(""), plan.prefix + "scheme");
  plan.scheme = changed(base,
                        {settings.bits, settings.group_size,
                         settings.asym ? std::optional(false) : std::nullopt, settings.act_bits},
                        plan.prefix);
  plan.scheme_outside_experts = changed(
      plan.scheme, {.bits = is_mixed ? std::optional<int64_t>(8) : std::nullopt}, plan.prefix);
}

std::optional<Plan::Budget> choose_budget(const Plan& plan, const Settings& settings) {
  const std::vector<std::string> names = split_at_commas(settings.options);
  require(settings.avg_bits ? names.size() >= 2 : names.empty(),
          "{0}avg_bits and {0}options go together, as in 3.5 with W2A16G32,W4A16G32", plan.prefix);
  if (!settings.avg_bits) return std::nullopt;
  Plan::Budget budget{
      *settings.avg_bits, {}, !settings.ignore_scale_zp_bits, !settings.uniform_experts};
  const Changes changes{{},
                        settings.group_size,
                        settings.asym ? std::optional(false) : std::nullopt,
                        settings.act_bits};
  for (const std::string& name : names) {
    const MaybeScheme option = scheme_or_float(name, plan.prefix + "options");
    budget.options.push_back(option ? changed(*option, changes, plan.prefix) : option);
  }
  return budget;
}

std::string name_of(const MaybeScheme& scheme) { return scheme ? scheme->name() : "float"; }

}  // namespace

void Settings::declare(Options& options) {
  options.add(
      "dataset", dataset,
      "Files to calibrate on, of any kind that data.train takes. In a job, those if unset.");
  options.add("scheme", scheme,
              "W4A16 (groups of 128), W2A16G32, W8A8, FP8, MXFP4, NVFP4, GGUF:Q4_K_M and so on. If "
              "unset, the format's own, or W4A16.");
  options.add("bits", bits, "2, 3, 4 or 8, over the scheme's.");
  options
      .add("group_size", group_size,
           "Weights per scale, over the scheme's; -1 is a whole row, and 0 a whole tensor.")
      .at_least(-1);
  options.add("asym", asym, "Give each group of integers a zero point.");
  options.add("act_bits", act_bits, "8 rounds each layer's inputs too, and 16 leaves them float.");
  options.add("layer_config", layer_config,
              "Other schemes by pattern: {down_proj: W8A16, 'layers.0.*': {bits: 8, sym: false}}.");
  options.add("ignore_layers", ignore_layers,
              "Layers whose names contain one of these stay float; * matches anything.");
  options.add("quant_lm_head", quant_lm_head, "Round the output head too.");
  options.add("avg_bits", avg_bits, "Choose among the options so as to average this many bits.")
      .above(0);
  options.add("options", this->options, "The schemes to choose from; BF16 is float.");
  options.add("ignore_scale_zp_bits", ignore_scale_zp_bits,
              "Leave scales and zeros out of that average.");
  options.add("uniform_experts", uniform_experts, "Choose one option for all experts of a layer.");
  options
      .add("recipe", recipe,
           "rtn rounds to nearest, light tunes each block for 50 iterations, default for 200, and "
           "best then tunes the whole model.")
      .one_of({"rtn", "light", "default", "best"});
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
      .at_least(1)
      .at_most(1 << 24);
  options.add("batch_size", batch_size, "Sequences per iteration, over all ranks.").at_least(1);
  options
      .add("eval_nsamples", eval_nsamples, "At most this many other sequences measure the result.")
      .at_least(1);
  options
      .add("min_expert_tokens", min_expert_tokens,
           "An expert with fewer borrows tokens; if unset, a quarter of an even share.")
      .at_least(0);
  options.add(
      "enable_alg_ext", enable_alg_ext,
      "SignRoundV2: start from searched scales, and below 4 bits ignore the largest errors.");
  options.add("disable_opt_rtn", disable_opt_rtn, "With no iterations, do not search for scales.");
  options.add("disable_torch_compile", disable_torch_compile,
              "Run the quantiser and the blocks eagerly.");
  options.add("disable_amp", disable_amp, "On a GPU, tune in float32, not bfloat16.");
  options.add(
      "format", format,
      "auto_round, auto_gptq, auto_awq, llm_compressor, gguf:TYPE, or fake for plain floats. If "
      "unset, the first that suits the scheme.");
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
      eval_nsamples(settings.eval_nsamples),
      min_expert_tokens(settings.min_expert_tokens),
      seed(settings.seed),
      compile(!settings.disable_torch_compile),
      amp(has_fast_bfloat16 && !settings.disable_amp) {
  choose_format_and_schemes(*this, settings);
  budget = choose_budget(*this, settings);
  if (budget && !settings.scheme && !settings.bits && !format.starts_with("gguf")) {
    const auto bits = [](const MaybeScheme& option) { return option ? option->weights.bits : 0; };
    scheme = scheme_outside_experts = std::ranges::max(budget->options, {}, bits).value_or(scheme);
  }
  if (format.empty())
    format = scheme.weights.is_integer() && !scheme.inputs ? "auto_round" : "llm_compressor";
  for (const auto& [pattern, entry] : settings.layer_config.items()) {
    exceptions.push_back(
        {"layer_config", pattern, layer_scheme(entry, scheme, prefix + "layer_config." + pattern)});
  }
  for (const std::string& pattern : split_at_commas(settings.ignore_layers))
    exceptions.push_back({"ignore_layers", pattern});

  const std::string& recipe = settings.recipe;
  iters = settings.iters.value_or(recipe == "rtn" ? 0 : (recipe == "light" ? 50 : 200));
  const double reach = iters >= 1000 && scheme.weights.bits <= 3 ? 2 : 1;
  lr = settings.lr.value_or(
      recipe == "light" ? 0.005 : reach / static_cast<double>(std::max<int64_t>(iters, 1)));
  searches =
      settings.enable_alg_ext || (iters == 0 && recipe != "rtn" && !settings.disable_opt_rtn);
  ignores_outliers = settings.enable_alg_ext &&
                     (scheme.weights.bits < 4 || (scheme.inputs && scheme.inputs->bits <= 4));
  model_iters = recipe == "best" ? settings.model_iters : settings.model_iters.value_or(0);
}

Json Plan::to_json() const {
  Json json = {{"scheme", scheme.name()},
               {"bits", scheme.weights.bits},
               {"group_size", scheme.weights.group_size},
               {"format", format},
               {"quant_lm_head", rounds_head},
               {"iters", iters},
               {"lr", lr},
               {"searches_scales", searches},
               {"ignores_outliers", ignores_outliers},
               {"routing_weight", routing_weight},
               {"seqlen", seqlen},
               {"seed", seed},
               {"amp", amp}};
  if (scheme_outside_experts != scheme) json["outside_experts"] = scheme_outside_experts.name();
  for (const Exception& each : exceptions)
    json["layer_config"].push_back(Json::array({each.pattern, name_of(each.scheme)}));
  if (min_expert_tokens) json["min_expert_tokens"] = *min_expert_tokens;
  if (!budget) return json;
  json["avg_bits"] = budget->bits;
  for (const MaybeScheme& option : budget->options) json["options"].push_back(name_of(option));
  json["ignore_scale_zp_bits"] = !budget->counts_scales;
  json["uniform_experts"] = !budget->mixes_experts;
  return json;
}

}  // namespace switchyard::quantize
