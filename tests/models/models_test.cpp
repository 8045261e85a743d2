#include <torch/csrc/autograd/autograd.h>

#include "formats/safetensors.h"
#include "models/folder.h"
#include "models/inference.h"
#include "parallel/data_parallel.h"
#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using models::LanguageModel;
using nlohmann::json;

models::ModelConfig config_with(const json& changes) {
  return models::parse_model_config(models::merge_model_config(tiny_config(), changes));
}

std::unique_ptr<LanguageModel> random_model(const json& changes = json::object()) {
  auto model = std::make_unique<LanguageModel>(config_with(changes));
  models::initialize_weights(model->config(), nn::allocate_parameters(*model, at::kFloat), 1);
  return model;
}

void save(LanguageModel& model, const fs::path& folder) {
  fs::create_directories(folder);
  models::save_weights(model, whole_pieces(model), folder / "model.safetensors", at::kFloat);
  models::write_config_json(folder, model.config(), at::kFloat);
}

Tensor logits_of(const LanguageModel& model, const Tensor& ids) {
  models::BlockRunner runner(model.config());
  return model.logits(model.decode(ids, runner).x_BSD);
}

TEST(ModelConfig, ReadsBothGenerationsOfKeys) {
  EXPECT_EQ(config_with({{"num_local_experts", 4}}).num_experts, 4);
  EXPECT_EQ(config_with({{"rope_theta", 500}, {"rope_scaling", nullptr}}).rope_theta, 500);
  json file = tiny_config();
  file["rope_parameters"] = {{"rope_theta", 700.0}, {"rope_type", "default"}};
  EXPECT_EQ(models::parse_model_config(file).rope_theta, 700);
  EXPECT_EQ(
      models::parse_model_config(models::merge_model_config(file, {{"rope_theta", 9}})).rope_theta,
      9);
}

TEST(ModelConfig, RefusesByNameWhatItCannotDo) {
  const std::pair<const char*, json> cases[] = {
      {"model_type", "llama"},    {"vocab_size", 0},
      {"hidden_size", "big"},     {"num_key_value_heads", 3},
      {"head_dim", 15},           {"num_experts_per_tok", 9},
      {"eos_token_id", {1, 300}}, {"attention_bias", true},
      {"mlp_only_layers", {0}},   {"use_sliding_window", true},
      {"hidden_act", "gelu"},     {"rope_scaling", {{"rope_type", "yarn"}}}};
  for (const auto& [key, value] : cases) {
    EXPECT_THAT(rejection([&] { config_with({{key, value}}); }), HasSubstr(key));
  }
}

TEST(ModelConfig, CountsTheParametersThatTheModelHas) {
  for (const bool tied : {false, true}) {
    LanguageModel model(config_with({{"tie_word_embeddings", tied}}));
    int64_t count = 0;
    for (const auto& [name, slot] : model.named_parameters()) count += (*slot)->numel();
    EXPECT_EQ(model.config().num_parameters(), count);
  }
}

TEST(Model, ATokenSeesOnlyWhatCameBeforeInItsOwnSequence) {
  const auto model = random_model();
  const Tensor ids = at::randint(300, {3, 12}, at::kLong);
  EXPECT_TRUE(close(logits_of(*model, ids.slice(0, 1, 2).slice(1, 0, 7)),
                    logits_of(*model, ids).slice(0, 1, 2).slice(1, 0, 7), 1e-6));
}

TEST(Moe, EqualsASumOverEachTokensExperts) {
  const models::ModelConfig config = config_with(json::object());
  models::Experts experts(config);
  Tensors weights;
  for (const auto& [name, slot] : experts.named_parameters())
    slot->bind(weights.emplace_back(at::randn((*slot)->sizes())));
  const Tensor x = at::randn({9, 32});
  const auto [gate, choice] = at::rand({9, 6}).topk(2);  // Experts 6 and 7 stay idle.

  const parallel::TokenDispatcher dispatcher(8);
  const parallel::Route route = dispatcher.plan(choice.unsqueeze(0)).routes.at(0);
  const auto [tokens, rows, gates, offsets] = dispatcher.dispatch(x, gate, route)();
  const Tensor got = dispatcher.combine(experts(tokens, rows, gates, offsets), route)();

  const Tensor want = at::zeros_like(x);
  for (int64_t t = 0; t < 9; ++t) {
    for (int64_t k = 0; k < 2; ++k) {
      const auto e = choice[t][k].item<int64_t>();
      want[t] +=
          gate[t][k] * weights[2][e].mv(at::silu(weights[0][e].mv(x[t])) * weights[1][e].mv(x[t]));
    }
  }
  EXPECT_TRUE(close(got, want, 1e-5));
}

