// The CPU's bfloat16 loops, against float64 sums of the same rounded operands.
#include <random>

#include "kernels/attention.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/loss.h"
#include "kernels/matmul.h"
#include "kernels/optimizer_step.h"
#include "kernels/permute.h"
#include "kernels/routed_matmul.h"
#include "tests/compile/compare.h"
#include "tests/kernels/variety.h"

namespace switchyard::test {
namespace {

class SimdBFloat16 : public ::testing::Test {
 protected:
  void SetUp() override {
    if (kernels::has_matrix_units()) GTEST_SKIP() << "LibTorch multiplies bfloat16 on AMX";
  }

  static Tensor narrow_randn(at::IntArrayRef sizes) { return at::randn(sizes).to(at::kBFloat16); }
  static Tensor wide(const Tensor& x) { return x.to(at::kFloat); }

  // It takes float32 tensors that bfloat16 holds exactly, and runs `function` in bfloat16.
  static Function in_bfloat16(const Function& function) {
    return [function](Tensors inputs) {
      for (Tensor& x : inputs) x = x.is_floating_point() ? x.to(at::kBFloat16) : x;
      poison_free_memory();
      return Tensors{wide(function(inputs)[0])};
    };
  }
  static Tensor exact_leaf(at::IntArrayRef sizes) {
    return wide(narrow_randn(sizes)).requires_grad_();
  }

