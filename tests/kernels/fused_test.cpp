// The products that gather and sum rows, those that write in place, and the attention loops.
#include <random>

#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/permute.h"
#include "kernels/routed_matmul.h"
#include "tests/compile/compare.h"
#include "tests/kernels/variety.h"

namespace switchyard::test {
namespace {

namespace plain = kernels::reference;

// Empty groups, a crowded one, and three rows that belong to none.
struct Routing {
  explicit Routing(const std::vector<int64_t>& counts)
      : offsets(at::tensor(counts, at::kLong).cumsum(0).to(at::kInt)),
        rows(at::randint(kTokens, {offsets[-1].item<int64_t>() + 3}, at::kLong)) {}

  static constexpr int64_t kTokens = 41;
  Tensor offsets;
  Tensor rows;
};

TEST(RoutedProducts, MatchTheirReferencesOnOddSizesOnEveryProcessor) {
  on_every_processor([] {
    for (const auto& counts : {std::vector<int64_t>{0, 0}, {1}, {5, 0, 7, 0}, {290, 0, 1, 13}}) {
      for (const auto& [width, hidden] : {std::pair(1, 1), {128, 17}, {251, 270}}) {
        const auto [offsets, rows] = Routing(counts);
        const Tensor x = at::randn({Routing::kTokens, width});
        const Tensor w = at::randn({std::ssize(counts), hidden, width});
        const Tensors h = at::randn({2, rows.size(0), hidden}).unbind();
        const Tensor gathered = plain::gather_rows(x, rows);
        const auto expect = [](const std::function<Tensor()>& fast, const Tensor& want) {
          poison_free_memory();
          EXPECT_TRUE(close(fast(), want, 3e-6));
        };
        expect(std::bind_front(kernels::routed_mm, x, rows, w.mT(), offsets),
               plain::grouped_mm(gathered, w.mT(), offsets));
        expect(std::bind_front(kernels::routed_outer, h[0], std::nullopt, x, rows, offsets),
               plain::grouped_outer(h[0], gathered, offsets));
        expect(std::bind_front(kernels::routed_outer, x, rows, h[0], std::nullopt, offsets),
               plain::grouped_outer(gathered, h[0], offsets));
        expect(std::bind_front(kernels::combined_mm, h, Tensors{w, w}, offsets, rows, x.size(0)),
               plain::sum_rows(plain::grouped_mm(h[0] + h[1], w, offsets), rows, x.size(0)));
      }
    }
  });
}

TEST(RoutedProducts, RefuseARowOutsideTheTokens) {
  const Tensor x = at::ones({1, 128});
  const Tensor w = at::ones({1, 128, 128});
  const Tensor offsets = at::ones({1}, at::kInt);
  const Tensor rows = at::ones({1}, at::kLong);
  EXPECT_THROW(kernels::routed_mm(x, rows, w, offsets), c10::IndexError);
  EXPECT_THROW(kernels::combined_mm({x}, {w}, offsets, rows, 1), c10::IndexError);
}

TEST(RoutedProducts, ARegionNeverCopiesTheTokens) {
  const Routing routing({9, 0, 30});
  const Function experts = [](const Tensors& in) {
    const Tensor x = kernels::gather_rows(in[0], in[4]);
    const Tensor h = at::silu(kernels::grouped_mm(x, in[1].mT(), in[5])) *
                     kernels::grouped_mm(x, in[2].mT(), in[5]);
    return Tensors{kernels::sum_rows(kernels::grouped_mm(h, in[3].mT(), in[5]), in[4], 41)};
  };
  Region region("experts", experts);
  EXPECT_TRUE(agree(std::ref(region), experts,
                    {leaf({41, 128}), leaf({3, 20, 128}), leaf({3, 20, 128}), leaf({3, 128, 20}),
                     routing.rows, routing.offsets},
                    1e-5));
  const compile::RegionReport report = region.reports().at(0);
  for (const auto& steps : {report.forward, report.backward}) {
    EXPECT_THAT(steps, ::testing::Contains("switchyard::combined_mm"));
    EXPECT_THAT(steps, ::testing::Each(::testing::Not(::testing::EndsWith("_rows"))));
  }
}

TEST(MmInto, ReplacesOrAdds) {
  for (const int64_t depth : {0, 7, 300}) {
    const Tensor a = at::randn({13, depth});
    const Tensor b = at::randn({depth, 19});
    const Tensor out = at::full({13, 19}, NAN);
    kernels::mm_into(out, false, a, b);
    kernels::mm_into(out, true, a, b);
    EXPECT_TRUE(close(out, 2 * a.mm(b), 2e-6));
  }
}

TEST(SimdAttention, MatchesTheReferenceOnOddSizesOnEveryProcessor) {
  on_every_processor([] {
    std::mt19937 random(3);
    const auto any = [&](std::initializer_list<int64_t> all) {
      return all.begin()[random() % all.size()];
    };
    for (int trial = 0; trial < 12; ++trial) {
      const int64_t queries = any({2, 17, 97, 200});
      const int64_t keys = queries + any({0, 101});
      const int64_t groups = any({1, 3});
      const int64_t width = any({3, 32, 70});
      const kernels::AttentionOptions options{
          .positions_BN = (at::arange(keys) % any({50, 1000})).unsqueeze(0),
          .window = any({0, 5, 120})};
      const auto with = [&](decltype(kernels::causal_attention)* attend) {
        return [&options, attend](const Tensors& in) {
          poison_free_memory();
          return Tensors{attend(in[0], in[1], in[2], options)};
        };
      };
      EXPECT_TRUE(agree(with(kernels::causal_attention), with(plain::causal_attention),
                        {leaf({1, 3, queries, width}), leaf({1, groups, keys, width}),
                         leaf({1, groups, keys, any({width, 9})})},
                        1e-5))
          << "trial " << trial;
    }
  });
}

TEST(SimdAttention, LargeScoresStayFiniteAndANanShows) {
  const Tensor x = at::randn({1, 2, 130, 8}) * 100;
  EXPECT_TRUE(close(kernels::causal_attention(x, x, x), plain::causal_attention(x, x, x), 1e-3));
  const Tensor q = x.clone();
  q[0][1][70][3] = NAN;
  EXPECT_EQ(kernels::causal_attention(q, x, x).isnan().sum().item<int64_t>(), 8);
}

TEST(GradientHome, ACompiledBackwardWritesThenAddsInPlaceUnlessGradientsAreAskedFor) {
  struct Layer : nn::Module {
    nn::Parameter& weight = add_parameter("weight", at::empty({5, 7}));
    Tensors forward(const Tensors& in) const { return {kernels::linear(in[0], *weight)}; }
  } layer;
  nn::FlatBuffer buffer(layer.named_parameters(), at::kFloat);
  buffer.values().normal_();
  buffer.make_trainable();
  buffer.open_gradients();
  buffer.gradients().fill_(NAN);
  Region region("linear", &Layer::forward);
  const Tensor x = at::randn({3, 7});
  const Tensor want = x.sum(0).expand({5, 7});
  EXPECT_TRUE(
      close(torch::autograd::grad({region(layer, {x})[0].sum()}, {*layer.weight})[0], want, 1e-6));
  EXPECT_FALSE(layer.weight->grad().defined());
  for (const int passes : {1, 2}) {
    region(layer, {x})[0].sum().backward();
    EXPECT_TRUE(close(buffer.part(buffer.gradients(), 0), passes * want, 1e-6));
  }

  layer.weight->register_hook([](const Tensor& gradient) { return 3 * gradient; });
  region(layer, {x})[0].sum().backward();
  EXPECT_TRUE(close(buffer.part(buffer.gradients(), 0), 5 * want, 1e-6)) << "a hook has its say";
}

}  // namespace
}  // namespace switchyard::test
