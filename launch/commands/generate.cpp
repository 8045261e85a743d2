#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/terminal.h"
#include "base/text.h"
#include "base/text_stream.h"
#include "launch/commands/model_flags.h"
#include "models/inference.h"
#include "parallel/device.h"
#include "trainer/run.h"

namespace switchyard::launch {
namespace {

struct GenerateFlags {
  std::string model;
  std::string adapter;
  std::string prompt;
  bool chat = false;
  std::optional<std::string> system;
  std::optional<double> temperature;
  models::Sampling sampling;
  bool timings = false;
  parallel::DeviceChoice device = parallel::DeviceChoice::kAuto;
  at::ScalarType dtype = parallel::kAutoDtype;

  Options options() {
    Options options;
    options.add("model", model, kModelHelp);
    options.add("adapter", adapter, kAdapterHelp);
    options.add("prompt", prompt, "The text to continue.").verbatim();
    options.add("chat", chat, "Answer the prompt as a user's turn in the model's chat template.");
    options.add("system", system, "A system message to go before the prompt; it implies --chat.")
        .verbatim();
    options.add("max_new_tokens", sampling.max_new_tokens, "Stop after this many tokens.")
        .at_least(0);
    options
        .add("temperature", temperature,
             "0 always takes the likeliest token; if unset, 0, or 1 with --top-k or --top-p.")
        .at_least(0);
    options.add("top_k", sampling.top_k, "Sample among this many likeliest tokens; 0 is all.")
        .at_least(0);
    options.add("top_p", sampling.top_p, "Sample among the fewest tokens with this probability.")
        .above(0)
        .at_most(1);
    options.add("seed", sampling.seed, "For sampling.").at_least(0);
    options.add("timings", timings,
                "Report the speed of the prompt and of decoding, on standard error.");
    add_device(options, device);
    add_dtype(options, dtype);
    return options;
  }
};

// The flags alone decide how tokens are chosen, so that they mean the same for every model.
models::Sampling choose_sampling(const GenerateFlags& flags, const models::LoadedModel& loaded) {
  const models::GenerationConfig file(loaded.tokenizer_files.generation_config(),
                                      loaded.model->config().vocab_size);
  models::Sampling sampling = flags.sampling;
  sampling.temperature = flags.temperature.value_or(sampling.top_k > 0 || sampling.top_p < 1);
  sampling.end_tokens = file.end_tokens;
  if (!flags.temperature && sampling.temperature == 0 && !file.sampling_flags.empty())
    log::info("taking the likeliest tokens; generation_config.json suggests {}",
              file.sampling_flags);
  if (!file.unsupported.empty())
    log::warn("generate does not apply {} of generation_config.json",
              fmt::join(file.unsupported, ", "));
  return sampling;
}

std::vector<int32_t> encode_prompt(const GenerateFlags& flags, const data::Vocabulary& vocabulary) {
  const data::Tokenizer& tokenizer = vocabulary.tokenizer();
  if (flags.chat) {
    Json messages = Json::array();
    if (flags.system) messages.push_back({{"role", "system"}, {"content", *flags.system}});
    messages.push_back({{"role", "user"}, {"content", flags.prompt}});
    std::vector<int32_t> ids = tokenizer.encode(vocabulary.chat_template().prompt(messages));
    require(!ids.empty(), "the chat template makes no tokens of --prompt");
    return ids;
  }
  const std::vector<int32_t>& begin = tokenizer.frame().begin;
  std::vector<int32_t> ids = tokenizer.encode(flags.prompt);
  if (!flags.prompt.starts_with(tokenizer.decode(begin)))
    ids.insert(ids.begin(), begin.begin(), begin.end());
  require(!ids.empty(), "the tokeniser has no token for any part of --prompt");
  return ids;
}

// Standard output, as the text comes. A reader that leaves, as `head` does, is no failure.
class Printer {
 public:
  explicit Printer(bool drops_first_space) : drops_space_(drops_first_space) {
    std::signal(SIGPIPE, SIG_IGN);
    std::setvbuf(stdout, nullptr, _IONBF, 0);
  }

