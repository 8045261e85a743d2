#include <torch/csrc/autograd/autograd.h>

#include "formats/safetensors.h"
#include "models/loaded_model.h"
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
  auto model = models::build_model(config_with(changes));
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
  const Tensor got =
      dispatcher.combine(experts.run(dispatcher.dispatch(x, gate, route)()), route)();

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
  const parallel::DispatchPlan plan = dispatcher.plan(choice_BSK);
  EXPECT_EQ(plan.dropped.item<int64_t>(), 4);
  EXPECT_TRUE(plan.routes.at(0).received.rows_R.equal(
      at::tensor({0, 1, 4, /**/ 0, 2, 6, 7, /**/ 1, 5, 6, /**/ 4, 5}, at::kLong)));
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
    const auto dispatched = compile::from_tensors<parallel::Dispatched>;
    EXPECT_TRUE(agree(
        [&](const Tensors& in) {
          return Tensors{regions.experts(*block.experts(), dispatched(in))};
        },
        [&](const Tensors& in) { return Tensors{block.experts()->run(dispatched(in))}; }, routed,
        1e-5, {**block.named_parameters().back().slot}))
        << rows;
  }
  EXPECT_EQ(regions.reports().at(0).traces, 1);
  EXPECT_EQ(regions.reports().at(0).fallbacks, 0);
}

TEST(Folder, ASavedModelLoadsTheSameWholeOrSharded) {
  const Scratch scratch;
  const auto model = random_model({{"tie_word_embeddings", true}});
  save(*model, scratch / "m");
  const Tensor ids = at::randint(300, {2, 8}, at::kLong);
  EXPECT_TRUE(
      logits_of(*models::LoadedModel(scratch / "m", "m").model, ids).equal(logits_of(*model, ids)));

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
      logits_of(*models::LoadedModel(scratch / "m", "m").model, ids).equal(logits_of(*model, ids)));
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

}  // namespace
}  // namespace switchyard::test