TEST(Moe, AFullExpertDropsTheLaterTokensOfEachSequence) {
  const parallel::TokenDispatcher dispatcher(4, {},
                                             {.capacity_factor = 1.0});  // Two of four tokens.
  const Tensor choice_BSK =
      at::tensor({0, 1, 0, 2, 1, 0, 0, 1, /**/ 0, 3, 2, 3, 1, 2, 3, 1}, at::kLong).view({2, 4, 2});
  const parallel::Itinerary plan = dispatcher.plan(choice_BSK);
  EXPECT_EQ(plan.dropped.item<int64_t>(), 4);
  EXPECT_TRUE(plan.routes.at(0).rows_R.equal(
      at::tensor({0, 1, 4, /**/ 0, 2, 6, 7, /**/ 1, 5, 6, /**/ 4, 5}, at::kLong)));
}

TEST(Router, TheBiasSteersTheChoiceAndNotTheGates) {
  models::Router router(config_with({{"norm_topk_prob", false}}));
  const Tensor weight = at::randn({8, 32});
  router.named_parameters()[0].slot->bind(weight);
  const Tensor x = at::randn({1, 5, 32});
  const models::Routing routing =
      router.forward(x, at::tensor({0.F, 0.F, 4.F, 0.F, 0.F, 2.F, 0.F, 0.F}));
  EXPECT_TRUE(routing.choice_TK.equal(at::tensor({2, 5}, at::kLong).expand({5, 2})));
  EXPECT_TRUE(close(routing.gate_TK,
                    at::linear(x[0], weight).softmax(1).gather(1, routing.choice_TK), 1e-5));
}

TEST(Router, CountsThatBFloat16CannotTellApartMoveTheBias) {
  const Tensor bias = at::ones({1, 2});
  models::balance_bias(bias, at::tensor({40961, 40959}, at::kLong).unsqueeze(0), 1e-3);
  EXPECT_TRUE(close(bias[0], at::tensor({0.999F, 1.001F}), 1e-7));
}

TEST(Moe, OneTraceServesEveryNumberOfRows) {
  const auto model = random_model();
  models::Block& block = *model->blocks()[0];
  for (const auto& [name, slot] : block.named_parameters()) (*slot)->set_requires_grad(true);
  models::BlockRegions regions({.shapes = compile::ShapePolicy::kStatic});
  for (const int64_t rows : {0, 1, 2, 17, 4096}) {
    const int64_t tokens = (rows + 1) / 2;
    const Tensors routed{leaf({tokens, 32}), at::arange(rows, at::kLong).div(2, "trunc"),
                         leaf({rows}), at::linspace(0, rows, 8).round().to(at::kInt)};
    for (int i = 0; i < 3; ++i) compile::mark_dynamic(routed[i], 0);
    EXPECT_TRUE(agree([&](const Tensors& in) { return regions.experts(block, in); },
                      [&](const Tensors& in) { return block.experts(in); }, routed, 1e-5,
                      {**block.named_parameters().back().slot}))
        << rows;
  }
  EXPECT_EQ(regions.reports().at(0).traces, 1);
  EXPECT_EQ(regions.reports().at(0).fallbacks, 0);
}

// L = sum over sequences of E * sum_e f_e P_e. With f held constant, the gradient at token t's
// logit j is (E / S) p_tj (f_j - sum_e f_e p_te). Worked out here in scalars.
TEST(Router, AuxiliaryLossAndItsGradientMatchTheClosedForm) {
  constexpr int64_t kSequences = 3, kPositions = 7, kExperts = 8;
  models::Router router(config_with(json::object()));
  const Tensor weight = (at::randn({kExperts, 32}) * 0.3).requires_grad_();
  router.named_parameters()[0].slot->bind(weight);
  const Tensor x = at::randn({kSequences, kPositions, 32});
  const models::Routing routing = router.forward(x);

  const Tensor p = at::linear(x, weight.detach()).to(at::kDouble).softmax(-1);
  const Tensor logit_grad = at::zeros_like(p);
  double loss = 0;
  for (int64_t b = 0; b < kSequences; ++b) {
    std::vector<double> f(kExperts);
    for (int64_t t = 0; t < kPositions; ++t) {
      const Tensor ranked = p[b][t].argsort(int64_t{0}, /*descending=*/true);
      for (int64_t k = 0; k < 2; ++k) f[ranked[k].item<int64_t>()] += 1.0 / kPositions;
    }
    for (int64_t t = 0; t < kPositions; ++t) {
      double mixed = 0;
      for (int64_t e = 0; e < kExperts; ++e) mixed += f[e] * p[b][t][e].item<double>();
      loss += kExperts * mixed / kPositions;
      for (int64_t j = 0; j < kExperts; ++j)
        logit_grad[b][t][j] = p[b][t][j] * kExperts / kPositions * (f[j] - mixed);
    }
  }
  EXPECT_NEAR(routing.aux_loss.item<double>(), loss, 1e-5);
  EXPECT_TRUE(close(torch::autograd::grad({routing.aux_loss}, {weight})[0],
                    logit_grad.flatten(0, 1).t().mm(x.flatten(0, 1).to(at::kDouble)).to(at::kFloat),
                    1e-5));
  EXPECT_EQ(routing.load_E.sum().item<int64_t>(), kSequences * kPositions * 2);
}

