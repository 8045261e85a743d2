// The kernels at the shapes of configs/h100_1b.yaml, for which LibTorch chooses other code than for
// small ones. The references run on the same device in float32, and the comparisons too. The
// simulated GPU runs the same cases at small sizes.
#include <torch/csrc/autograd/autograd.h>

#include "kernels/attention.h"
#include "kernels/loss.h"
#include "kernels/matmul.h"
#include "kernels/optimizer_step.h"
#include "kernels/permute.h"
#include "tests/gpu/gpu_fixture.h"

namespace switchyard::test {
namespace {

// The largest relative error of one rounding.
constexpr double kBFloat16Rounding = 0x1p-8;
constexpr double kFloatRounding = 0x1p-24;

struct StepSizes {
  int64_t sequences, seq_len, width, heads, kv_heads, head_dim;
  int64_t experts, top_k, expert_width, vocabulary;

  int64_t tokens() const { return sequences * seq_len; }
};
constexpr StepSizes kCardSizes{8, 4096, 2048, 16, 4, 128, 16, 4, 1024, 32768};
constexpr StepSizes kSimulatedSizes{2, 32, 48, 4, 2, 16, 8, 2, 40, 104};

// Each run of `length` elements is within `tolerance` of the norm that it should have. So one wrong
// row among many is seen, a run of zeros must be exact, and a NaN fails.
::testing::AssertionResult close_in_runs(const Tensor& actual, const Tensor& expected,
                                         int64_t length, double tolerance) {
  if (actual.sizes() != expected.sizes())
    return ::testing::AssertionFailure() << actual.sizes() << " is not " << expected.sizes();
  const auto norms = [&](const Tensor& x) { return x.detach().reshape({-1, length}).norm(2, 1); };
  const Tensor errors = norms(actual.to(at::kFloat) - expected).cpu();
  const Tensor scales = norms(expected).cpu();
  if (!scales.any().item<bool>()) return ::testing::AssertionFailure() << "the reference is all 0";
  const Tensor wrong = (errors <= tolerance * scales).logical_not().nonzero().flatten();
  if (wrong.numel() == 0) return ::testing::AssertionSuccess();
  const auto first = wrong[0].item<int64_t>();
  return ::testing::AssertionFailure()
         << wrong.numel() << " of " << errors.numel() << " runs differ. Run " << first
         << " is off by " << errors[first].item<double>() << " at a norm of "
         << scales[first].item<double>();
}

class FullSize : public OnGpu {
 protected:
  static const StepSizes& sizes() { return gpu().is_cuda() ? kCardSizes : kSimulatedSizes; }

  static Tensor normal(at::IntArrayRef shape, double deviation = 1) {
    return (at::randn(shape, gpu()) * deviation).to(at::kBFloat16);
  }

  static Tensors float_leaves(const Tensors& leaves) {
    Tensors copies;
    for (const Tensor& x : leaves) copies.push_back(x.detach().to(at::kFloat).requires_grad_());
    return copies;
  }

  // The allocator hands a freed block out again, so a result of this shape starts as NaN.
  static void leave_garbage(at::IntArrayRef shape) {
    at::full(shape, NAN, at::TensorOptions(gpu()).dtype(at::kBFloat16));
  }

  // Ends of groups of very different sizes. The first, the fifth and the last are empty, the second
  // has one row, and some rows belong to no group.
  static Tensor ragged_offsets(int64_t groups, int64_t rows) {
    const Tensor shares_E = at::rand({groups}).square() + 0.05;
    const Tensor counts_E = (shares_E / shares_E.sum() * (rows - 1)).to(at::kLong);
    for (const int64_t empty : {0, 4, -1}) counts_E[empty] = 0;
    counts_E[1] = 1;
    return up(counts_E.cumsum(0).to(at::kInt));
  }

