#include <ATen/Parallel.h>

#include <random>

#include "formats/bit_stream.h"
#include "kernels/matmul.h"
#include "kernels/packed_matmul.h"
#include "tests/support.h"

#include <hwy/targets.h>

namespace switchyard::test {
namespace {

namespace plain = kernels::reference;
using kernels::PackedMatrix;

struct Sample {
  Sample(int64_t outputs, int64_t inputs, int64_t bits, int64_t group_size, bool has_zeros,
         at::ScalarType scale_type = at::kHalf) {
    const int64_t groups = (inputs + group_size - 1) / group_size;
    const Tensor codes = at::randint(1 << bits, {outputs, inputs}, at::kByte);
    // Of either sign, and down to the subnormal ones.
    const Tensor scales =
        (at::randn({outputs, groups}) * (at::rand({outputs, groups}) * -20).exp2()).to(scale_type);
    const Tensor zeros = has_zeros ? at::randint(1 << bits, {outputs, groups}, at::kByte)
                                   : at::full({outputs, groups}, 1 << (bits - 1), at::kByte);
    const Tensor group = at::arange(inputs).floor_divide(group_size);
    floats = (codes.to(at::kFloat) - zeros.index_select(1, group)) * scales.index_select(1, group);
    zero_points = (zeros.to(at::kFloat) * scales).index_select(1, group);
    packed = std::make_unique<PackedMatrix>(PackedMatrix::Rows{formats::pack_bits(codes, bits),
                                                               scales, has_zeros ? zeros : Tensor(),
                                                               bits, group_size, inputs});
  }

  Sample(const Tensor& values, bool may_round)
      : packed(std::make_unique<PackedMatrix>(values, may_round)), floats(values.to(at::kFloat)) {}

  Tensor multiply(const Tensor& x,
                  decltype(kernels::multiply_packed)* how = kernels::multiply_packed) const {
    Tensor y = x.new_full({x.size(0), packed->outputs}, NAN);
    how(std::array{kernels::PackedProduct{x, packed.get(), y}});
    return y;
  }

