// What the recomputation of a whole block repeats.
#include "models/language_model.h"
#include "models/loaded_model.h"
#include "tests/compile/compare.h"
#include "tests/families.h"
#include "tests/operator_calls.h"
#include "tests/parallel/deferred.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

// The first block of a tiny model, on three sequences of four tokens.
struct OneBlock {
  OneBlock(const models::ModelConfig& config, bool compiled, parallel::DispatchLimits limits = {})
      : model(models::build_model(config)), runner(config) {
    models::initialize_weights(config, nn::allocate_parameters(*model, at::kFloat), 1);
    for (const auto& [name, slot] : model->block_parameters(0)) {
      if (!slot->is_state()) weights.push_back((*slot)->requires_grad_());
      if (name.ends_with("down_proj.weight")) down_weights.push_back(**slot);
    }
    runner.regions = models::BlockRegions({.enable = compiled});
    runner.dispatcher = parallel::TokenDispatcher(config.num_experts, {}, limits);
  }

  Tensors pass(bool recomputes) {
    runner.recompute_every = recomputes ? 1 : 0;
    const models::Rope rope(model->config(), at::arange(4));
    const auto forward = [&](const Tensors& in) {
      return Tensors{model->blocks()[0]->forward(in[0], {rope}, runner).x_BSD};
    };
    return outputs_and_gradients(forward, {x_BSD}, weights);
  }

  void expect_the_same_bits() {
    const Tensors want = pass(false);
    const Tensors got = pass(true);
    for (size_t i = 0; i < want.size(); ++i) EXPECT_TRUE(got.at(i).equal(want[i])) << i;
  }

  // One is the forward's, and one gives the gradient of the projection's input.
  int matmuls_with_down_weights() {
    const auto is_down_weight = [&](const c10::IValue& x) {
      return x.isTensor() && x.toTensor().defined() &&
             std::ranges::any_of(down_weights, std::bind_front(&Tensor::is_alias_of, x.toTensor()));
    };
    return count_calls(
        [&](const at::RecordFunction& call) {
          return std::string_view(call.name()).starts_with("switchyard::") &&
                 std::ranges::any_of(call.inputs(), is_down_weight);
        },
        [&] { pass(true); });
  }

  std::unique_ptr<models::LanguageModel> model;
  models::BlockRunner runner;
  Tensors weights;
  Tensors down_weights;
  Tensor x_BSD = leaf({3, 4, 32});
};

models::ModelConfig with_experts_first(const std::string& family) {
  nlohmann::json config = tiny_family(family);
  if (config.contains("first_k_dense_replace")) config["first_k_dense_replace"] = 0;
  return models::parse_model_config(config);
}

TEST(BlockRecomputation, LeavesOutTheDownProjectionsAndChangesNoBit) {
  const WithoutKernels quickly;
  const std::tuple<const char*, int64_t, int> cases[] = {
      {"qwen3", 1, 2},      {"qwen3_moe", 1, 2},       {"qwen3_moe", 3, 3 * 2},
      {"granitemoe", 1, 2}, {"deepseek_v3", 1, 2 + 2},  // Shared experts too.
      {"gpt_oss", 1, 3}};  // With a bias, the gate's gradient needs the result.
  for (const auto& [family, chunks, matmuls] : cases) {
    SCOPED_TRACE(fmt::format("{} in {} chunks", family, chunks));
    OneBlock(with_experts_first(family), false, {.chunks = chunks}).expect_the_same_bits();
    OneBlock compiled(with_experts_first(family), true, {.chunks = chunks});
    compiled.expect_the_same_bits();
    EXPECT_EQ(compiled.matmuls_with_down_weights(), matmuls);
  }
}

TEST(BlockRecomputation, ANormAfterTheExpertsNeedsThemUnlessRoundsHaveKeptTheResult) {
  const WithoutKernels quickly;
  for (const bool has_norm : {false, true}) {
    models::ModelConfig config = with_experts_first("qwen3_moe");
    config.layers[0].norms.mlp_output = has_norm ? "output_norm" : "";
    OneBlock at_once(config, true);
    at_once.expect_the_same_bits();
    EXPECT_EQ(at_once.matmuls_with_down_weights(), has_norm ? 3 : 2);
    OneBlock in_two_rounds(config, true, {.max_rows = 12});
    in_two_rounds.expect_the_same_bits();
    EXPECT_EQ(in_two_rounds.matmuls_with_down_weights(), 2 * 2);
  }
}

TEST(BlockRecomputation, RunsNoHookAgain) {
  const WithoutKernels quickly;
  OneBlock block(with_experts_first("qwen3_moe"), true, {.chunks = 2});
  int calls = 0;
  block.model->blocks()[0]->experts()->add_hook([&](at::TensorList, const Tensor&) { ++calls; });
  block.expect_the_same_bits();
  EXPECT_EQ(calls, 2 * 2) << "for each chunk of both passes";
}

TEST(BlockRecomputation, RepeatsTheDispatchAndNotTheCombining) {
  const DeferredDevice deferred;
  const auto exchanges = [&](const std::string& mode) {
    Training training(Training::kLoopedBack,
                      layout("chunks=2 --compile.enable=false --training.seq_len=4 "
                             "--training.mixed_precision_param=float32 "
                             "--training.global_batch_size=1 --activation_checkpoint.mode=" +
                             mode),
                      deferred.device);
    return count_calls("all-to-all", [&] { training.trainer.step(); });
  };
  EXPECT_EQ(exchanges("full") - exchanges("none"), 2 * 2 * 2)
      << "the tokens and their gates, for two chunks of two layers";
}

}  // namespace
}  // namespace switchyard::test
