#include <numeric>

#include "base/error.h"
#include "base/progress.h"
#include "base/storage/mappings.h"
#include "launch/commands/autoround_flags.h"
#include "launch/commands/model_flags.h"
#include "models/inference.h"
#include "parallel/device.h"
#include "trainer/run.h"

namespace switchyard::launch {
namespace {

struct EvalFlags {
  std::string model;
  std::string adapter;
  std::vector<std::string> dataset;
  data::CorpusSettings records{.purpose = data::Purpose::kEvaluation};
  std::optional<int64_t> seqlen;
  std::optional<std::string> reference;
  bool json = false;
  std::string device = "auto";
  at::ScalarType dtype = parallel::kAutoDtype;

  Options options() {
    Options options;
    add_model_name(options, model, kModelHelp);
    options.add("adapter", adapter, kAdapterHelp);
    options.add(
        "dataset", dataset,
        "Text, JSON, CSV, Parquet, Arrow or token ids: files, globs or a dataset's folder.");
    data::add_record_options(options, records.text_field, records.fields, records.on_bad_record);
    options.add("seqlen", seqlen, "Tokens per window; if unset, the model's context, up to 2048.")
        .at_least(1)
        .at_most(1 << 24);
    options.add("reference", reference, "Also report KL(reference || model) per token.");
    options.add("json", json, "Print one JSON object.");
    add_device_map(options, device);
    add_dtype(options, dtype);
    return options;
  }
};

// A KL compares two models' probabilities id by id, so an id must be the same text to both. Added
// tokens may differ, since fine-tuning often adds or renames some.
void require_comparable(const models::LoadedModel& loaded, const models::LoadedModel& reference) {
  const int64_t size = loaded.model->config().vocab_size;
  require(reference.model->config().vocab_size == size,
          "--reference has vocab_size = {}, but --model has {}",
          reference.model->config().vocab_size, size);
  if (!loaded.tokenizer_files.has_tokenizer() || !reference.tokenizer_files.has_tokenizer()) return;
  const data::Tokenizer& ours = loaded.tokenizer_files.tokenizer();
  const data::Tokenizer& theirs = reference.tokenizer_files.tokenizer();
  for (int32_t id = 0; id < size; ++id) {
    const auto ordinary_text = [id](const data::Tokenizer& tokenizer) {
      const std::string text = tokenizer.decode({&id, 1});
      return tokenizer.find_added(text) == id ? "" : text;
    };
    if (ordinary_text(ours) == ordinary_text(theirs)) continue;
    reject(
        "--reference has another tokeniser than --model: its token {} is {:?}, not {:?}; give the "
        "model that this one was made from",
        id, theirs.decode({&id, 1}), ours.decode({&id, 1}));
  }
}

// The tokens at the end of running text that fill no window. Records have no such end.
int64_t tokens_left_out(const data::Corpus& corpus) {
  const bool has_records = corpus.batch(std::array<int64_t, 1>{0}).is_token_BS.defined();
  return has_records ? 0 : corpus.num_tokens() - 1 - corpus.num_windows() * corpus.seq_len();
}

models::Score score_all(const models::LanguageModel& model, const data::Corpus& corpus,
                        const models::LanguageModel* reference) {
  std::vector<int64_t> windows(corpus.num_windows());
  std::iota(windows.begin(), windows.end(), 0);
  const c10::InferenceMode inference;
  Progress progress("evaluating", corpus.num_windows() * corpus.seq_len(), "tokens");
  const models::Score score =
      models::evaluate(model, corpus, windows, reference,
                       [&](int64_t done) { progress.set(done * corpus.seq_len()); });
  if (progress.was_shown()) progress.finish();
  return score;
}

void print_score(const models::Score& score, const data::Corpus& corpus, bool as_json) {
  const int64_t left_out = tokens_left_out(corpus);
  if (as_json) {
    Json json = score.to_json();
    json.update({{"seqlen", corpus.seq_len()}, {"tokens_left_out", left_out}});
    return fmt::print("{}\n", json.dump());
  }
  fmt::print("tokens: {}  seqlen: {}  loss: {:.4f}  perplexity: {:.4f}{}{}\n",
             log::with_commas(score.tokens), corpus.seq_len(), score.loss, score.perplexity(),
             score.kl ? fmt::format("  kl: {:.6f}", *score.kl) : "",
             left_out > 0
                 ? fmt::format("  left out: the last {} tokens", log::with_commas(left_out))
                 : "");
}

}  // namespace

void eval(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, kInferenceAdvice, [&] {
    const auto flags = read_flags<EvalFlags>(arguments);
    const at::Device device = parallel::choose_device(device_of_map(flags.device), "--device");
    const auto load = [&](const std::string& name, std::string_view flag,
                          const std::string& adapter) {
      return load_for_inference(name, flag, device, flags.dtype, adapter,
                                flags.reference.has_value());
    };
    const models::LoadedModel loaded = load(flags.model, "--model", flags.adapter);
    int64_t context = loaded.model->config().max_positions;
    warn_beyond_context(flags.seqlen.value_or(0), loaded.model->config(), "--model");
    std::optional<models::LoadedModel> reference;
    if (flags.reference) {
      reference.emplace(load(*flags.reference, "--reference", ""));
      require_comparable(loaded, *reference);
      context = std::min(context, reference->model->config().max_positions);
      warn_beyond_context(flags.seqlen.value_or(0), reference->model->config(), "--reference");
    }
    const data::Corpus corpus(
        list_datasets(flags.dataset), loaded.tokenizer_files.vocabulary(loaded.model->config()),
        flags.seqlen.value_or(std::min<int64_t>(context, 2048)), "--dataset", flags.records);
    const models::Score score =
        score_all(*loaded.model, corpus, reference ? reference->model.get() : nullptr);
    require_unchanged_inputs();
    require(std::isfinite(score.loss),
            "the loss of --model {} is not finite; its weights may hold a NaN", flags.model);
    print_score(score, corpus, flags.json);
  });
}

std::string eval_options() { return EvalFlags().options().help(); }

}  // namespace switchyard::launch