TEST(Folder, ASavedModelLoadsTheSameWholeOrSharded) {
  const Scratch scratch;
  const auto model = random_model({{"tie_word_embeddings", true}});
  save(*model, scratch / "m");
  const Tensor ids = at::randint(300, {2, 8}, at::kLong);
  EXPECT_TRUE(
      logits_of(models::LoadedModel(scratch / "m", "m").model, ids).equal(logits_of(*model, ids)));

  std::map<std::string, Tensor> shards[2];
  Json index;
  size_t count = 0;
  for (const auto& [name, tensor] : formats::read_safetensors(scratch / "m/model.safetensors")) {
    index["weight_map"][name] = fmt::format("{}.safetensors", ++count % 2);
    shards[count % 2][name] = tensor;
  }
  EXPECT_TRUE(index["weight_map"].contains("model.layers.1.mlp.experts.7.down_proj.weight"));
  for (int i = 0; i < 2; ++i)
    formats::write_safetensors(scratch / fmt::format("m/{}.safetensors", i), shards[i]);
  write_json(scratch / "m/model.safetensors.index.json", index);
  fs::remove(scratch / "m/model.safetensors");
  EXPECT_TRUE(
      logits_of(models::LoadedModel(scratch / "m", "m").model, ids).equal(logits_of(*model, ids)));
}

TEST(Folder, WeightsThatDoNotFitAreNamed) {
  const Scratch scratch;
  save(*random_model(), scratch / "m");
  const auto open_as = [&](const json& changes) {
    return rejection([&] { models::WeightFiles(scratch / "m", config_with(changes)); });
  };
  EXPECT_THAT(open_as({{"num_hidden_layers", 3}}), HasSubstr("lacks the tensor model.layers.2."));
  EXPECT_THAT(open_as({{"num_hidden_layers", 1}}), HasSubstr("has the tensor model.layers.1."));
  EXPECT_THAT(open_as({{"vocab_size", 301}}), HasSubstr("embed_tokens.weight has shape [300, 32]"));
  fs::remove(scratch / "m/model.safetensors");
  EXPECT_THAT(open_as(json::object()), HasSubstr("holds no weights"));
  scratch.write("m/model.safetensors.index.json",
                R"({"weight_map": {"w": "../other.safetensors"}})");
  EXPECT_THAT(open_as(json::object()), HasSubstr("not a file of its own folder"));
}

TEST(Folder, ATiedHeadMayBeRepeatedButMustNotDiffer) {
  const Scratch scratch;
  save(*random_model(), scratch / "m");
  const auto open_tied = [&] {
    return rejection(
        [&] { models::WeightFiles(scratch / "m", config_with({{"tie_word_embeddings", true}})); });
  };
  EXPECT_THAT(open_tied(), HasSubstr("an lm_head.weight of its own"));
  auto tensors = formats::read_safetensors(scratch / "m/model.safetensors");
  tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
  formats::write_safetensors(scratch / "copy", tensors);
  fs::rename(scratch / "copy", scratch / "m/model.safetensors");
  EXPECT_EQ(open_tied(), "(accepted)");
}

TEST(Generate, IsGreedyAtTemperatureZeroAndStopsAtAnEndToken) {
  const auto model = random_model();
  std::vector<int32_t> ids{5, 6};
  const std::vector<int32_t> continuation = models::generate(*model, ids, {.max_new_tokens = 40});
  ASSERT_EQ(continuation.size(), 40);  // Longer than the model's context.
  ids.insert(ids.end(), continuation.begin(), continuation.begin() + 10);
  const Tensor all = at::tensor(ids, at::kLong);
  EXPECT_TRUE(
      logits_of(*model, all.unsqueeze(0))[0].argmax(1).slice(0, 1, -1).equal(all.slice(0, 2)));
  EXPECT_TRUE(
      models::generate(*random_model({{"eos_token_id", continuation[0]}}), {5, 6}, {}).empty());

  const auto sample = [&](int64_t seed) { return models::generate(*model, {5}, {8, 1.0, seed}); };
  EXPECT_EQ(sample(1), sample(1));
  EXPECT_NE(sample(1), sample(2));
}

}  // namespace
}  // namespace switchyard::test
