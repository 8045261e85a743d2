#include "models/inference.h"

#include "base/text.h"
#include "base/text_stream.h"
#include "models/hf/folder.h"
#include "tests/families.h"

namespace switchyard::test {
namespace {

using models::LanguageModel;
using nlohmann::json;

std::unique_ptr<LanguageModel> random_model_of(const json& config) {
  auto model = models::build_model(models::parse_model_config(config));
  models::initialize_weights(model->config(), nn::allocate_parameters(*model, at::kFloat), 1);
  return model;
}

Tensor decode(const LanguageModel& model, const Tensor& ids_BS) {
  models::BlockRunner runner(model.config());
  return model.decode(ids_BS, runner).x_BSD;
}

TEST(KvCache, EveryFamilyDecodesInPiecesAsItDoesAtOnce) {
  const Tensor ids = at::randint(300, {2, 30}, at::kLong);
  for (const std::string& family : kFamilies) {
    const auto model = random_model_of(tiny_family(family));
    models::KvCache cache(model->config());
    Tensors parts;
    for (const Tensor& part : ids.split_with_sizes({1, 1, 7, 1, 1, 1, 1, 1, 1, 12, 2, 1}, 1))
      parts.push_back(model->extend(part, cache));
    EXPECT_TRUE(close(at::cat(parts, 1), decode(*model, ids), 1e-5)) << family;
  }
}

TEST(KvCache, ASlidingLayerKeepsOnlyItsWindow) {
  models::History history;
  Tensor seen;
  for (int64_t i = 0; i < 100; ++i) seen = history.append(at::full({1, 1}, i, at::kLong), 8);
  EXPECT_TRUE(seen[0].equal(at::arange(92, 100)));
  EXPECT_LE(seen.storage().nbytes(), 10 * sizeof(int64_t));
}

TEST(ScoreSum, ScoresInChunksWhatAllLogitsAtOnceWould) {
  json config = tiny_config();
  config["vocab_size"] = 1 << 18;  // A chunk is then 64 tokens.
  const auto model = random_model_of(config);
  const Tensor x_BSD = at::randn({2, 45, 32});
  const Tensor other_BSD = x_BSD + at::randn_like(x_BSD);
  const Tensor labels_BS = at::randint(1 << 18, {2, 45}, at::kLong);
  labels_BS.slice(1, 0, 5).fill_(data::kIgnoredLabel);
  models::ScoreSum sum;
  sum.add(labels_BS, {model.get(), x_BSD}, {model.get(), other_BSD});

  const at::NoGradGuard no_grad;
  const auto of = [&](const Tensor& x) {
    return model->logits(x.slice(1, 5)).flatten(0, 1).log_softmax(1);
  };
  const Tensor log_q_TV = of(x_BSD);
  const models::Score score = sum.mean();
  EXPECT_EQ(score.tokens, 80);
  EXPECT_NEAR(score.loss, at::nll_loss(log_q_TV, labels_BS.slice(1, 5).flatten()).item<double>(),
              1e-5);
  EXPECT_NEAR(score.kl.value_or(0),
              at::kl_div(log_q_TV, of(other_BSD), at::Reduction::Sum, true).item<double>() / 80,
              1e-5);

  const c10::InferenceMode inference;
  models::ScoreSum unrecorded;
  unrecorded.add(labels_BS, {model.get(), x_BSD});
  EXPECT_NEAR(unrecorded.mean().loss, score.loss, 1e-5);
}

TEST(Generate, IsGreedyAtTemperatureZeroAndStopsAtAnEndToken) {
  json config = tiny_config();
  const auto model = random_model_of(config);
  std::vector<int32_t> ids{5, 6};
  const std::vector<int32_t> continuation = models::generate(*model, ids, {.max_new_tokens = 40});
  ASSERT_EQ(continuation.size(), 40);  // Longer than the model's context.
  ids.insert(ids.end(), continuation.begin(), continuation.begin() + 10);
  const Tensor all = at::tensor(ids, at::kLong);
  const Tensor likeliest = model->logits(decode(*model, all.unsqueeze(0)))[0].argmax(1);
  EXPECT_TRUE(likeliest.slice(0, 1, -1).equal(all.slice(0, 2)));

  EXPECT_THAT(models::generate(*model, {5, 6}, {}, [](int32_t) { return false; }),
              ElementsAre(continuation[0]));
  EXPECT_TRUE(models::generate(*model, {5, 6}, {.end_tokens = {continuation[0]}}).empty());
  config["eos_token_id"] = continuation[0];
  EXPECT_TRUE(models::generate(*random_model_of(config), {5, 6}, {}).empty());

  const auto sample = [&](int64_t seed) { return models::generate(*model, {5}, {8, 1.0, seed}); };
  EXPECT_EQ(sample(1), sample(1));
  EXPECT_NE(sample(1), sample(2));
}

TEST(Generate, TakesAModelThatWasTrainedWithDropout) {
  const Scratch scratch;
  json config = tiny_config();
  config["attention_dropout"] = 0.1;
  scratch.write("config.json", config.dump());
  EXPECT_EQ(models::read_model_config(scratch / "", "--model").json["attention_dropout"], 0.1);
}

TEST(Generate, AChatEndsWhereItsLastAnswerWould) {
  const data::ChatTemplate harmony(
      "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
      "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
      "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
      json::object(), "the template");
  EXPECT_EQ(harmony.end_marker(), "<|return|>");
}

TEST(Sampling, TemperatureComesFirstThenTopKThenTopP) {
  const auto expect = [](const models::Sampling& sampling, const std::vector<double>& weights) {
    const Tensor want = at::tensor(weights);
    const Tensor logits = at::tensor(std::vector{1.0, 4.0, 2.0, 3.0}).log();
    EXPECT_TRUE(close(models::probabilities(logits, sampling), want / want.sum(), 1e-12));
  };
  expect({.temperature = 0.5}, {1, 16, 4, 9});
  expect({.temperature = 1, .top_k = 3}, {0, 4, 2, 3});
  expect({.temperature = 1, .top_p = 0.75}, {0, 4, 2, 3});
  expect({.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4, 0, 3});
  expect({.temperature = 0.5, .top_p = 0.5}, {0, 1, 0, 0});
  expect({.temperature = 1e-300, .top_k = 9, .top_p = 1e-9}, {0, 1, 0, 0});
}

TEST(Sampling, DrawsFollowTheProbabilitiesAndNeverAnExcludedToken) {
  constexpr int64_t kDraws = 3000;
  models::Sampler sample({.temperature = 1, .top_k = 3});
  const Tensor logits = at::tensor(std::vector{1.0F, 4.0F, 2.0F, 3.0F, 0.5F}).log();
  std::vector<double> shares(5);
  for (int64_t i = 0; i < kDraws; ++i) shares.at(sample(logits)) += 1.0 / kDraws;
  const auto near = [](double share) { return ::testing::DoubleNear(share, 0.04); };  // 4 sigma.
  EXPECT_THAT(shares, ElementsAre(0, near(4.0 / 9), near(2.0 / 9), near(3.0 / 9), 0));
  EXPECT_THROW(sample(logits * NAN), c10::Error);
}

TEST(Sampling, AGenerationConfigIsCheckedAndWhatItCannotGetIsNamed) {
  const models::GenerationConfig file(
      json::parse(R"({"eos_token_id": [2, 7], "do_sample": true, "top_p": 0.9, "num_beams": 1,
                      "repetition_penalty": 1.1})"),
      8);
  EXPECT_THAT(file.end_tokens, ElementsAre(2, 7));
  EXPECT_EQ(file.sampling_flags, "--temperature 1 --top-k 50 --top-p 0.9");
  EXPECT_THAT(file.unsupported, ElementsAre("repetition_penalty = 1.1"));
  EXPECT_THAT(rejection([] { models::GenerationConfig({{"eos_token_id", 8}}, 8); }),
              HasSubstr("eos_token_id = 8"));
}

TEST(TextStream, HoweverBytesAreCutItGivesTheTextBeforeTheStop) {
  const std::string text = "a\xff<e 你好\xe4\xbd 🙂<<en";
  for (const std::string& bytes : {text, text + "<end> more"}) {
    for (size_t size = 1; size <= bytes.size(); ++size) {
      TextStream stream("<end>");
      std::string shown;
      for (size_t at = 0; at < bytes.size(); at += size) {
        shown += stream.add(bytes.substr(at, size));
        ASSERT_EQ(find_invalid_utf8(shown), std::string::npos);
      }
      EXPECT_EQ(shown + stream.finish(), repair_utf8(text)) << size;
      EXPECT_EQ(stream.has_stopped(), bytes != text);
    }
  }
}

}  // namespace
}  // namespace switchyard::test