  // The reference forms every score, a gigabyte for each sequence, so this takes only two.
  static void expect_attention_to_match(const kernels::AttentionOptions& options) {
    const StepSizes& s = sizes();
    const auto heads = [&](int64_t count) {
      return normal({2, s.seq_len, count, s.head_dim}).transpose(1, 2);
    };
    const Tensors qkv{heads(s.heads).requires_grad_(), heads(s.kv_heads).requires_grad_(),
                      heads(s.kv_heads).requires_grad_()};
    const Tensors wide = float_leaves(qkv);
    const Tensor upstream = heads(s.heads);
    const Tensor y = kernels::causal_attention(qkv[0], qkv[1], qkv[2], options);
    const Tensor want = kernels::reference::causal_attention(wide[0], wide[1], wide[2], options);
    const Tensors grads = torch::autograd::grad({y}, qkv, {upstream});
    const Tensors want_grads = torch::autograd::grad({want}, wide, {upstream.to(at::kFloat)});
    // The weights and the result are rounded, and then the scores' gradients and the gradients.
    // A first query's gradient is zero but for rounding, so runs span several positions.
    const int64_t run = 32 * s.head_dim;
    EXPECT_TRUE(close_in_runs(y, want, run, 2 * kBFloat16Rounding));
    for (size_t i = 0; i < grads.size(); ++i)
      EXPECT_TRUE(close_in_runs(grads[i], want_grads[i], run, 4 * kBFloat16Rounding)) << "qkv"[i];
  }
};

// With over 128 rows in the mean group, sm_90 gets CUTLASS's Cooperative kernel, not Pingpong.
TEST_P(FullSize, GroupedMatmulsTakeRaggedAndEmptyGroups) {
  const StepSizes& s = sizes();
  const int64_t rows = s.tokens() * s.top_k;
  for (const auto& [inputs, outputs] :
       {std::pair(s.width, 2 * s.expert_width), {s.expert_width, s.width}}) {
    SCOPED_TRACE(fmt::format("from {} to {}", inputs, outputs));
    const Tensor offsets_E = ragged_offsets(s.experts, rows);
    const Tensor x_RK = normal({rows, inputs}).requires_grad_();
    const Tensor w_ENK = normal({s.experts, outputs, inputs}).requires_grad_();
    const Tensor upstream_RN = normal({rows, outputs});
    leave_garbage(upstream_RN.sizes());
    const Tensor y_RN = kernels::grouped_mm(x_RK, w_ENK.mT(), offsets_E);
    leave_garbage(x_RK.sizes());
    leave_garbage(w_ENK.sizes());
    const Tensors grads = torch::autograd::grad({y_RN}, {x_RK, w_ENK}, {upstream_RN});

    const at::NoGradGuard no_grad;
    const Tensor x = x_RK.to(at::kFloat);
    const Tensor w = w_ENK.to(at::kFloat);
    const Tensor upstream = upstream_RN.to(at::kFloat);
    // Sums are in float32, and only the result is rounded.
    EXPECT_TRUE(close_in_runs(y_RN, kernels::reference::grouped_mm(x, w.mT(), offsets_E), outputs,
                              kBFloat16Rounding));
    EXPECT_TRUE(close_in_runs(grads[0], kernels::reference::grouped_mm(upstream, w, offsets_E),
                              inputs, kBFloat16Rounding));
    EXPECT_TRUE(close_in_runs(grads[1], kernels::reference::grouped_outer(upstream, x, offsets_E),
                              inputs, kBFloat16Rounding));
  }
}

// On sm_90 these go to cuDNN.
TEST_P(FullSize, AttentionOverWholeSequences) { expect_attention_to_match({}); }

TEST_P(FullSize, AttentionWithinDocuments) {
  const Tensor positions_S = at::arange(sizes().seq_len);
  const int64_t length = sizes().seq_len / 3;
  expect_attention_to_match(
      {.positions_BN = at::stack({positions_S % length, positions_S % (2 * length + 1)})});
}

TEST_P(FullSize, TheLossHeadMatchesWholeLogits) {
  const StepSizes& s = sizes();
  constexpr int64_t kIgnored = -100;
  const Tensors leaves{normal({s.tokens(), s.width}).requires_grad_(),
                       normal({s.vocabulary, s.width}, 1 / std::sqrt(s.width)).requires_grad_()};
  const Tensors wide = float_leaves(leaves);
  const Tensor labels_T = up(at::randint(s.vocabulary, {s.tokens()}, at::kLong)
                                 .masked_fill(at::rand({s.tokens()}) < 0.1, kIgnored));
  const Tensor loss = kernels::head_loss(leaves[0], leaves[1], labels_T,
                                         {.ignored = kIgnored, .chunk = s.tokens() / 2});
  const Tensor want = kernels::reference::head_loss(wide[0], wide[1], labels_T, kIgnored);
  // Logits of about 1 are rounded, in a loss of over 4.
  EXPECT_TRUE(close(loss, want, kBFloat16Rounding / 4));
  const Tensors grads = torch::autograd::grad({loss / s.tokens()}, leaves);
  const Tensors want_grads = torch::autograd::grad({want / s.tokens()}, wide);
  // So are their gradients, the sums over those, and the scaled sums.
  for (size_t i = 0; i < grads.size(); ++i)
    EXPECT_TRUE(close_in_runs(grads[i], want_grads[i], s.width, 4 * kBFloat16Rounding)) << "xw"[i];
}

TEST_P(FullSize, TokensAreGatheredAndSummed) {
  const StepSizes& s = sizes();
  const int64_t rows = s.tokens() * s.top_k;
  // As in routing, each token has top_k rows. As in an embedding's gradient, a few have them all.
  for (const Tensor& index :
       {at::randperm(rows) % s.tokens(), at::randint(50, {rows}, at::kLong)}) {
    const Tensor index_R = up(index);
    const Tensor x_TD = normal({s.tokens(), s.width});
    const Tensor y_RD = normal({rows, s.width});
    leave_garbage(y_RD.sizes());
    EXPECT_TRUE(close_in_runs(kernels::gather_rows(x_TD, index_R),
                              kernels::reference::gather_rows(x_TD.to(at::kFloat), index_R),
                              s.width, 0));
    leave_garbage(x_TD.sizes());
    EXPECT_TRUE(
        close_in_runs(kernels::sum_rows(y_RD, index_R, s.tokens()),
                      kernels::reference::sum_rows(y_RD.to(at::kFloat), index_R, s.tokens()),
                      s.width, kBFloat16Rounding));
  }
}

TEST_P(FullSize, AdamWAndTheNormTakeTheLargestWeight) {
  const StepSizes& s = sizes();
  const Tensor state = at::rand({4, s.vocabulary * s.width}, gpu());
  const Tensors got = state.clone().unbind();
  const Tensors want = state.unbind();
  const Tensor scale = up(at::scalar_tensor(0.5));
  kernels::adamw(got[0], got[1], got[2], got[3], 3, 0.1, 0.9, 0.95, 1e-3, 0.2, scale);
  kernels::reference::adamw(want[0], want[1], want[2], want[3], 3, 0.1, 0.9, 0.95, 1e-3, 0.2,
                            scale);
  // Either side rounds about eight times on the way to a weight.
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(close_in_runs(got[i], want[i], s.width, 16 * kFloatRounding)) << i;
  // Four squares are added in float32, and those sums in float64.
  EXPECT_TRUE(close(kernels::sum_of_squares(got[1]), kernels::reference::sum_of_squares(got[1]),
                    4 * kFloatRounding));
}

RUN_ON_GPUS(FullSize);

}  // namespace
}  // namespace switchyard::test
