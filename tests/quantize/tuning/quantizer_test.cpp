#include "quantize/tuning/quantizer.h"

#include "kernels/rounding.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

using formats::Encoding;
using quantize::Quantizer;
using quantize::Rounding;
using enum formats::Grid;

constexpr Encoding kOneOfEachGrid[] = {
    {kSymmetric, 3, 32}, {kAsymmetric, 2, 48}, {kFp8, 8, 128, 16}, {kMx, 4, 32},
    {kNvfp4, 4, 16},     {kQ41, 4, 32},        {kQ4K, 4, 32},      {kQ6K, 6, 16}};

Quantizer eager(const Encoding& encoding) { return {encoding, {.region = {.enable = false}}}; }

formats::QuantizedWeight nearest(const Tensor& weight_NK, const Encoding& encoding) {
  return eager(encoding).quantize(Rounding(weight_NK.unsqueeze(0), encoding));
}

void step_by_signs(const Rounding& rounding, double size) {
  const at::NoGradGuard no_grad;
  for (const Tensor& learned : rounding.learned())
    learned.sub_(std::exchange(learned.mutable_grad(), Tensor()).sign(), size);
  rounding.keep_in_bounds();
}

TEST(Quantizer, TheExtremeWeightLandsOnTheLongSide) {
  const auto rounded =
      nearest(at::tensor({1.0F, 0.25F, -0.3F, -0.9F, -2.0F, 0.5F, 1.5F, 0.4F}).view({1, 8}),
              {kSymmetric, 2, 4});
  EXPECT_TRUE(rounded.scales.flatten().equal(at::tensor({-0.5F, 1.0F}).to(at::kHalf)));
  // Ties go to even, and the short side is clipped.
  EXPECT_TRUE(rounded.dequantize().flatten().equal(
      at::tensor({1.0F, 0.F, -0.5F, -0.5F, -2.F, 0.F, 1.F, 0.F})));
}

TEST(Quantizer, TheOtherGridsGiveWhatTheirDefinitionsSay) {
  const auto expect = [](const Encoding& encoding, const std::vector<float>& weights,
                         const std::vector<float>& want) {
    const Tensor got = nearest(at::tensor(weights).unsqueeze(0), encoding).dequantize().flatten();
    EXPECT_TRUE(close(got, at::tensor(want), 1e-6)) << formats::Scheme{encoding}.name();
  };
  expect({kAsymmetric, 2, 4}, {-0.75, 0.25, 1.25, 2.25}, {-1, 0, 1, 2});
  expect({kQ41, 2, 4}, {-0.75, 0.5, 1, 2.25}, {-0.75, 0.25, 1.25, 2.25});
  expect({kMx, 4, 32}, {14, 5, -0.5, -1.6, 7, 2.6}, {12, 4, 0, -2, 8, 3});
  expect({kFp8, 8, -1}, {448, 17, 19, 0.3}, {448, 16, 20, 0.3125});
  // The second group's scale is 100 / 448 of the first's, which E4M3 rounds to 96 / 448.
  expect({kNvfp4, 4, 2}, {2688, 1000, 600, -50}, {2688, 896, 576, -48});
}

TEST(Quantizer, DegenerateWeightsGiveFiniteScales) {
  for (const Encoding& encoding : kOneOfEachGrid) {
    for (const double value : {0.0, 1e-30, -1e-7, 1e30, -1e30}) {
      Tensor weight = at::full({2, 256}, value);
      weight[1].slice(0, 32).zero_();
      const auto rounded = nearest(weight, encoding);
      EXPECT_TRUE(rounded.scales.to(at::kFloat).ne(0).all().item<bool>() &&
                  rounded.dequantize().isfinite().all().item<bool>())
          << formats::Scheme{encoding}.name() << " " << value;
    }
  }
}

// With m = 1 strictly inside the clamp: dw/dV = m s, and dw/ds = level - m w / s, which reaches
// whichever factor set s.
TEST(Quantizer, HasTheStraightThroughGradients) {
  constexpr Encoding kEncoding{kSymmetric, 3, 16};
  for (const bool compiled : {false, true}) {
    Quantizer quantizer(kEncoding, {.region = {.enable = compiled}});
    const Tensor w = at::randn({1, 200, 16});
    const Tensor upstream = at::randn_like(w);
    const Rounding rounding(w, kEncoding);
    const Tensors learned = rounding.learned();
    for (const Tensor& factor : {learned[1], learned[2]}) factor.detach().fill_(0.875);
    const auto rounded = quantizer.quantize(rounding);
    quantizer.fake_quantize(rounding).backward(upstream);

    const Tensor s = rounded.scales.to(at::kFloat);
    const Tensor level = rounded.codes.to(at::kFloat) - 4;
    const Tensor m = (level > -4) & (level < 3);
    const Tensor of_scale = (upstream * (level - m * w / s)).sum(2, true);
    EXPECT_TRUE(close(learned[0].grad().view_as(w), upstream * m * s, 1e-6));
    EXPECT_TRUE(
        close(learned[1].grad().view_as(s), of_scale * (s < 0) * -w.amax(2, true) / 4, 1e-5));
    EXPECT_TRUE(
        close(learned[2].grad().view_as(s), of_scale * (s > 0) * -w.amin(2, true) / 4, 1e-5));
  }
}

TEST(Quantizer, OneTraceServesTwentyShapes) {
  constexpr Encoding kEncoding{kSymmetric, 4, 32};
  Quantizer quantizer(kEncoding, {.groups_vary = true});
  for (int64_t i = 1; i <= 20; ++i) {
    const Rounding rounding(i % 2 == 0 ? at::randn({1, i, 7 * i}) : at::randn({3, i, 16 * i}),
                            kEncoding);
    EXPECT_TRUE(quantizer.fake_quantize(rounding).equal(quantizer.quantize(rounding).dequantize()))
        << i;
  }
  EXPECT_EQ(quantizer.reports().at(0).traces, 1);
}

