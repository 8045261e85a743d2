// The delta rule, the convolution before it, and sparse attention, against their references.
#include <torch/csrc/autograd/autograd.h>

#include "kernels/loss.h"
#include "kernels/recurrent/causal_conv.h"
#include "kernels/recurrent/delta_rule.h"
#include "kernels/sparse_attention.h"
#include "tests/gpu/gpu_fixture.h"
#include "tests/kernels/variety.h"

namespace switchyard::test {
namespace {

using GpuMixers = OnGpu;
using Mixing = std::function<Tensor(const Tensors&)>;

// Where an operator runs. The reference always has the same values on a CPU, in float32.
struct Setting {
  at::Device device;
  at::ScalarType dtype;
  double tolerance;
};

// The first `narrow` inputs get the setting's dtype.
void expect_like(const Mixing& fast, const Mixing& plain, const Tensors& inputs, size_t narrow,
                 const Setting& setting) {
  Tensors host;
  Tensors there;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor x = inputs[i].to(i < narrow ? setting.dtype : at::kFloat);
    host.push_back(x.to(at::kFloat).detach().requires_grad_());
    there.push_back(x.to(setting.device).detach().requires_grad_());
  }
  poison_free_memory();
  Tensors got{fast(there)};
  Tensors want{plain(host)};
  const Tensor upstream = at::randn(want[0].sizes()).to(got[0].scalar_type());
  std::ranges::copy(torch::autograd::grad({got[0]}, there, {upstream.to(setting.device)}),
                    std::back_inserter(got));
  std::ranges::copy(torch::autograd::grad({want[0]}, host, {upstream.to(at::kFloat)}),
                    std::back_inserter(want));
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(close(got[i].cpu().to(at::kFloat), want[i], setting.tolerance)) << i;
}

// Some heads forget at once and some never, and the keys are so alike that a chunk's triangular
// system is far from the identity.
Tensors delta_rule_inputs(int64_t length) {
  const auto unit = [](const Tensor& x) { return x / x.norm(2, -1, true); };
  const Tensor rates_H = at::tensor({0.0F, 0.01F, 0.1F, 1.0F, 10.0F, 60.0F});
  return {unit(at::randn({2, length, 2, 20})), unit(at::randn({2, length, 2, 20}) + 2),
          at::randn({2, length, 6, 37}), -at::rand({2, length, 6}) * rates_H,
          at::rand({2, length, 6})};
}

void expect_the_delta_rule(const Setting& setting) {
  for (const auto& [length, chance] :
       {std::pair(1, 0.0), {64, 0.0}, {65, 1.0}, {150, 0.0}, {150, 0.02}}) {
    SCOPED_TRACE(fmt::format("{} positions, chance {}", length, chance));
    const Tensor positions = chance > 0 ? random_positions(2, length, chance) : Tensor();
    const Tensor first = at::randn({2, 6, 20, 37});
    Tensors states;
    const auto with = [&](const auto& rule) {
      return [&](const Tensors& in) {
        const auto [y, state] =
            rule({in[0], in[1], in[2], in[3], in[4], positions, first.to(in[0].device())});
        states.push_back(state.cpu());
        return y;
      };
    };
    expect_like(with(kernels::gated_delta_rule), with(kernels::reference::gated_delta_rule),
                delta_rule_inputs(length), 3, setting);
    EXPECT_TRUE(close(states[0], states[1], setting.tolerance));
  }
}

void expect_the_convolution(const Setting& setting) {
  for (const auto& [length, taps, chance] :
       {std::tuple(1, 4, 0.0), {3, 8, 0.0}, {9, 1, 0.3}, {131, 4, 0.0}, {131, 4, 0.2}}) {
    SCOPED_TRACE(fmt::format("{} positions, {} taps, chance {}", length, taps, chance));
    const Tensor positions = chance > 0 ? random_positions(2, length, chance) : Tensor();
    const auto with = [&](const auto& convolve) {
      return [&](const Tensors& in) { return convolve(in[0].slice(2, 3, 40), in[1], positions); };
    };
    expect_like(with(kernels::causal_conv_silu), with(kernels::reference::causal_conv_silu),
                {at::randn({2, length, 45}), at::randn({37, taps})}, 2, setting);
  }
}

Tensor select_at_random(int64_t queries, int64_t keys, int64_t count, at::Device device) {
  const Tensor last = at::arange(keys - queries, keys).unsqueeze(0).to(device);
  return kernels::select_keys(at::randn({2, queries, 3, 8}).to(device),
                              at::randn({2, keys, 8}).to(device),
                              at::randn({2, queries, 3}).to(device), last * 0, last, count);
}

void expect_sparse_attention(const Setting& setting) {
  for (const auto& [queries, keys] : {std::pair(1, 9), {9, 9}, {530, 600}}) {
    const Tensor chosen = select_at_random(queries, keys, 7, setting.device);
    const auto with = [&](const auto& attend) {
      return [&](const Tensors& in) {
        return attend(in[0], in[1], in[2], chosen.to(in[0].device()), 0.3);
      };
    };
    expect_like(
        with(kernels::sparse_attention), with(kernels::reference::sparse_attention),
        {at::randn({2, 4, queries, 12}), at::randn({2, 2, keys, 12}), at::randn({2, 2, keys, 8})},
        3, setting);
  }
}

void expect_a_capped_head(const Setting& setting) {
  constexpr double kCap = 2;
  const Tensor ids = at::randint(50, {21}, at::kLong);
  const Tensors inputs{at::randn({21, 16}), at::randn({50, 16}) / 2};
  expect_like(
      [&](const Tensors& in) {
        return kernels::head_loss(in[0], in[1], ids.to(setting.device),
                                  {.ignored = 3, .chunk = 8, .cap = kCap});
      },
      [&](const Tensors& in) { return kernels::reference::head_loss(in[0], in[1], ids, 3, kCap); },
      inputs, 2, setting);
  const auto both = [](const kernels::LogProbs& x) {
    return at::stack({x.log_probs_T, x.log_sums_T});
  };
  expect_like(
      [&](const Tensors& in) {
        return both(kernels::head_log_probs(in[0], in[1], ids.to(setting.device), 8, kCap));
      },
      [&](const Tensors& in) {
        return both(kernels::reference::head_log_probs(in[0], in[1], ids, kCap));
      },
      inputs, 2, setting);
}

constexpr double kFloatError = 1e-5;
constexpr double kOneRounding = 0x1p-8;

TEST(Mixers, TheDeltaRuleMatchesTheRecurrence) {
  on_every_processor([] { expect_the_delta_rule({at::kCPU, at::kFloat, kFloatError}); });
  // A result has passed through up to four matmuls, whose operands may be rounded.
  with_every_instruction_set(
      [] { expect_the_delta_rule({at::kCPU, at::kBFloat16, 4 * kOneRounding}); });
}

TEST(Mixers, TheConvolutionMatchesShiftedSums) {
  on_every_processor([] {
    expect_the_convolution({at::kCPU, at::kFloat, kFloatError});
    expect_the_convolution({at::kCPU, at::kBFloat16, kOneRounding});
  });
}

TEST(Mixers, SparseAttentionMatchesAnExplicitMask) {
  expect_sparse_attention({at::kCPU, at::kFloat, kFloatError});
}

TEST(Mixers, AQuerySelectsItsBestKeysWithinItsDocumentAndTheEarlierOfEqualOnes) {
  const Tensor k = at::tensor({9.0F, -1.0F, 3.0F, -2.0F, 5.0F, 7.0F}).view({1, 6, 1});
  const Tensor last = at::tensor({1, 3, 4}, at::kLong).unsqueeze(0);
  const Tensor chosen = kernels::select_keys(at::ones({1, 3, 1, 1}), k, at::ones({1, 3, 1}),
                                             at::ones_like(last), last, 2);
  EXPECT_TRUE(chosen.flatten().equal(at::tensor({1, -1, 2, 1, 4, 2}, at::kInt))) << chosen;
}

TEST(Mixers, TheLossHeadCapsItsLogits) {
  expect_a_capped_head({at::kCPU, at::kFloat, kFloatError});
  expect_a_capped_head({at::kCPU, at::kBFloat16, 2 * kOneRounding});
}

TEST_P(GpuMixers, EachMatchesItsReference) {
  for (const Setting& setting :
       {Setting{gpu(), at::kFloat, kFloatError}, Setting{gpu(), at::kBFloat16, kOneRounding}}) {
    expect_the_delta_rule(setting);
    expect_the_convolution(setting);
  }
  expect_sparse_attention({gpu(), at::kFloat, kFloatError});
  expect_a_capped_head({gpu(), at::kFloat, kFloatError});
}

RUN_ON_GPUS(GpuMixers);

}  // namespace
}  // namespace switchyard::test