  std::unique_ptr<PackedMatrix> packed;
  Tensor floats;
  Tensor zero_points;  // Times the scales, for each weight. Undefined for floats.
};

void on_each_packed_target(const std::function<void()>& check) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    SCOPED_TRACE(hwy::TargetName(targets & -targets));
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

// The norm of each run of `span` columns, in each of those columns.
Tensor span_norms(const Tensor& x_MK, int64_t span) {
  return x_MK.unflatten(1, {-1, span}).square().sum(2).sqrt().repeat_interleave(span, 1);
}

// Each input moves by half a level, which is at most 1 / 65,534 of its span's norm. The rest of the
// bound is for float32 sums, whose terms also count the zero points.
::testing::AssertionResult is_within_rounding(const Sample& w, const Tensor& x, int64_t span) {
  const Tensor moved = span_norms(x, span) / 65534 + x.abs() * 0x1p-20;
  const Tensor expanded = plain::expand_packed(*w.packed);
  const Tensor expected = x.to(at::kDouble).mm(expanded.to(at::kDouble).t());
  Tensor excess = (w.multiply(x) - expected).abs() - moved.mm(expanded.abs().t());
  if (w.zero_points.defined()) excess -= x.abs().mm(w.zero_points.abs().t()) * 0x1p-22;
  if ((excess <= 0).all().item<bool>()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << excess.max().item() << " too much";
}

TEST(PackedMatmul, GivesTheBitsOfTheFloatProductOnOddSizesWithEveryWidthAndInstructionSet) {
  on_each_packed_target([] {
    std::mt19937 random(1);
    const auto any = [&](std::initializer_list<int64_t> all) {
      return all.begin()[random() % all.size()];
    };
    for (int trial = 0; trial < 96; ++trial) {
      const int64_t bits = std::array{2, 3, 4, 8}[trial % 4];
      const int64_t rows = std::array{1, 2, 3, 4, 7, 21}[trial / 4 % 6];
      const int64_t outputs = any({1, 5, 16, 32, 33, 70, 290});
      const int64_t inputs = any({1, 11, 32, 97, 256, 300, 530});
      const int64_t group_size = any({1, 7, 16, 32, 48, 100, 128, 600});
      SCOPED_TRACE(fmt::format("{} x {} x {}, {} bits in groups of {}", rows, inputs, outputs, bits,
                               group_size));
      const Sample w(outputs, inputs, bits, group_size, trial / 24 % 2 == 1,
                     std::array{at::kHalf, at::kBFloat16, at::kFloat}[random() % 3]);
      ASSERT_TRUE(kernels::expand_packed(*w.packed).equal(w.floats));
      ASSERT_TRUE(plain::expand_packed(*w.packed).equal(w.floats));
      const Tensor x = trial < 48 ? at::randn({rows, inputs}) : at::randn({inputs, rows}).t();
      const Tensor y = w.multiply(x);
      ASSERT_TRUE(y.equal(kernels::linear(x, w.floats)));
      // Twice the textbook bound on a sum of rounded products.
      const Tensor bound =
          x.abs().mm(w.floats.abs().t()) * (static_cast<double>(inputs + 1) * 0x1p-23);
      ASSERT_TRUE(((y - w.multiply(x, plain::multiply_packed)).abs() <= bound).all().item<bool>());
    }
  });
}

TEST(PackedMatmul, IntegerDotProductsStayWithinTheRoundingOfTheirInputs) {
  on_each_packed_target([] {
    int trial = 0;
    for (const int64_t bits : {2, 3, 4, 8}) {
      // Inputs, the group's size, and so the inputs that share a scale. 1 is where none is rounded.
      for (const auto [inputs, group_size, span] : {std::array<int64_t, 3>{48, 16, 16},
                                                    {288, 32, 32},
                                                    {576, 128, 64},
                                                    {640, 1000, 128},
                                                    {97, 32, 1}}) {
        const int64_t rows = std::array{1, 2, 7, 15, 140, 1}[trial % 6];
        SCOPED_TRACE(
            fmt::format("{} x {}, {} bits in groups of {}", rows, inputs, bits, group_size));
        const Sample w(std::array{5, 32, 70}[trial / 2 % 3], inputs, bits, group_size,
                       trial % 2 == 1, trial % 3 == 0 ? at::kFloat : at::kHalf);
        w.packed->may_round_inputs = true;
        EXPECT_TRUE(is_within_rounding(w, at::randn({rows, inputs}), span));
        ++trial;
      }
    }
  });
}

TEST(PackedMatmul, FloatsKeepTheirValuesInTheNarrowestTypeThatHoldsThem) {
  on_each_packed_target([] {
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf, at::kFloat}) {
      for (const int64_t inputs : {7, 64, 530}) {
        SCOPED_TRACE(fmt::format("{} inputs of {}", inputs, c10::toString(type)));
        const Sample w(at::randn({70, inputs}, type).to(at::kFloat), /*may_round=*/inputs != 64);
        EXPECT_EQ(w.packed->bits, type == at::kFloat || inputs == 7 ? 32 : 16);
        ASSERT_TRUE(kernels::expand_packed(*w.packed).equal(w.floats));
        for (const int64_t rows : {1, 15, 140}) {
          const Tensor x = at::randn({rows, inputs});
          EXPECT_TRUE(close(w.multiply(x), w.multiply(x, plain::multiply_packed), 2e-6));
        }
      }
    }
  });
}

TEST(PackedMatmul, FloatsOf16BitsBecomeCodesThatAreFarFinerThanBfloat16) {
  on_each_packed_target([] {
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
      for (const auto [inputs, span] : {std::array<int64_t, 2>{48, 16}, {576, 64}}) {
        const Sample w(at::randn({70, inputs}, type), /*may_round=*/true);
        ASSERT_EQ(w.packed->group_size, span);
        const Tensor expanded = kernels::expand_packed(*w.packed);
        ASSERT_TRUE(expanded.equal(plain::expand_packed(*w.packed)));
        EXPECT_TRUE(
            ((expanded - w.floats).abs() <= span_norms(w.floats, span) / 32700).all().item<bool>());
        for (const int64_t rows : {1, 15, 140}) {
          const Tensor x = at::randn({rows, inputs});
          EXPECT_TRUE(is_within_rounding(w, x, span));
          EXPECT_TRUE(close(w.multiply(x), x.mm(w.floats.t()), 0x1p-12));
        }
      }
    }
  });
}

