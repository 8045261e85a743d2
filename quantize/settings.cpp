#include "quantize/settings.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "base/error.h"

namespace switchyard::quantize {
namespace {

// W4A16, or W2A16G32: the bits and the group size.
std::pair<int64_t, int64_t> parse_scheme(std::string scheme, const std::string& prefix) {
  std::ranges::transform(scheme, scheme.begin(), [](unsigned char c) { return std::toupper(c); });
  int64_t group_size = 128;
  bool valid = scheme.size() >= 5 && scheme[0] == 'W' && scheme.substr(2, 3) == "A16" &&
               std::string_view("2348").find(scheme[1]) != std::string_view::npos;
  if (valid && scheme.size() > 5) {
    const char* end = scheme.data() + scheme.size();
    valid = scheme[5] == 'G' && std::from_chars(scheme.data() + 6, end, group_size).ptr == end &&
            std::isdigit(scheme.back()) != 0 && group_size > 0;
  }
  require(valid,
          "{}scheme = {} is not supported yet; choose W2A16, W3A16, W4A16 or W8A16, with a group "
          "size such as G32 at the end if you like",
          prefix, scheme);
  return {scheme[1] - '0', group_size};
}

}  // namespace

void Settings::declare(Options& options) {
  options.add(
      "dataset", dataset,
      "Files to calibrate on, of any kind that data.train takes. In a job, those if unset.");
  options.add("scheme", scheme,
              "Weight bits and group size, as in W4A16 (groups of 128) or W2A16G32.");
  options.add("bits", bits, "2, 3, 4 or 8, over the scheme's.");
  options.add("group_size", group_size, "Weights per scale, over the scheme's; -1 is a whole row.")
      .at_least(-1);
  options.add("asym", asym, "Give each group a zero point.").only_default();
  options
      .add("recipe", recipe,
           "rtn rounds to nearest, light tunes for 50 iterations, default for 200.")
      .one_of({"rtn", "light", "default"}, {"best"});
  options.add("iters", iters, "Iterations per block, over the recipe's.").at_least(0);
  options.add("lr", lr, "The first step's size; 1 / iters if unset.").above(0);
  options.add("nsamples", nsamples, "Calibration sequences.").at_least(1);
  options
      .add("seqlen", seqlen,
           "Their length; if unset, training.seq_len or the model's context, up to 2048.")
      .at_least(1)
      .at_most(1 << 24);
  options.add("batch_size", batch_size, "Sequences per iteration.").at_least(1);
  options
      .add("eval_nsamples", eval_nsamples, "At most this many other sequences measure the result.")
      .at_least(1);
  options.add("ignore_layers", ignore_layers,
              "Layers whose names contain one of these stay float.");
  options.add("enable_alg_ext", enable_alg_ext, "SignRoundV2.").only_default();
  options.add("disable_opt_rtn", disable_opt_rtn, "Round to nearest without a search for scales.")
      .only_default();
  options.add("disable_torch_compile", disable_torch_compile,
              "Run the quantiser and the blocks eagerly.");
  options.add("disable_amp", disable_amp, "On a GPU, tune in float32, not bfloat16.");
  options
      .add("format", format,
           "auto_round packs the integers; fake stores the rounded weights as floats.")
      .one_of({"auto_round", "fake"}, {"auto_gptq", "auto_awq", "llm_compressor"});
  options.add("seed", seed, "Chooses the sequences and their order.").at_least(0);
  options.add("overwrite", overwrite, "Replace an earlier result.");
  options.unbuilt({"avg_bits", "options"});
}

Plan::Plan(const Settings& settings, int64_t default_seqlen, std::string key_prefix,
           bool has_fast_bfloat16)
    : prefix(std::move(key_prefix)),
      nsamples(settings.nsamples),
      seqlen(settings.seqlen.value_or(std::min<int64_t>(default_seqlen, 2048))),
      batch_size(settings.batch_size),
      eval_nsamples(settings.eval_nsamples),
      format(settings.format),
      seed(settings.seed),
      compile(!settings.disable_torch_compile),
      amp(has_fast_bfloat16 && !settings.disable_amp) {
  std::tie(bits, group_size) = parse_scheme(settings.scheme, prefix);
  bits = settings.bits.value_or(bits);
  group_size = settings.group_size.value_or(group_size);
  require(bits == 2 || bits == 3 || bits == 4 || bits == 8, "{}bits must be 2, 3, 4 or 8, not {}",
          prefix, bits);
  require(group_size != 0, "{}group_size = 0, one scale per tensor, is not supported yet", prefix);

  const bool light = settings.recipe == "light";
  iters = settings.iters.value_or(settings.recipe == "rtn" ? 0 : (light ? 50 : 200));
  const double reach = iters >= 1000 && bits <= 3 ? 2 : 1;
  lr = settings.lr.value_or(light ? 0.005
                                  : reach / static_cast<double>(std::max<int64_t>(iters, 1)));

  for (const std::string& list : settings.ignore_layers) {  // auto-round separates them by commas.
    std::istringstream names(list);
    for (std::string name; std::getline(names >> std::ws, name, ',');) {
      if (!name.empty()) ignore_layers.push_back(name);
    }
  }
}

}  // namespace switchyard::quantize
