// transformers 5 describes RoPE in rope_parameters, and transformers 4 in rope_theta and
// rope_scaling. What is read here is left in the older form too, which both understand.
#include <cmath>
#include <numbers>

#include "models/family.h"

namespace switchyard::models {
namespace {

using nlohmann::json;
using enum RopeConfig::Scaling;

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kBetaFast = 32;
constexpr double kBetaSlow = 1;
constexpr const char* kShare = "partial_rotary_factor";
constexpr const char* kOriginalLength = "original_max_position_embeddings";

// Llama 3 (arXiv:2407.21783) goes by how many turns a frequency made in the original context.
void read_llama3(ConfigReader& section, RopeConfig& rope, double length) {
  rope.scaling = kLlama3;
  rope.divided = section.positive("low_freq_factor", 1) * kTurn / length;
  rope.kept = section.positive("high_freq_factor", 4) * kTurn / length;
  require(rope.kept > rope.divided, "RoPE's high_freq_factor must exceed its low_freq_factor");
}

// So does YaRN (arXiv:2309.00071), which blends by index, and also sharpens attention.
void read_yarn(ConfigReader& section, RopeConfig& rope, double length) {
  require(rope.theta > 1, "YaRN needs a rope_theta above 1");
  rope.scaling = kYarn;
  const auto index_with = [&](double turns) {
    return static_cast<double>(rope.dim) / 2 * std::log(length / (turns * kTurn)) /
           std::log(rope.theta);
  };
  const double fast = index_with(section.positive("beta_fast", kBetaFast));
  const double slow = index_with(section.positive("beta_slow", kBetaSlow));
  const bool truncates = section.flag("truncate", true);
  rope.kept = std::max(truncates ? std::floor(fast) : fast, 0.0);
  rope.divided = std::min(truncates ? std::ceil(slow) : slow, static_cast<double>(rope.dim - 1));
  if (rope.divided == rope.kept) rope.divided += 0.001;

  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(rope.factor); };
  const double own = section.real("mscale", 0);
  const double of_all = section.real("mscale_all_dim", 0);
  rope.amplitude = section.positive("attention_factor",
                                    own > 0 && of_all > 0 ? gain(own) / gain(of_all) : gain(1));
  rope.softmax_gain = gain(of_all) * gain(of_all);
}

void read_scaling(const std::string& key, json values, ModelConfig& config, int64_t usual_length,
                  const HeadDefaults& defaults) {
  ConfigReader section(values, key + ".");
  section.also_spelt("rope_type", "type");
  section.pass_on({"rope_theta"});
  defaults.partial_rotary_factor ? section.pass_on({kShare}) : section.only_if_given(kShare, 1);
  if (defaults.has_mrope) section.pass_on({"mrope_section", "mrope_interleaved"});
  const json type = section.peek("rope_type");
  RopeConfig& rope = config.rope;
  if (!type.is_null() && type != "default") {
    require(type == "linear" || type == "llama3" || type == "yarn",
            "{}.rope_type = {} is not supported; only default, linear, llama3 and yarn are", key,
            type.dump());
    rope.factor = section.real("factor", 0);
    require(rope.factor >= 1, "{}.factor must be given, and be at least 1", key);
    const auto length = static_cast<double>(section.size(kOriginalLength, usual_length, INT32_MAX));
    rope.scaling = kLinear;
    if (type == "llama3") read_llama3(section, rope, length);
    if (type == "yarn") read_yarn(section, rope, length);
    // Llama 3's factor is no promise of a context.
    const int64_t stretched = std::llround(std::min<double>(length * rope.factor, INT32_MAX));
    if (type != "llama3") config.max_positions = std::max(config.max_positions, stretched);
  }
  for (const auto& [name, value] : values.items()) {
    require(value.is_null() || std::ranges::count(section.keys_read(), name) > 0,
            "{}.{} = {} is not supported with rope_type = {}", key, name, value.dump(),
            type.is_null() ? "\"default\"" : type.dump());
  }
}

}  // namespace

void read_rope(ConfigReader& file, ModelConfig& config, int64_t dim, const HeadDefaults& defaults) {
  std::string key = "rope_scaling";
  json scaling = defaults.rope_scaling;
  for (const char* candidate : {"rope_parameters", "rope_scaling"}) {  // The later one wins.
    const json section = file.peek(candidate);
    require(section.is_null() || section.is_object(), "{} must be a section, not {}", candidate,
            section.dump());
    if (section.empty()) continue;
    key = candidate;
    scaling = section;
    if (section.contains("rope_theta")) file.write("rope_theta", section["rope_theta"]);
    if (defaults.partial_rotary_factor && section.contains(kShare))
      file.write(kShare, section[kShare]);
  }
  if (defaults.partial_rotary_factor) {
    const double share = file.positive(kShare, *defaults.partial_rotary_factor);
    const auto turned = static_cast<int64_t>(static_cast<double>(dim) * std::min(share, 2.0));
    require(turned >= 2 && turned <= dim && turned % 2 == 0,
            "{} = {} must give an even number of the {} channels of a head", kShare, share, dim);
    dim = turned;
  } else {
    file.only_if_given(kShare, 1);
  }
  config.rope = {.dim = dim, .theta = file.positive("rope_theta", defaults.rope_theta)};
  file.only_if_given("rope_interleaved", false);
  if (scaling.is_null()) return;

  const int64_t length = config.max_positions;
  const json beside = file.peek(kOriginalLength);
  require(beside.is_null() || beside == scaling.value(kOriginalLength, json(length)),
          "{} differs from {}.{}", kOriginalLength, key, kOriginalLength);
  read_scaling(key, scaling, config, length, defaults);
  if (config.rope.scaling == kNone) return;
  // transformers insists on these, and would otherwise take the length from a key that jobs raise.
  if (config.rope.scaling != kLinear) scaling.emplace(kOriginalLength, length);
  if (config.rope.scaling == kYarn) {
    // Some releases of transformers 4 take YaRN's factor from the ratio of the two lengths.
    file.write("max_position_embeddings", config.max_positions);
    // vLLM's GPT-OSS has no defaults for these.
    scaling.emplace("beta_fast", kBetaFast);
    scaling.emplace("beta_slow", kBetaSlow);
  }
  if (config.rope.scaling == kLlama3) {
    scaling.emplace("low_freq_factor", 1.0);
    scaling.emplace("high_freq_factor", 4.0);
  }
  if (!file.peek("rope_parameters").is_null()) {
    scaling["rope_theta"] = config.rope.theta;
    file.write("rope_parameters", scaling);
  }
  scaling.erase("rope_theta");
  file.write("rope_scaling", scaling);
}

}  // namespace switchyard::models