TEST(PackedMatmul, IntegerSumsNeitherOverflowNorHideANan) {
  on_each_packed_target([] {
    // A row that meets itself has the largest sum that its norm allows.
    const Tensor x = at::cat({at::ones({32, 128}), at::eye(128).slice(0, 0, 32),
                              at::randn({32, 128}), at::zeros({1, 128})}) *
                     at::linspace(1, 8, 97).unsqueeze(1);
    const Sample floats(x.to(at::kBFloat16), /*may_round=*/true);
    const Sample codes(40, 128, 8, 128, /*has_zeros=*/true);
    codes.packed->may_round_inputs = true;
    codes.packed->words_PWL.fill_(-1);
    for (const Sample* w : {&floats, &codes}) {
      for (const double scale : {1e-10, 1.0, -1e10})
        EXPECT_TRUE(is_within_rounding(*w, x * scale, w->packed->group_size));
      for (const float bad : {NAN, INFINITY}) {
        const Tensor some = at::ones({2, 128});
        some[1][77] = bad;
        const Tensor is_finite = w->multiply(some).isfinite();
        EXPECT_TRUE(is_finite[0].all().item<bool>());
        EXPECT_FALSE(is_finite[1].any().item<bool>());
      }
    }
  });
}

TEST(PackedMatmul, AnOutlierCostsOnlyItsOwnSpanAnyPrecision) {
  const Sample w(at::randn({40, 512}, at::kBFloat16), /*may_round=*/true);
  const Tensor x = at::randn({9, 512});
  x.select(1, 70).fill_(3000);
  on_each_packed_target([&] { EXPECT_TRUE(is_within_rounding(w, x, w.packed->group_size)); });
}

TEST(PackedMatmul, ThreadsChangeNoIntegerOrFloatSum) {
  const int threads = at::get_num_threads();
  for (const bool may_round : {false, true}) {
    const Sample w(at::randn({201, 320}, at::kBFloat16), may_round);
    for (const int64_t rows : {1, 13, 601}) {
      const Tensor x = at::randn({rows, 320});
      at::set_num_threads(1);
      const Tensor alone = w.multiply(x);
      at::set_num_threads(3);
      EXPECT_TRUE(w.multiply(x).equal(alone)) << rows;
    }
  }
  at::set_num_threads(threads);
}

TEST(PackedMatmul, ThreadsChangeNothing) {
  const Sample w(1001, 1100, 3, 64, true);
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  for (const int64_t rows : {0, 1, 13}) {
    const Tensor x = at::randn({rows, 1100});
    EXPECT_TRUE(w.multiply(x).equal(kernels::linear(x, w.floats))) << rows;
  }
  EXPECT_TRUE(kernels::expand_packed(*w.packed).equal(w.floats));
  at::set_num_threads(threads);
}

TEST(PackedMatmul, OtherTypesRoundTheExpandedWeights) {
  const Sample w(40, 64, 4, 32, false);
  const Tensor x = at::randn({3, 64}, at::kBFloat16);
  EXPECT_TRUE(close(w.multiply(x), x.mm(w.floats.to(at::kBFloat16).t()), 0x1p-8));
}

TEST(PackedMatmul, CodesTakeOnlyTheirOwnBits) {
  for (const int64_t bits : {2, 3, 4, 8})
    EXPECT_EQ(Sample(64, 256, bits, 128, false).packed->bytes(), 64 * (256 * bits / 8 + 2 * 2));
}

TEST(PackedMatmul, RefusesWhatDoesNotFit) {
  const Tensor words = at::zeros({2, 1}, at::kInt);
  const Tensor scales = at::ones({2, 1});
  EXPECT_THROW(PackedMatrix({words, scales, Tensor(), 8, 8, 8}), c10::Error);
  EXPECT_THROW(PackedMatrix({words, scales, Tensor(), 1, 8, 8}), c10::Error);
  EXPECT_THROW(PackedMatrix({words, scales, Tensor(), 4, 4, 8}), c10::Error);
  const Sample w(2, 8, 4, 8, false);
  EXPECT_THROW(w.multiply(at::ones({1, 9})), c10::Error);
  EXPECT_THROW(w.multiply(leaf({1, 8})), c10::Error);
}

}  // namespace
}  // namespace switchyard::test
