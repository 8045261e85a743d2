#include "launch/commands.h"

#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "models/inference.h"
#include "quantize/autoround.h"
#include "trainer/device.h"
#include "trainer/memory.h"
#include "trainer/run.h"
#include "trainer/verify.h"

namespace switchyard::launch {
namespace {

constexpr const char* kModelHelp = "A Hugging Face folder, float or in the auto_round format.";

constexpr const char* kInferenceAdvice = "use --dtype bfloat16, shorter sequences, or --device cpu";

void add_device(Options& options, std::string& device) {
  options.add("device", device, "Where to compute; auto takes a GPU if there is one.")
      .one_of({"auto", "cpu", "cuda"});
}

void add_dtype(Options& options, std::string& dtype) {
  options
      .add("dtype", dtype,
           "The type to compute in; auto is bfloat16 on a GPU, unless a KL is measured.")
      .one_of({"auto", "float32", "bfloat16"});
}

void add_text_field(Options& options, std::string& text_field) {
  options.add("text_field", text_field, "The field that holds the text of --dataset's records.");
}

struct QuantizeFlags {
  std::string model;
  std::string output_dir;
  std::string device = "auto";
  std::string text_field = "text";
  quantize::Settings settings;

  Options options() {
    Options options;
    options.add("model", model, "A Hugging Face folder.");
    options.add("output_dir", output_dir, "The folder that the files go into.");
    add_device(options, device);
    add_text_field(options, text_field);
    settings.declare(options);
    return options;
  }
};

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

struct GenerateFlags {
  std::string model;
  std::string prompt;
  bool chat = false;
  models::Sampling sampling;
  std::string device = "auto";
  std::string dtype = "auto";

  Options options() {
    Options options;
    options.add("model", model, kModelHelp);
    options.add("prompt", prompt, "The text to continue.").verbatim();
    options.add("chat", chat, "Answer the prompt as a user's turn in the model's chat template.");
    options.add("max_new_tokens", sampling.max_new_tokens, "Stop after this many tokens.")
        .at_least(0);
    options.add("temperature", sampling.temperature, "0 always takes the likeliest token.")
        .at_least(0);
    options.add("seed", sampling.seed, "For sampling.").at_least(0);
    add_device(options, device);
    add_dtype(options, dtype);
    return options;
  }
};

template <typename Flags>
Flags read_flags(Arguments arguments) {
  Flags flags;
  flags.options().read_flags(arguments);
  return flags;
}

data::Corpus read_dataset(const models::LoadedModel& loaded,
                          const std::vector<std::string>& dataset, const std::string& text_field,
                          int64_t seqlen) {
  return {dataset,
          loaded.companions.vocabulary(loaded.model.config()),
          seqlen,
          "--dataset",
          {.text_field = text_field}};
}

std::string continuation(const models::LoadedModel& loaded, const GenerateFlags& flags) {
  const data::Vocabulary vocabulary = loaded.companions.vocabulary(loaded.model.config());
  const data::Tokenizer& tokenizer = vocabulary.tokenizer();
  const std::vector<int32_t>& begin = tokenizer.frame().begin;
  std::vector<int32_t> ids = tokenizer.encode(flags.prompt);
  if (!flags.prompt.starts_with(tokenizer.decode(begin)))
    ids.insert(ids.begin(), begin.begin(), begin.end());
  require(!ids.empty(), "the tokeniser has no token for any part of --prompt");
  return tokenizer.decode(models::generate(loaded.model, ids, flags.sampling));
}

std::string answer(const models::LoadedModel& loaded, const GenerateFlags& flags) {
  const data::Vocabulary vocabulary = loaded.companions.vocabulary(loaded.model.config());
  const data::Tokenizer& tokenizer = vocabulary.tokenizer();
  const data::ChatTemplate& chat = vocabulary.chat_template();
  const std::vector<int32_t> ids = tokenizer.encode(
      chat.prompt(Json::array({Json{{"role", "user"}, {"content", flags.prompt}}})));
  require(!ids.empty(), "the chat template makes no tokens of --prompt");
  std::string text = tokenizer.decode(models::generate(loaded.model, ids, flags.sampling));
  // A base model that was tuned on chat keeps an end token other than the template's marker.
  if (!chat.end_marker().empty()) text.resize(std::min(text.find(chat.end_marker()), text.size()));
  return text.substr(text.starts_with(' '));
}

trainer::Job read_job(const char* command, Arguments arguments, const parallel::World& world) {
  trainer::Job job;
  world.together([&] {
    require(!arguments.empty() && !arguments[0].starts_with("--"),
            "{0} needs a job first: switchyard {0} JOB.yaml [--section.key VALUE]...", command);
    job = trainer::read_job(arguments[0], arguments.subspan(1));
  });
  return job;
}

}  // namespace

void train(Arguments arguments, parallel::World& world) {
  trainer::run_job(read_job("train", arguments, world), world);
}

void verify(Arguments arguments, parallel::World& world) {
  trainer::verify_job(read_job("verify", arguments, world), world);
}

void quantize(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, trainer::quantization_advice("--"), [&] {
    const auto [model, output_dir, device_name, text_field, settings] =
        read_flags<QuantizeFlags>(arguments);
    const at::Device device = trainer::choose_device(device_name, "--device");
    require(device.is_cpu() ||
                trainer::can_quantize_on(
                    device, models::parse_model_config(models::read_config_json(model, "--model"))),
            "--model {} is too large to quantize on this GPU, at 10 bytes a parameter; use "
            "--device cpu",
            model);
    models::LoadedModel loaded(model, "--model", device);
    const models::ModelConfig& config = loaded.model.config();
    require(config.json.value("quantization_config", nlohmann::json()).is_null(),
            "--model {} is quantized already; start from the float model", model);
    require_writable_folder(output_dir, "--output_dir");
    std::error_code ignored;
    require(!fs::equivalent(model, output_dir, ignored),
            "--output_dir is the model's own folder; choose another");
    require(settings.overwrite || !models::holds_model(output_dir),
            "--output_dir {} holds another result; add --overwrite to replace it", output_dir);
    const quantize::Plan plan(settings, config.max_positions, "--",
                              trainer::choose_dtype("auto", device) == at::kBFloat16);
    quantize::check_plan(plan, config);
    const quantize::Calibration calibration(
        plan, read_dataset(loaded, settings.dataset, text_field, plan.seqlen));
    fmt::print("{}",
               quantize::summarize(quantize::run_autoround(loaded, calibration, plan, output_dir)));
  });
}

