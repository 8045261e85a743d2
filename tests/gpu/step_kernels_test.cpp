// The operators that spare a step its sorts and its copies, on the CPU as on a GPU.
#include "kernels/counting_sort.h"
#include "kernels/joined_matmul.h"
#include "kernels/matmul.h"
#include "kernels/optimizer_step.h"
#include "kernels/permute.h"
#include "kernels/registry.h"
#include "tests/gpu/gpu_fixture.h"

namespace switchyard::test {
namespace {

using StepKernels = OnGpu;

Tensor bfloat16s(at::IntArrayRef sizes) { return at::randn(sizes).to(at::kBFloat16); }

TEST_P(StepKernels, TheCountingSortIsTheStableSort) {
  struct Case {
    int64_t tokens, choices, first_key, keys;
  };
  for (const auto& [tokens, choices, first_key, keys] :
       {Case{0, 2, 0, 3}, {1, 1, 0, 1}, {128, 2, 0, 4}, {301, 3, 5, 7}, {40, 8, 2, 300}}) {
    const Tensor choice_TK = at::randint(first_key + keys + 3, {tokens, choices}, at::kLong);
    const auto here =
        ((choice_TK >= first_key) & (choice_TK < first_key + keys)).sum().item<int64_t>();
    for (const int64_t kept : {here, tokens * choices}) {
      SCOPED_TRACE(c10::str(kept, " of ", choice_TK.sizes()));
      const auto got = kernels::sort_choices(up(choice_TK), first_key, keys, kept);
      const auto want = kernels::reference::sort_choices(choice_TK, first_key, keys, kept);
      EXPECT_TRUE(got.pairs_R.cpu().equal(want.pairs_R));
      EXPECT_TRUE(got.rows_R.cpu().equal(want.rows_R));
      EXPECT_TRUE(got.offsets_E.cpu().equal(want.offsets_E));
      EXPECT_TRUE(got.inverse_TK.cpu().equal(want.inverse_TK));
    }
  }
  EXPECT_THROW(kernels::sort_choices(up(at::zeros({2, 2}, at::kLong)), 0, 1, 5), c10::Error);
}

// Small integers add exactly in any order.
TEST_P(StepKernels, RowsAreSummedWithOrWithoutTheirInverseAndIntoFloat32) {
  const auto into =
      kernels::find_operator<void(const Tensor&, bool, const Tensor&, const Tensor&, c10::SymInt,
                                  const std::optional<Tensor>&)>("switchyard::sum_rows", "into");
  for (const int64_t width : {1, 24, 77}) {
    const Tensor choice_TK = at::randint(6, {50, 3}, at::kLong);
    const auto sorted =
        kernels::sort_choices(up(choice_TK), 0, 4, (choice_TK < 4).sum().item<int>());
    const Tensor x = at::randint(-200, 200, {sorted.rows_R.numel(), width}).to(at::kBFloat16);
    const Tensor want = kernels::reference::sum_rows(x.to(at::kFloat), sorted.rows_R.cpu(), 50);
    for (const Tensor& inverse : {sorted.inverse_TK, Tensor()}) {
      EXPECT_TRUE(
          close(kernels::sum_rows(up(x), sorted.rows_R, 50, inverse), want.to(at::kBFloat16), 0));
      for (const bool adds : {false, true}) {
        const Tensor out = up(at::ones({50, width}));
        into.call(out, adds, up(x), sorted.rows_R, 50, kernels::if_defined(inverse));
        EXPECT_TRUE(close(out, want + int{adds}, 0));
      }
    }
  }
}

TEST_P(StepKernels, AMatmulOfMixedDtypesRoundsOnlyItsResult) {
  const auto dtype = [](int bits, int place) {
    return bits >> place & 1 ? at::kFloat : at::kBFloat16;
  };
  for (int bits = 0; bits < 8; ++bits) {
    for (const bool adds : {false, true}) {
      const Tensor a = at::randn({37, 120}).to(dtype(bits, 0));
      const Tensor b = at::randn({19, 120}).to(dtype(bits, 1)).t();
      const Tensor out = up(at::ones({37, 19}, dtype(bits, 2)));
      kernels::mm_into(out, adds, up(a), up(b));
      const Tensor want = a.to(at::kDouble).mm(b.to(at::kDouble)) + int{adds};
      EXPECT_TRUE(close(out, want.to(out.dtype()), out.dtype() == at::kFloat ? 1e-6 : 0x1p-7))
          << a.dtype() << " times " << b.dtype() << " into " << out.dtype();
    }
  }
}

TEST_P(StepKernels, JoinedMatmulsMatchSeparateOnesWhereverTheirOperandsLie) {
  const auto parts = [](const Tensor& x, int64_t dim, bool together) {
    Tensors all = up(x).split_with_sizes({24, 8, 16}, dim);
    for (Tensor& part : all) part = together ? part : part.clone();
    return all;
  };
  for (const bool together : {true, false}) {
    const Tensor w = bfloat16s({48, 32});
    const Tensor x = bfloat16s({9, 32});
    EXPECT_TRUE(
        close(kernels::joined_mm({up(x)}, parts(w.t(), 1, together), {}), x.mm(w.t()), 0x1p-7));
    const Tensor y = bfloat16s({9, 48});
    EXPECT_TRUE(
        close(kernels::joined_mm(parts(y, 1, true), parts(w, 0, together), {}), y.mm(w), 0x1p-6));
    // The weights are copied only for the most rows.
    for (const int64_t rows : {0, 10, 90}) {
      const Tensor offsets = at::tensor({rows / 2, rows / 2, rows}).to(at::kInt);
      const Tensor rows_RK = bfloat16s({rows, 48});
      const Tensor experts = bfloat16s({3, 48, 32});
      EXPECT_TRUE(close(
          kernels::joined_mm(parts(rows_RK, 1, together), parts(experts, 1, false), up(offsets)),
          kernels::reference::grouped_mm(rows_RK, experts, offsets), 0x1p-6));
    }
  }
}

TEST_P(StepKernels, AdamWKeepsTheRoundedCopyCurrent) {
  for (const int64_t size : {3, 70'001}) {
    const Tensors t = up(at::rand({4, size + 7})).slice(1, 0, size).unbind();
    const Tensor rounded = t[0].to(at::kBFloat16);
    for (const double scale : {0.5, double{NAN}}) {
      const Tensor before = t[0].clone();
      kernels::adamw(t[0], t[1], t[2], t[3], 3, 0.1, 0.9, 0.999, 1e-3, 0.2,
                     up(at::scalar_tensor(scale)), rounded);
      EXPECT_EQ(t[0].cpu().equal(before.cpu()), std::isnan(scale));
      EXPECT_TRUE(close(rounded, t[0].cpu().to(at::kBFloat16), 0));
    }
  }
}

RUN_ON_GPUS(StepKernels);
INSTANTIATE_TEST_SUITE_P(Cpu, StepKernels, ::testing::Values(at::Device(at::kCPU)));

}  // namespace
}  // namespace switchyard::test