  static constexpr double kRounding = 0x1p-8;  // Half a unit in the last place, at most.
};

TEST_F(SimdBFloat16, AMatmulOfAnyDtypesAndLayoutsIsSummedInFloat32AndRoundedOnce) {
  const int64_t sizes[] = {0, 1, 2, 5, 7, 16, 17, 33, 64, 97, 257, 513, 1031};
  on_every_processor([&] {
    std::mt19937 random(4);
    const auto dtype = [&] { return random() % 4 == 0 ? at::kFloat : at::kBFloat16; };
    // What lies beside the matrix is NaN, and its start need not be aligned.
    const auto matrix = [&](int64_t rows, int64_t columns) {
      const Tensor around = at::full({rows + 2, columns + 2, 2}, NAN, dtype());
      const Tensor layouts[] = {around.flatten(1).slice(1, 0, columns + 2),
                                around.view({columns + 2, -1}).t(), around.select(2, 1)};
      return layouts[random() % 3].narrow(0, 1, rows).narrow(1, 1, columns).normal_();
    };
    for (int trial = 0; trial < 80; ++trial) {
      const auto size = [&] {
        return sizes[random() % (std::size(sizes) - (trial % 8 == 0 ? 0 : 2))];
      };
      const int64_t m = trial == 1 ? 1600 : size(), n = size(), k = trial % 5 == 0 ? 1031 : size();
      const Tensor a = matrix(m, k);
      const Tensor b = matrix(k, n);
      const bool adds = random() % 3 == 0;
      const Tensor out = adds ? at::ones({m, n}, dtype()) : at::full({m, n}, NAN, dtype());
      kernels::mm_into(out, adds, a, b);
      const Tensor want = a.to(at::kDouble).mm(b.to(at::kDouble)) + int{adds};
      Tensor bound = (wide(a).abs().mm(wide(b).abs()) + 1) * (static_cast<double>(k + 2) * 0x1p-23);
      if (out.dtype() == at::kBFloat16) bound = bound + want.abs() * kRounding;
      ASSERT_TRUE(((out - want).abs() <= bound).all().item<bool>())
          << a.toString() << a.sizes() << a.strides() << " times " << b.toString() << b.sizes()
          << b.strides() << " into " << out.toString();
    }
  });
}

TEST_F(SimdBFloat16, ARowsResultDoesNotDependOnOtherRowsOrColumns) {
  with_every_instruction_set([] {
    for (const int64_t depth : {300, 1101}) {
      const Tensor a = narrow_randn({200, depth});
      const Tensor b = narrow_randn({depth, 272});
      EXPECT_TRUE(kernels::mm(a.slice(0, 13, 18), b.slice(1, 3, 40))
                      .equal(kernels::mm(a, b).slice(0, 13, 18).slice(1, 3, 40)));
    }
  });
}

TEST_F(SimdBFloat16, RoutedMatmulsAndRowSumsAreRoundedOnce) {
  namespace reference = kernels::reference;
  on_every_processor([] {
    const Tensor offsets = at::tensor({0, 131, 131, 132, 150}, at::kInt);
    const Tensor rows = at::randint(41, {153}, at::kLong);
    for (const auto& [width, hidden] : {std::pair(960, 17), {951, 64}}) {
      const Tensor x = narrow_randn({41, width});
      const Tensor w = narrow_randn({5, hidden, width});
      const Tensor h = narrow_randn({153, hidden});
      const Tensor gathered = reference::gather_rows(x, rows);
      const auto expect = [](const Tensor& got, const Tensor& want) {
        EXPECT_TRUE(close(wide(got), want, kRounding));
        poison_free_memory();
      };
      EXPECT_TRUE(kernels::gather_rows(x, rows).equal(gathered));
      expect(kernels::sum_rows(h, rows, 41), reference::sum_rows(wide(h), rows, 41));
      expect(kernels::routed_mm(x, rows, w.mT(), offsets),
             reference::grouped_mm(wide(gathered), wide(w).mT(), offsets));
      expect(kernels::routed_outer(h, std::nullopt, x, rows, offsets),
             reference::grouped_outer(wide(h), wide(gathered), offsets));
      expect(kernels::routed_outer(x, rows, h, std::nullopt, offsets),
             reference::grouped_outer(wide(gathered), wide(h), offsets));
      expect(kernels::combined_mm({h}, {w}, offsets, rows, 41),
             reference::sum_rows(reference::grouped_mm(wide(h), wide(w), offsets), rows, 41));
    }
  });
}

TEST_F(SimdBFloat16, AttentionMatchesTheReferenceOnOddSizes) {
  on_every_processor([] {
    std::mt19937 random(6);
    const auto any = [&](std::initializer_list<int64_t> all) {
      return all.begin()[random() % all.size()];
    };
    for (int trial = 0; trial < 12; ++trial) {
      const int64_t queries = any({2, 17, 97, 200});
      const int64_t keys = queries + any({4, 101});
      const int64_t groups = any({1, 3});
      const int64_t width = any({6, 32, 70, 7});
      kernels::AttentionOptions options{
          .positions_BN = (at::arange(keys) % any({51, 1000})).unsqueeze(0),
          .window = any({0, 5, 120})};
      if (trial == 5) options.scale = -0.1;
      const auto with = [&](decltype(kernels::causal_attention)* attend) {
        return [&options, attend](const Tensors& in) {
          return Tensors{attend(in[0], in[1], in[2], options)};
        };
      };
      // The weights, the result and the upstream gradient are each rounded.
      EXPECT_TRUE(agree(in_bfloat16(with(kernels::causal_attention)),
                        with(kernels::reference::causal_attention),
                        {exact_leaf({1, 3, queries, width}), exact_leaf({1, groups, keys, width}),
                         exact_leaf({1, groups, keys, any({width, 10})})},
                        6 * kRounding))
          << "trial " << trial;
    }
  });
}

TEST_F(SimdBFloat16, AttentionStaysFiniteOnLargeScoresAndShowsANan) {
  with_every_instruction_set([] {
    const Tensor x = narrow_randn({1, 2, 130, 8}) * 1e6;
    EXPECT_TRUE(kernels::causal_attention(x, x, x).isfinite().all().item<bool>());
    const Tensor q = x.clone();
    q[0][1][70][3] = NAN;
    EXPECT_TRUE(kernels::causal_attention(q, x, x)[0][1][70].isnan().all().item<bool>());
  });
}

TEST_F(SimdBFloat16, TheLossIsThatOfFloat32Logits) {
  with_every_instruction_set([] {
    const Tensors inputs{
        exact_leaf({37, 12}), exact_leaf({301, 12}),
        at::randint(301, {37}, at::kLong).masked_fill(at::arange(37) % 4 == 3, -100)};
    const Function loss = [](const Tensors& in) {
      return Tensors{kernels::head_loss(in[0], in[1], in[2], {.ignored = -100, .chunk = 16})};
    };
    const Function log_probs = [](const Tensors& in) {
      return Tensors{kernels::head_log_probs(in[0], in[1], in[2].abs(), 16).log_probs_T};
    };
    for (const Function& function : {loss, log_probs}) {
      EXPECT_TRUE(close(in_bfloat16(function)(inputs)[0], function(inputs)[0], 2e-6));
      EXPECT_TRUE(agree(in_bfloat16(function), function, inputs, 3 * kRounding));
    }
  });
}

TEST_F(SimdBFloat16, RoundingIsLibTorchsEvenInPlace) {
  with_every_instruction_set([] {
    const Tensor special =
        at::tensor({0.0F, -0.0F, 1 + 0x1p-8F, 1 + 0x3p-8F, INFINITY, -INFINITY, 0x1.FFp127F});
    const Tensor values = at::cat({special, at::randn({100}), at::full({1}, NAN)});
    const Tensor memory = values.clone();
    kernels::simd::round_into(static_cast<kernels::simd::BFloat16*>(memory.data_ptr()),
                              memory.data_ptr<float>(), 108);
    const Tensor got = memory.view(at::kBFloat16);
    EXPECT_TRUE(got.slice(0, 0, 107).equal(values.slice(0, 0, 107).to(at::kBFloat16)));
    EXPECT_TRUE(got[107].isnan().item<bool>());

    const Tensors state = at::rand({4, 70'001}).unbind();
    const Tensor rounded = at::zeros({70'001}, at::kBFloat16);
    kernels::adamw(state[0], state[1], state[2], state[3], 3, 0.1, 0.9, 0.999, 1e-3, 0.2,
                   at::scalar_tensor(0.5), rounded);
    EXPECT_TRUE(rounded.equal(state[0].to(at::kBFloat16)));
  });
}

}  // namespace
}  // namespace switchyard::test
