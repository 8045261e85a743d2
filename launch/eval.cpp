#include <numeric>

#include "base/error.h"
#include "base/progress.h"
#include "launch/model_flags.h"
#include "models/inference.h"
#include "trainer/device.h"
#include "trainer/run.h"

namespace switchyard::launch {
namespace {

data::Corpus read_dataset(const models::LoadedModel& loaded,
                          const std::vector<std::string>& dataset, const std::string& text_field,
                          int64_t seqlen) {
  return {dataset,
          loaded.companions.vocabulary(loaded.model.config()),
          seqlen,
          "--dataset",
          {.text_field = text_field}};
}

struct EvalFlags {
  std::string model;
  std::vector<std::string> dataset;
  std::string text_field = "text";
  std::optional<int64_t> seqlen;
  std::optional<std::string> reference;
  bool json = false;
  std::string device = "auto";
  std::string dtype = "auto";

  Options options() {
    Options options;
    options.add("model", model, kModelHelp);
    options.add("dataset", dataset, "Text, JSON Lines, Parquet or token ids.");
    add_text_field(options, text_field);
    options.add("seqlen", seqlen, "Tokens per window; if unset, the model's context, up to 2048.")
        .at_least(1)
        .at_most(1 << 24);
    options.add("reference", reference, "Also report KL(reference || model) per token.");
    options.add("json", json, "Print one JSON object.");
    add_device(options, device);
    add_dtype(options, dtype);
    return options;
  }
};

models::Score score_all(const models::LanguageModel& model, const data::Corpus& corpus,
                        const models::LanguageModel* reference) {
  std::vector<int64_t> windows(corpus.num_windows());
  std::iota(windows.begin(), windows.end(), 0);
  Progress progress("evaluating", corpus.num_windows() * corpus.seq_len(), "tokens");
  const models::Score score =
      models::evaluate(model, corpus, windows, reference,
                       [&](int64_t done) { progress.set(done * corpus.seq_len()); });
  if (progress.was_shown()) progress.finish();
  return score;
}

}  // namespace

void eval(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, kInferenceAdvice, [&] {
    const auto flags = read_flags<EvalFlags>(arguments);
    const at::Device device = trainer::choose_device(flags.device, "--device");
    // Rounding to bfloat16 can move a model as far as quantising it does.
    const at::ScalarType dtype = flags.reference && flags.dtype == "auto"
                                     ? at::kFloat
                                     : trainer::choose_dtype(flags.dtype, device);
    const models::LoadedModel loaded(find_loadable_model(flags.model, "--model"), "--model", device,
                                     dtype);
    const models::ModelConfig& config = loaded.model.config();
    std::optional<models::LoadedModel> reference;
    if (flags.reference) {
      const int64_t size = reference
                               .emplace(find_loadable_model(*flags.reference, "--reference"),
                                        "--reference", device, dtype)
                               .model.config()
                               .vocab_size;
      require(size == config.vocab_size, "--reference has vocab_size = {}, but --model has {}",
              size, config.vocab_size);
    }
    const data::Corpus corpus =
        read_dataset(loaded, flags.dataset, flags.text_field,
                     flags.seqlen.value_or(std::min<int64_t>(config.max_positions, 2048)));
    const models::Score score =
        score_all(loaded.model, corpus, reference ? &reference->model : nullptr);
    if (flags.json) return fmt::print("{}\n", score.to_json().dump());
    fmt::print("tokens: {}  seqlen: {}  loss: {:.4f}  perplexity: {:.4f}{}\n",
               log::with_commas(score.tokens), corpus.seq_len(), score.loss, score.perplexity(),
               score.kl ? fmt::format("  kl: {:.6f}", *score.kl) : "");
  });
}

std::string eval_options() { return EvalFlags().options().help(); }

}  // namespace switchyard::launch
