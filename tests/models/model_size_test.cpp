#include "models/model_size.h"

#include "tests/families.h"

namespace switchyard::test {
namespace {

// The multiply-adds of a token in the tiny Mixtral, which has two layers and a window of 5.
class CountedFlops : public ::testing::Test {
 protected:
  static constexpr double kNorm = 32;
  static constexpr double kProjections = 2 * 32 * 8 * (4 + 2);
  static constexpr double kPerKey = 4 * (8 + 8);
  static constexpr double kRouter = 4 * 32;
  static constexpr double kExperts = 2 * 3 * 32 * 64;
  static constexpr double kBlock = 2 * kNorm + kProjections + kRouter + kExperts;
  static constexpr double kHead = 300 * 32;

  double training_only(const std::string& part) const {
    const auto freezes = [&](const std::string& name) { return !name.starts_with(part); };
    return models::FlopCounter(config, freezes).count(one_token);
  }

  models::ModelConfig config = models::parse_model_config(tiny_family("mixtral"));
  models::TokenCounts one_token{at::ones({1}, at::kDouble), 1};
};

TEST_F(CountedFlops, AWholeSequenceSeesHalfItsKeysOrItsWindow) {
  const double weights = 2 * kBlock + kNorm + kHead;
  EXPECT_EQ(16 * config.flops_per_token(16),
            6 * (16 * weights + 2 * kPerKey * (1 + 2 + 3 + 4 + 12 * 5)));
  config.tie_embeddings = true;
  for (models::LayerConfig& layer : config.layers) layer.window = 0;
  EXPECT_EQ(config.flops_per_token(16), 6 * (weights + 2 * kPerKey * 8.5));
}

TEST_F(CountedFlops, DocumentsLabelsAndDroppedRowsCountForWhatTheyNeed) {
  // Documents of 3 and of 7 tokens.
  const models::TokenCounts tokens{at::tensor(std::vector<double>{2, 2, 2, 1, 1, 1, 1, 0}), 4};
  const double all = 6 * (10 * 2 * kBlock + 2 * kPerKey * (6 + 25) + 4 * (kNorm + kHead));
  EXPECT_EQ(models::FlopCounter(config).count(tokens), all);
  EXPECT_EQ(models::FlopCounter(config).count(tokens, 0.25), all - 6 * 10 * 2 * kExperts / 4);
}

TEST_F(CountedFlops, TheBackwardPassEndsAtTheFirstTrainedWeight) {
  const double forward = 2 * (2 * (kBlock + kPerKey) + kNorm + kHead);
  EXPECT_EQ(training_only("lm_head"), forward + 2 * kHead);
  EXPECT_EQ(training_only("model.layers.1.mlp.experts"), forward + 2 * (kExperts + kNorm + kHead));
  EXPECT_EQ(training_only("model.layers.1."),
            forward + 4 * (kBlock + kPerKey) - 2 * kNorm + 2 * (kNorm + kHead));
  EXPECT_EQ(training_only("model.embed_tokens"), 2 * forward + 2 * 2 * kPerKey);
}

}  // namespace
}  // namespace switchyard::test
