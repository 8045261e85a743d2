// Attention and positions that start again with each document, and padding after the last.
#include <torch/csrc/autograd/autograd.h>

#include "kernels/attention.h"
#include "tests/families.h"
#include "tests/gpu/gpu_fixture.h"
#include "tests/kernels/variety.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

using enum Training::Where;
using torch::autograd::grad;
using GpuDocuments = OnGpu;

void expect_attention_like_a_mask(at::Device device, at::ScalarType type, double tolerance) {
  for (const auto& [queries, keys] : {std::pair(1, 2), {9, 9}, {7, 21}, {150, 300}}) {
    for (const double chance : {0.0, 0.03, 0.3, 1.0}) {
      SCOPED_TRACE(fmt::format("{} of {}, chance {}", queries, keys, chance));
      const Tensor positions = random_positions(3, keys, chance);
      Tensors host;
      Tensors there;
      for (const auto& [heads, length] : {std::pair(4, queries), {2, keys}, {2, keys}}) {
        const Tensor x = at::randn({3, length, heads, 16}).to(type).transpose(1, 2);
        host.push_back(x.to(at::kFloat).detach().requires_grad_());
        there.push_back(x.to(device).detach().requires_grad_());
      }
      const Tensor upstream = at::randn(host[0].sizes()).to(type);
      Tensors got{kernels::causal_attention(there[0], there[1], there[2], {positions})};
      Tensors want{kernels::reference::causal_attention(host[0], host[1], host[2], {positions})};
      std::ranges::copy(grad({got[0]}, there, {upstream.to(device)}), std::back_inserter(got));
      std::ranges::copy(grad({want[0]}, host, {upstream.to(at::kFloat)}), std::back_inserter(want));
      for (size_t i = 0; i < got.size(); ++i)
        EXPECT_TRUE(close(got[i], want[i].to(type), tolerance)) << i;
    }
  }
}

// Three steps on the same global batches everywhere. No layout here splits the batch.
void expect_steps_like_one_process(const Flags& flags, at::Device device, double tolerance) {
  Training alone(kAlone, {"--moe.load_balance_coeff=0.01"});
  Training here(kOnAllRanks,
                layout("--moe.load_balance_coeff=0.01 " + fmt::to_string(fmt::join(flags, " "))),
                device);
  const auto& training = alone.inputs.job.training;
  at::manual_seed(3);
  for (int step = 0; step < 3; ++step) {
    const Tensor ids =
        at::randint(200, {2, training.global_batch_size, training.seq_len}, at::kLong);
    const Tensor positions = random_positions(ids.size(1), ids.size(2), 0.1 * step);
    const Tensor is_token =
        at::arange(ids.size(2)) < at::randint(1, ids.size(2) + 1, {ids.size(1), 1}, at::kLong);
    const auto take_step = [&](Training& one) {
      const Tensor there = ids.to(one.inputs.device);
      trainer::Microbatches batches;
      for (int64_t row = 0, size = one.inputs.microbatch_size; row < ids.size(1); row += size) {
        batches.push_back({there[0].narrow(0, row, size), there[1].narrow(0, row, size),
                           positions.narrow(0, row, size),
                           is_token.narrow(0, row, size).to(there.device())});
      }
      return one.trainer.step(batches);
    };
    const trainer::StepStats want = take_step(alone);
    const trainer::StepStats got = take_step(here);
    EXPECT_NEAR(got.loss / want.loss, 1, tolerance);
    if (here.inputs.compute_dtype == at::kFloat) {  // Rounding changes some choices.
      EXPECT_NEAR(got.aux_loss / want.aux_loss, 1, tolerance);
    }
    EXPECT_TRUE(
        got.load_LE.sum(1).eq(is_token.sum() * alone.inputs.config.top_k).all().item<bool>());
    EXPECT_NEAR(got.grad_norm / want.grad_norm, 1, 10 * tolerance);
  }
  expect_one_trace_per_region(here.trainer);
}

TEST(Documents, AttentionMatchesAnExplicitMask) {
  expect_attention_like_a_mask(at::kCPU, at::kFloat, 2e-6);
}