void eval(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, kInferenceAdvice, [&] {
    const auto flags = read_flags<EvalFlags>(arguments);
    const at::Device device = trainer::choose_device(flags.device, "--device");
    // Rounding to bfloat16 can move a model as far as quantising it does.
    const at::ScalarType dtype = flags.reference && flags.dtype == "auto"
                                     ? at::kFloat
                                     : trainer::choose_dtype(flags.dtype, device);
    const models::LoadedModel loaded(flags.model, "--model", device, dtype);
    const models::ModelConfig& config = loaded.model.config();
    std::optional<models::LoadedModel> reference;
    if (flags.reference) {
      const int64_t size = reference.emplace(*flags.reference, "--reference", device, dtype)
                               .model.config()
                               .vocab_size;
      require(size == config.vocab_size, "--reference has vocab_size = {}, but --model has {}",
              size, config.vocab_size);
    }
    const data::Corpus corpus =
        read_dataset(loaded, flags.dataset, flags.text_field,
                     flags.seqlen.value_or(std::min<int64_t>(config.max_positions, 2048)));
    std::vector<int64_t> windows(corpus.num_windows());
    std::iota(windows.begin(), windows.end(), 0);
    const models::Score score =
        models::evaluate(loaded.model, corpus, windows, reference ? &reference->model : nullptr);
    if (flags.json) return fmt::print("{}\n", score.to_json().dump());
    fmt::print("tokens: {}  loss: {:.4f}  perplexity: {:.4f}{}\n", log::with_commas(score.tokens),
               score.loss, score.perplexity(),
               score.kl ? fmt::format("  kl: {:.6f}", *score.kl) : "");
  });
}

void generate(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, kInferenceAdvice, [&] {
    const auto flags = read_flags<GenerateFlags>(arguments);
    require(!flags.prompt.empty(), "--prompt is missing or empty; give the text to continue");
    require(find_invalid_utf8(flags.prompt) == std::string::npos, "--prompt is not UTF-8");
    const at::Device device = trainer::choose_device(flags.device, "--device");
    const models::LoadedModel loaded(flags.model, "--model", device,
                                     trainer::choose_dtype(flags.dtype, device));
    fmt::print("{}\n",
               repair_utf8(flags.chat ? answer(loaded, flags) : continuation(loaded, flags)));
  });
}

std::string train_options() { return trainer::Job().options().help(); }
std::string quantize_options() { return QuantizeFlags().options().help(); }
std::string eval_options() { return EvalFlags().options().help(); }
std::string generate_options() { return GenerateFlags().options().help(); }

}  // namespace switchyard::launch