// With short last groups, whole rows, and sizes and counts that fill no vector.
constexpr Encoding kIntegerGrids[] = {
    {kSymmetric, 4, 32}, {kSymmetric, 2, 21}, {kSymmetric, 8, -1}, {kAsymmetric, 3, 48},
    {kAsymmetric, 8, 7}, {kQ41, 4, 32},       {kQ4K, 4, 32},       {kQ6K, 6, 16}};

Quantizer without_kernels(const Encoding& encoding) {
  return {encoding, {.uses_kernels = false, .region = {.enable = false}}};
}

// Its rows range from all zeros, through scales that are subnormal in float16, to large ones.
Tensor varied_weights(int64_t rows) {
  const Tensor w = at::randn({3, rows, 512}) * at::logspace(-7, 3, rows).unsqueeze(1);
  w[0][0].zero_();
  w[1].abs_();
  return w.to(at::kBFloat16).to(at::kFloat);  // It then has ties.
}

TEST(Quantizer, TheKernelsGiveTheReferencesCodes) {
  const Tensor w = varied_weights(47);
  for (const int64_t size : {1, 4, 47, 512}) {
    const auto [low, high] = kernels::find_ranges(w.view({-1, 3, size}));
    const auto [plain_low, plain_high] = kernels::reference::find_ranges(w.view({-1, 3, size}));
    EXPECT_TRUE(low.equal(plain_low) && high.equal(plain_high)) << size;
  }
  for (const Encoding& encoding : kIntegerGrids) {
    const Rounding rounding(w, encoding);
    for (const bool has_learned : {false, true}) {
      if (has_learned) {
        for (const Tensor& each : rounding.learned()) each.detach().add_(at::rand_like(each) - 0.5);
      }
      EXPECT_TRUE(eager(encoding).quantize(rounding).codes.equal(
          without_kernels(encoding).quantize(rounding).codes))
          << formats::Scheme{encoding}.name() << " " << has_learned;
    }
  }
}

TEST(Quantizer, TheKernelsSearchAsWellAsTheReference) {
  const Tensor w = varied_weights(7);
  const Tensor importance = at::rand({3, 512}).pow(4) + 0.01;
  for (const Encoding& encoding : kIntegerGrids) {
    const auto error_of_each_row = [&](Quantizer quantizer) {
      Rounding rounding(w, encoding);
      quantizer.search(rounding, importance);
      const Tensor miss = quantizer.quantize(rounding).dequantize() - w;
      return (miss.square() * importance.unsqueeze(1)).sum(2);
    };
    // They sum in different orders, so they may break a near tie differently.
    EXPECT_TRUE(error_of_each_row(eager(encoding))
                    .allclose(error_of_each_row(without_kernels(encoding)), 1e-3, 0))
        << formats::Scheme{encoding}.name();
  }
}

TEST(Quantizer, RoundingInBandsOfRowsEqualsRoundingTheWholeMatrix) {
  const Tensor w = varied_weights(401).flatten(0, 1);  // More than two bands' worth.
  for (const Encoding& encoding : kIntegerGrids) {
    const bool searches = encoding.grid == kQ6K;
    Quantizer quantizer = eager(encoding);
    Rounding whole(w.unsqueeze(1), encoding);  // Each row then has an importance of its own.
    if (searches) quantizer.search(whole, w.abs());
    EXPECT_TRUE(quantizer.round(w, encoding, searches)
                    .dequantize()
                    .equal(quantizer.quantize(whole).dequantize().transpose(0, 1)))
        << formats::Scheme{encoding}.name();
  }
}

TEST(Quantizer, EveryGridIsCompiledSearchedAndTunedAndEqualsItsCodes) {
  const Tensor w = at::randn({2, 24, 256}) * 0.02;
  const Tensor importance = at::rand({2, 256}).pow(4);
  const Tensor x = at::randn({256, 16});
  for (const Encoding& encoding : kOneOfEachGrid) {
    SCOPED_TRACE(formats::Scheme{encoding}.name());
    Quantizer quantizer(encoding, {.uses_kernels = false});
    Rounding rounding(w, encoding);
    const auto miss = [&] { return quantizer.quantize(rounding).dequantize() - w; };
    const auto weighted = [&] {
      return (miss().square() * importance.unsqueeze(1)).sum().item<double>();
    };
    const double plain = weighted();
    EXPECT_LT((miss().norm() / w.norm()).item<double>(),
              3.0 / (1 << std::min<int64_t>(encoding.bits, 6)));
    quantizer.search(rounding, importance);
    EXPECT_LT(weighted(), plain);

    const double before = miss().matmul(x).norm().item<double>();
    for (int step = 0; step < 40; ++step) {
      const Tensor fake = quantizer.fake_quantize(rounding);
      if (step % 13 == 0) {
        ASSERT_TRUE(fake.equal(quantizer.quantize(rounding).dequantize()));
      }
      (fake - w).matmul(x).square().sum().backward();
      step_by_signs(rounding, 0.02 * (1 - step / 40.0));
    }
    EXPECT_LT(miss().matmul(x).norm().item<double>(), before);
    for (const compile::RegionReport& region : quantizer.reports()) {
      EXPECT_EQ(region.traces, 1) << region.name;
      EXPECT_THAT(region.fallback_reasons, ElementsAre()) << region.name;
    }
  }
}

}  // namespace
}  // namespace switchyard::test