TEST(Documents, PackedOnesGiveWhatEachGivesAlone) {
  const Tensor ids = at::randint(200, {1, 90}, at::kLong);
  for (const std::string& family : kFamilies) {
    SCOPED_TRACE(family);
    const auto model = models::build_model(models::parse_model_config(tiny_family(family)));
    models::initialize_weights(model->config(), nn::allocate_parameters(*model, at::kFloat), 1);
    models::BlockRunner runner(model->config());
    Tensors positions;
    Tensors alone;
    for (const Tensor& document : ids.split_with_sizes({7, 1, 2, 67, 13}, 1)) {
      positions.push_back(at::arange(document.size(1)).unsqueeze(0));
      alone.push_back(model->decode(document, runner).x_BSD);
    }
    EXPECT_TRUE(
        close(model->decode(ids, runner, at::cat(positions, 1)).x_BSD, at::cat(alone, 1), 2e-6));
    EXPECT_FALSE(close(model->decode(ids, runner).x_BSD, at::cat(alone, 1), 1e-2));
  }
}

TEST(Documents, PaddingChangesNeitherTheBalancingLossNorTheLoadNorTheGradients) {
  const Tensor ids = at::randint(200, {2, 2, 24}, at::kLong);
  const auto step_on = [&](int64_t length) {
    Training training(kAlone,
                      layout(fmt::format("--moe.aux_loss_coeff=1 --moe.capacity_factor=4 "
                                         "--training.global_batch_size=2 --training.seq_len={}",
                                         length)));
    const Tensor is_token = (at::arange(length) < 6).expand({2, length});
    const Tensor own = ids.narrow(2, 0, length);
    const trainer::StepStats stats =
        training.trainer.step({{own[0] * is_token,
                                own[1].masked_fill(~is_token, data::kIgnoredLabel),
                                {},
                                length > 6 ? is_token : Tensor()}});
    return std::pair(stats, training.gradients());
  };
  const auto [want, want_gradients] = step_on(6);
  const auto [got, got_gradients] = step_on(24);
  EXPECT_NEAR(got.aux_loss / want.aux_loss, 1, 1e-6);
  EXPECT_TRUE(got.load_LE.equal(want.load_LE));
  EXPECT_EQ(got.dropped, 0);
  expect_close(got_gradients, want_gradients, 1e-5);
}

TEST(Documents, TheirNumberCausesNoRecompileInAnyCheckpointingMode) {
  for (const char* mode : {"none", "selective", "full"}) {
    SCOPED_TRACE(mode);
    expect_steps_like_one_process({fmt::format("--activation_checkpoint.mode={}", mode)}, at::kCPU,
                                  1e-6);
  }
}

TEST(Layouts, IsolatedDocumentsMatchOneProcess) {
  if (world().size() != 2) GTEST_SKIP() << "none on this many ranks";
  for (const char* words : {"context=2 expert=2", "tensor=2", "pipeline=2"}) {
    SCOPED_TRACE(words);
    expect_steps_like_one_process({words}, at::kCPU, 1e-6);
  }
}

// The bounds are those for whole sequences.
TEST_P(GpuDocuments, AttentionMatchesAnExplicitMask) {
  expect_attention_like_a_mask(gpu(), at::kFloat, 1e-5);
  expect_attention_like_a_mask(gpu(), at::kBFloat16, 3 * 0x1p-7);
}

TEST_P(GpuDocuments, StepsMatchTheCpuAndAttentionNeverWaits) {
  expect_steps_like_one_process({"--training.mixed_precision_param=float32"}, gpu(), 1e-5);
  expect_steps_like_one_process({"--activation_checkpoint.mode=full"}, gpu(), 5e-3);
  const Tensor x = up(at::randn({2, 2, 40, 16}, at::kBFloat16)).requires_grad_();
  const Tensor positions = random_positions(2, 40, 0.2);
  EXPECT_EQ(
      count_syncs(
          gpu(),
          [&] { grad({kernels::causal_attention(x, x, x, {positions})}, {x}, {x.detach()}); }),
      0);
}

RUN_ON_GPUS(GpuDocuments);

}  // namespace
}  // namespace switchyard::test
