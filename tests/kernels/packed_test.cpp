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
    packed = std::make_unique<PackedMatrix>(PackedMatrix::Rows{formats::pack_bits(codes, bits),
                                                               scales, has_zeros ? zeros : Tensor(),
                                                               bits, group_size, inputs});
  }

  Tensor multiply(const Tensor& x,
                  decltype(kernels::multiply_packed)* how = kernels::multiply_packed) const {
    Tensor y = x.new_full({x.size(0), packed->outputs}, NAN);
    how(std::array{kernels::PackedProduct{x, packed.get(), y}});
    return y;
  }

  std::unique_ptr<PackedMatrix> packed;
  Tensor floats;
};

TEST(PackedMatmul, GivesTheBitsOfTheFloatProductOnOddSizesWithEveryWidthAndInstructionSet) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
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
  }
  hwy::SetSupportedTargetsForTest(0);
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
