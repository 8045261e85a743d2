#include "quantize/autoround.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "data/sample_order.h"
#include "models/inference.h"
#include "quantize/export.h"

namespace switchyard::quantize {
namespace {

// Different windows, in the proportions of a mix as far as its sources are long enough.
std::vector<int64_t> draw(const data::Corpus& corpus, int64_t seed, int64_t count) {
  const data::SampleOrder order(corpus.num_windows(), true, seed);
  std::vector<int64_t> windows;
  std::set<int64_t> seen;
  for (int64_t i = 0; std::ssize(windows) < count; ++i) {
    const int64_t window = i < count ? corpus.window_of(i, order) : order.window(i - count);
    if (seen.insert(window).second) windows.push_back(window);
  }
  return windows;
}

Json tune_blocks(Tuner& tuner, size_t count, QuantizedWeights& weights) {
  Json blocks = Json::array();
  const log::Stopwatch watch;
  for (size_t done = 1; done <= count; ++done) {
    const auto [rtn_loss, tuned_loss, tokens] = tuner.tune_next_block(weights);
    const double left =
        watch.seconds() * static_cast<double>(count - done) / static_cast<double>(done);
    log::info("block: {}/{}  rtn_loss: {:.3e}  tuned_loss: {:.3e}  left: {}", done, count, rtn_loss,
              tuned_loss, log::as_clock(left));
    std::vector<size_t> unreached;
    for (size_t e = 0; e < tokens.size(); ++e) {
      if (tokens[e] == 0) unreached.push_back(e);
    }
    if (!unreached.empty()) {
      log::warn("in layer {}, no calibration token reaches expert {}", done - 1,
                fmt::join(unreached, ", "));
    }
    blocks.push_back({{"rtn_loss", rtn_loss}, {"loss", tuned_loss}, {"tokens_per_expert", tokens}});
  }
  return blocks;
}

}  // namespace

Calibration::Calibration(const Plan& plan, const data::Corpus& source,
                         const std::optional<data::Corpus>& held_out)
    : tuning(source.with_seq_len(plan.seqlen, plan.prefix + "dataset")),
      measuring(held_out.value_or(tuning)) {
  const int64_t available = tuning.num_windows();
  const int64_t reserved = held_out ? 0 : std::clamp<int64_t>(available / 8, 1, plan.eval_nsamples);
  const int64_t count = std::min(plan.nsamples, available - reserved);
  require(count > 0,
          "{}dataset has one sequence of {} tokens, but one to tune on and one to measure on are "
          "needed; add text or lower {}seqlen",
          plan.prefix, plan.seqlen, plan.prefix);
  if (count < plan.nsamples) {
    log::warn("the calibration data is short: tuning on {} sequences, not {}nsamples = {}", count,
              plan.prefix, plan.nsamples);
  }
  tuning_windows =
      draw(tuning, plan.seed, held_out ? count : std::min(available, count + plan.eval_nsamples));
  measuring_windows =
      held_out ? draw(measuring, plan.seed, std::min(plan.eval_nsamples, measuring.num_windows()))
               : std::vector(tuning_windows.begin() + count, tuning_windows.end());
  tuning_windows.resize(count);
}

Json describe(uint64_t model_fingerprint, const Plan& plan, const Calibration& calibration) {
  Json settings = {{"model_hash", fmt::format("{:016x}", model_fingerprint)},
                   {"bits", plan.bits},
                   {"group_size", plan.group_size},
                   {"iters", plan.iters},
                   {"lr", plan.lr},
                   {"nsamples", calibration.tuning_windows.size()},
                   {"seqlen", plan.seqlen},
                   {"batch_size", plan.batch_size},
                   {"ignore_layers", plan.ignore_layers},
                   {"format", plan.format},
                   {"seed", plan.seed},
                   {"dataset_hash", fmt::format("{:016x}", calibration.tuning.fingerprint())},
                   {"eval_nsamples", calibration.measuring_windows.size()},
                   {"eval_hash", fmt::format("{:016x}", calibration.measuring.fingerprint())}};
  if (plan.amp) settings["amp"] = true;
  return settings;
}

void check_plan(const Plan& plan, const models::ModelConfig& config) {
  models::LanguageModel shapes(config);
  const std::vector<std::string> unfit = choose_weights(shapes, plan).unfit;
  if (!unfit.empty()) {
    log::warn("{} weights stay float, since 32 does not divide both their sides; the first is {}",
              unfit.size(), unfit[0]);
  }
  if (plan.format != "fake" && !can_pack_experts(config.file_layout)) {
    log::warn(
        "the experts stay float, since readers of the {} format cannot load this family's packed; "
        "{}format fake rounds them too",
        plan.format, plan.prefix);
  }
}

Json run_autoround(models::LoadedModel& source, const Calibration& calibration, const Plan& plan,
                   const fs::path& output_dir) {
  const log::Stopwatch watch;
  models::LanguageModel& model = source.model;
  const auto score = [&](const models::LanguageModel& subject) {
    const auto* reference = &subject == &model ? nullptr : &model;
    return models::evaluate(subject, calibration.measuring, calibration.measuring_windows,
                            reference);
  };
  Tuner tuner(model, plan,
              calibration.tuning.batch(calibration.tuning_windows, model.device()).inputs_BS);
  log::info(
      "quantizing to {} bits in groups of {}: {} iterations per block on {} sequences of {} tokens",
      plan.bits, plan.group_size, plan.iters, calibration.tuning_windows.size(), plan.seqlen);

  QuantizedWeights weights;
  Json blocks = tune_blocks(tuner, model.blocks().size(), weights);
  StagedFolder staged(output_dir);
  export_model(source, weights, plan, staged.path());
  const double seconds = watch.seconds();

  models::LoadedModel subject(staged.path(), "the quantized model", model.device());
  const models::Score tuned = score(subject.model);
  const QuantizedWeights nearest = tuner.round_to_nearest();
  for (const auto& [name, slot] : subject.model.named_parameters()) {
    if (!nearest.contains(name)) continue;
    (*slot)->copy_(
        nearest.at(name).dequantize().to(plan.format == "fake" ? source.stored_dtype : at::kFloat));
  }

  Json report = {{"seconds", seconds},
                 {"kl", tuned.kl.value_or(0)},
                 {"float", score(model).to_json()},
                 {"rtn", score(subject.model).to_json()},
                 {"tuned", tuned.to_json()},
                 {"settings", describe(source.fingerprint, plan, calibration)},
                 {"blocks", std::move(blocks)},
                 {"regions", compile::to_json(tuner.reports())}};
  write_json(staged.path() / "quantize.json", report);
  staged.publish("config.json", models::model_files(output_dir));
  log::info("saved {} in {}", output_dir.string(), log::as_clock(watch.seconds()));
  return report;
}

std::string summarize(const Json& report) {
  const int64_t bits = report["settings"]["bits"];
  std::string table =
      fmt::format("{:<26}{:>12}{:>12}\n",
                  fmt::format("{} held-out tokens", log::with_commas(report["float"]["tokens"])),
                  "perplexity", "KL");
  const auto row = [&](const std::string& label, const Json& score) {
    table += fmt::format("{:<26}{:>12.4f}{:>12.6f}\n", label, score.value("perplexity", 0.0),
                         score.value("kl", 0.0));
  };
  row("float", report["float"]);
  row(fmt::format("{}-bit round-to-nearest", bits), report["rtn"]);
  if (report["settings"]["iters"] > 0) row(fmt::format("{}-bit tuned", bits), report["tuned"]);
  return table;
}

}  // namespace switchyard::quantize