  // Returns whether the reader is still there.
  bool print(std::string_view text) {
    if (!text.empty() && std::exchange(drops_space_, false) && text[0] == ' ')
      text.remove_prefix(1);
    // A model's text must not drive a terminal, but a pipe gets its exact bytes.
    const std::string shown =
        isatty(STDOUT_FILENO) != 0 ? terminal::printable_lines(text) : std::string(text);
    if (std::fwrite(shown.data(), 1, shown.size(), stdout) == shown.size()) return true;
    if (errno == EPIPE) return false;
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }

 private:
  bool drops_space_;
};

// The prompt's time ends with the first new token, which it yields.
class Timings {
 public:
  void add_token() {
    last_ = watch_.seconds();
    if (tokens_++ == 0) first_ = last_;
  }

  void report(int64_t prompt_tokens) const {
    const auto line = [](std::string_view part, int64_t tokens, double seconds) {
      log::info("{}: {} tokens in {:.3f} s, {:.1f} tokens/s", part, tokens, seconds,
                static_cast<double>(tokens) / seconds);
    };
    line("prompt", prompt_tokens, tokens_ > 0 ? first_ : watch_.seconds());
    if (tokens_ > 1) line("decoding", tokens_ - 1, last_ - first_);
  }

 private:
  log::Stopwatch watch_;
  int64_t tokens_ = 0;
  double first_ = 0;
  double last_ = 0;
};

void print_continuation(const models::LoadedModel& loaded, const GenerateFlags& flags) {
  const models::ModelConfig& config = loaded.model->config();
  const data::Vocabulary vocabulary = loaded.tokenizer_files.vocabulary(config);
  const std::vector<int32_t> prompt = encode_prompt(flags, vocabulary);
  models::Sampling sampling = choose_sampling(flags, loaded);
  // The last token is only predicted, so it needs no position.
  const int64_t room = config.max_positions + 1 - std::ssize(prompt);
  require(
      room > 0,
      "--prompt has {} tokens, but the model is made for max_position_embeddings = {}; shorten it",
      prompt.size(), config.max_positions);
  sampling.max_new_tokens = std::min(sampling.max_new_tokens, room);
  // A base model that was tuned elsewhere may not list the template's marker among its end tokens.
  TextStream stream(flags.chat ? vocabulary.chat_template().end_marker() : "");
  Printer out(/*drops_first_space=*/flags.chat);
  const c10::InferenceMode inference;
  Timings timings;
  const std::vector<int32_t> continuation =
      models::generate(*loaded.model, prompt, sampling, [&](int32_t id) {
        timings.add_token();
        return out.print(stream.add(vocabulary.tokenizer().decode({&id, 1}))) &&
               !stream.has_stopped();
      });
  if (!out.print(stream.finish() + "\n")) return;
  if (flags.timings) timings.report(std::ssize(prompt));
  if (continuation.empty() && !flags.chat)
    log::warn("the model ended the text at once; if it was tuned on chat, add --chat");
  if (std::ssize(continuation) == room && room < flags.sampling.max_new_tokens)
    log::warn("the text stops here, at the model's max_position_embeddings = {}",
              config.max_positions);
}

}  // namespace

void generate(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, kInferenceAdvice, [&] {
    auto flags = read_flags<GenerateFlags>(arguments);
    flags.chat |= flags.system.has_value();
    require(find_invalid_utf8(flags.system.value_or("")) == std::string::npos,
            "--system is not UTF-8");
    require(!flags.prompt.empty(), "--prompt is missing or empty; give the text to continue");
    require(find_invalid_utf8(flags.prompt) == std::string::npos, "--prompt is not UTF-8");
    const at::Device device = parallel::choose_device(flags.device, "--device");
    print_continuation(
        load_for_inference(flags.model, "--model", device, flags.dtype, flags.adapter), flags);
  });
}

std::string generate_options() { return GenerateFlags().options().help(); }

}  // namespace switchyard::launch
