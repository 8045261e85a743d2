#include "trainer/job/special_tokens.h"

#include "base/error.h"
#include "base/log.h"
#include "trainer/checkpoint/checkpoint_directory.h"

namespace switchyard::trainer {
namespace {

constexpr int64_t kMostTokensSearched = 1 << 24;
constexpr int64_t kTokensSearchedAtOnce = 1 << 18;

// Those of `tokens` that the training data has. A large corpus is sampled evenly.
std::vector<int64_t> used_in_training(std::vector<int64_t> tokens, const Inputs& inputs) {
  if (tokens.empty()) return tokens;
  const data::Corpus& corpus = inputs.train;
  const int64_t stride = 1 + corpus.num_windows() * corpus.seq_len() / kMostTokensSearched;
  const at::Tensor is_used_V = at::zeros({inputs.config.vocab_size}, at::kBool);
  std::vector<int64_t> windows;
  for (int64_t window = 0; window < corpus.num_windows(); window += stride) {
    windows.push_back(window);
    if (std::ssize(windows) * corpus.seq_len() < kTokensSearchedAtOnce &&
        window + stride < corpus.num_windows())
      continue;
    const data::Batch batch = corpus.batch(std::exchange(windows, {}));
    const at::Tensor ids = batch.is_token_BS.defined()
                               ? batch.inputs_BS.masked_select(batch.is_token_BS)
                               : batch.inputs_BS.flatten();
    is_used_V.index_fill_(0, ids, true);
  }
  std::erase_if(tokens, [&](int64_t token) {
    return token >= inputs.config.vocab_size || !is_used_V[token].item<bool>();
  });
  return tokens;
}

// RMSNorm multiplies the gradient of a zero vector by 1 / sqrt(eps) in every layer, which soon
// overflows. The padding token is left alone, since its row was zero all through pretraining.
void renew_zero_embeddings(Inputs& inputs) {
  if (!inputs.weights) return;
  std::vector<int64_t> tokens = inputs.weights->tokens_with_zero_embedding();
  std::erase(tokens, inputs.config.pad_token.value_or(-1));
  tokens = used_in_training(std::move(tokens), inputs);
  if (tokens.empty()) return;
  log::info("the untrained embeddings of the tokens {} start at the mean of the others",
            fmt::join(tokens, ", "));
  inputs.weights->renew_embeddings(std::move(tokens));
  if (inputs.job.lora.is_on()) inputs.job.lora.save_token_tables();
}

// The special token that `marker` ends with.
std::optional<int64_t> special_token_ending(std::string_view marker,
                                            const data::Tokenizer& tokenizer) {
  const std::vector<int32_t> ids = tokenizer.encode(marker);
  if (ids.empty() || tokenizer.find_added(tokenizer.decode({&ids.back(), 1})) != ids.back())
    return std::nullopt;
  return ids.back();
}

// An ordinary token serves as well, if `marker` is always written as that one.
std::optional<int64_t> only_token_with(std::string_view marker, const data::Tokenizer& tokenizer) {
  std::optional<int64_t> found;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    const std::string token = tokenizer.decode({&id, 1});
    if (token.find(marker) == std::string::npos) continue;
    if (found || token != marker) return std::nullopt;
    found = id;
  }
  return found;
}

void refuse_endless_answers(const Inputs& inputs) {
  const std::string cause = fmt::format(
      "the chat template ends an answer with {:?}, which is not one of the tokeniser's special "
      "tokens, so no server would stop the model there",
      inputs.tokenizer_files.chat_template().end_marker());
  // A run that has begun cannot change its tokens any more, and its work must not be lost.
  if (!CheckpointDirectory(inputs.job.job.dump_folder).steps().empty())
    return log::warn("{}; give servers that text as a stop string", cause);
  const int32_t end = inputs.tokenizer_files.end_token().value_or(-1);
  reject(
      "{}; end the assistant's turn with a special token{}, add the marker to data.tokenizer, "
      "or set data.chat_template to chatml",
      cause, end < 0 ? "" : " such as " + inputs.tokenizer_files.tokenizer().decode({&end, 1}));
}

std::vector<int64_t> end_of_turn_tokens(const Inputs& inputs) {
  const models::TokenizerFiles& tokenizer_files = inputs.tokenizer_files;
  const data::ChatTemplate& format = tokenizer_files.chat_template();
  std::vector<int64_t> tokens;
  for (const std::string& marker : format.stop_markers()) {
    std::optional<int64_t> token = special_token_ending(marker, tokenizer_files.tokenizer());
    if (!token && tokenizer_files.has_served_chat() && marker == format.end_marker()) {
      token = only_token_with(marker, tokenizer_files.tokenizer());
      if (!token) refuse_endless_answers(inputs);
    }
    if (token) tokens.push_back(*token);
  }
  return tokens;
}

// config.json keeps its end token, which is the one that follows a plain document.
void stop_at_end_of_turn(Inputs& inputs) {
  models::TokenizerFiles& tokenizer_files = inputs.tokenizer_files;
  std::vector<int64_t> tokens;
  try {
    tokens = end_of_turn_tokens(inputs);
  } catch (const InputError&) {
    if (tokenizer_files.has_served_chat()) throw;
    return;  // A job without chat needs no usable template.
  }
  const std::vector<int64_t> known = tokenizer_files.stop_tokens(inputs.config);
  std::erase_if(tokens, [&](int64_t token) { return std::ranges::count(known, token) > 0; });
  // Chat may also come as text or ids that were rendered beforehand.
  if (!tokenizer_files.has_served_chat()) tokens = used_in_training(std::move(tokens), inputs);
  if (!tokens.empty()) tokenizer_files.add_stop_tokens(tokens, inputs.config);
}

}  // namespace

void settle_special_tokens(Inputs& inputs) {
  stop_at_end_of_turn(inputs);
  renew_zero_embeddings(inputs);
}

}  // namespace switchyard::trainer
