#include "kernels/unrecorded.h"

#include "kernels/attention.h"
#include "tests/support.h"

#include <hwy/targets.h>

namespace switchyard::test {
namespace {

namespace unrecorded = kernels::unrecorded;

// Calls check(width) for widths around a vector's, with each instruction set.
void on_each_target_and_width(const std::function<void(int64_t)>& check) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    for (const int64_t width : {1, 7, 16, 83}) {
      SCOPED_TRACE(fmt::format("{}, width {}", hwy::TargetName(targets & -targets), width));
      check(width);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Unrecorded, SuitsOnlyDenseFloat32InInferenceMode) {
  const Tensor x = at::ones({2, 3});
  EXPECT_FALSE(unrecorded::suits({x}));
  const c10::InferenceMode inference;
  EXPECT_TRUE(unrecorded::suits({x}));
  for (const Tensor& other : {x.t(), x.to(at::kBFloat16), x.to(at::kMeta)})
    EXPECT_FALSE(unrecorded::suits({x, other}));
}

TEST(Unrecorded, RowwiseStepsMatchATen) {
  const c10::InferenceMode inference;
  on_each_target_and_width([](int64_t width) {
    const Tensor x = at::randn({500, width}) * 3;
    const Tensor y = at::randn_like(x);
    const Tensor gain = at::randn({width});
    EXPECT_TRUE(close(unrecorded::rms_norm(x, gain, 0.1), at::rms_norm(x, width, gain, 0.1), 1e-6));
    EXPECT_TRUE(close(unrecorded::add_scaled(x, y, 0.3), x + y * 0.3, 1e-6));
    EXPECT_TRUE(close(unrecorded::swiglu(x, y), at::silu(x) * y, 1e-6));
    EXPECT_TRUE(close(unrecorded::swiglu(x * 100, y), at::silu(x * 100) * y, 1e-6));
    EXPECT_TRUE(close(unrecorded::log_sum_exp(x), x.logsumexp(1), 1e-6));
  });
}

TEST(Unrecorded, RotatesByOneTableOrByOneForEachSequence) {
  on_each_target_and_width([](int64_t half) {
    const Tensor x_BSHd = at::randn({2, 5, 3, 2 * half});
    const Tensor halves = x_BSHd.unflatten(-1, {2, -1});
    for (const int64_t tables : {1, 2}) {
      const Tensor cos = at::randn({tables, 5, 1, 1, half});
      const Tensor sin = at::randn({tables, 5, 1, 2, half});
      EXPECT_TRUE(close(unrecorded::rotate(x_BSHd, cos, sin),
                        (halves * cos + halves.flip(-2) * sin).flatten(-2), 1e-6));
    }
  });
}

TEST(Unrecorded, OneQueryAttendsAsTheReferenceDoes) {
  on_each_target_and_width([](int64_t width) {
    for (const int64_t positions : {1, 32, 203}) {
      const Tensor q_B1Hd = at::randn({2, 1, 6, width});
      // As a cache holds them, with room to spare.
      const Tensor k_BNGd = at::randn({2, positions + 3, 2, width}).narrow(1, 1, positions);
      const Tensor v_BNGe = at::randn_like(k_BNGd);
      for (const Tensor& sinks_H : {Tensor(), at::randn({6})}) {
        const Tensor expected = kernels::reference::causal_attention(
            q_B1Hd.transpose(1, 2), k_BNGd.transpose(1, 2), v_BNGe.transpose(1, 2),
            {.scale = 0.4, .sinks_H = sinks_H});
        EXPECT_TRUE(close(unrecorded::attend(q_B1Hd, k_BNGd, v_BNGe, 0.4, sinks_H),
                          expected.transpose(1, 2).flatten(2), 1e-5));
      }
    }
  });
}

TEST(Unrecorded, FindsTheFirstOfTheLargestUnlessAValueIsNotFinite) {
  on_each_target_and_width([](int64_t width) {
    for (const int64_t place : {int64_t{0}, width / 2, width - 1}) {
      const Tensor x = at::rand({width});
      x.slice(0, place).fill_(2);
      EXPECT_EQ(unrecorded::find_largest(x), place);
      for (const float bad : {NAN, INFINITY}) {
        x[place] = bad;
        EXPECT_EQ(unrecorded::find_largest(x), std::nullopt);
      }
    }
  });
}

}  // namespace
}  // namespace switchyard::test
