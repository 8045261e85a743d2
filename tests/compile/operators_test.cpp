// Compiled code gives eager code's results and gradients.
#include <torch/csrc/autograd/custom_function.h>

#include <random>

#include "compile/region.h"
#include "compile/symbolic.h"
#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using compile::Region;
using X = const Tensor&;

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(torch::autograd::AutogradContext* context, X x) {
    context->save_for_backward({x});
    return x * x * x;
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    return {grads[0] * 3 * context->get_saved_variables()[0].square()};
  }
};

// From x and y of shape [rows, 12], and w of shape [12, 12].
struct Case {
  const char* name;
  Tensor (*function)(X x, X y, X w);
};

Tensor labels_for(X x) { return x.argmax(1).masked_fill(x.select(1, 0) > 1, -100); }

const Case kCases[] = {
    {"swiglu", [](X x, X y, X) { return at::silu(x) * y; }},
    {"rms_norm",
     [](X x, X, X w) { return x * at::rsqrt(x.square().mean(-1, true) + 1e-6) * w[0]; }},
    {"softmax_topk", [](X x, X, X) { return std::get<0>(x.softmax(-1).topk(3)); }},
    {"cross_entropy",
     [](X x, X y, X) { return at::cross_entropy_loss(x, labels_for(y), {}, at::Reduction::Sum); }},
    {"cross_entropy_per_row",
     [](X x, X y, X) { return at::cross_entropy_loss(x, labels_for(y), {}, at::Reduction::None); }},
    {"linear", [](X x, X, X w) { return at::linear(x, w, w[1]).relu().matmul(w); }},
    {"rope",
     [](X x, X, X w) {
       return (x.unflatten(1, {2, 6}).flip(1) * w[0].view({2, 6})).flatten(1) + x;
     }},
    {"flip_rows", [](X x, X y, X) { return (x * 2).flip(0) - y; }},
    {"chunk_cat",
     [](X x, X y, X) { return at::cat({x.chunk(2, 1)[1].sigmoid(), y.slice(1, 0, 12, 2)}, 1); }},
    {"slice_rows", [](X x, X, X) { return x.exp().slice(0, 1) * 3; }},
    {"transposed", [](X x, X y, X) { return (x.t() * 2 + y.t().tanh()).t().reshape({-1}); }},
    {"square_transpose",
     [](X x, X, X w) {
       const Tensor m = w * 2;
       return x.matmul(m + m.t());
     }},
    {"column_sum", [](X x, X y, X) { return y - x.sum(0, true) / at::Scalar(x.sym_size(0) + 1); }},
    {"row_sum_dropped",
     [](X x, X y, X) { return y * x.abs().sum(1).unsqueeze(1) + x.amin(1, true); }},
    {"one_column",
     [](X x, X, X) {
       const Tensor e = x.exp();
       return e / e.slice(1, 3, 4);
     }},
    {"masks",
     [](X x, X y, X) {
       return at::where((x > 0) & ~(y >= x), x.clamp(-0.5, 0.5), at::maximum(x, y));
     }},
    {"in_place", [](X x, X y, X) { return (x * 2).add_(y, 3).mul_(0.5).masked_fill_(y < 0, 1); }},
    {"in_place_on_a_slice",
     [](X x, X y, X) {
       Tensor h = x * 2;
       const Tensor seen_later = h.slice(1, 2, 8);
       h.slice(1, 0, 4).mul_(0.5);
       h.select(1, 5).copy_(y.select(1, 0));
       return h + seen_later.sum(1, true);
     }},
    {"gather_scatter",
     [](X x, X y, X) {
       const Tensor i = y.argsort(int64_t{1});
       return y.scatter_add(1, i, x.gather(1, i));
     }},
    {"custom_function", [](X x, X y, X) { return Cube::apply(x + y); }},
    {"dropout_mask", [](X x, X, X) { return x * at::empty_like(x).bernoulli_(0.5); }},
    {"float64", [](X x, X y, X) { return (x.to(at::kDouble).exp() + y).sum(-1); }},
    {"identity", [](X x, X, X) { return x; }},
    {"view_of_input", [](X x, X, X) { return x.select(1, 2); }},
};

class Operators : public ::testing::TestWithParam<Case> {};

TEST_P(Operators, OneTraceServesEveryRowCount) {
  const Function eager = [](const Tensors& in) {
    return Tensors{GetParam().function(in[0], in[1], in[2])};
  };
  for (const std::vector<int64_t>& counts :
       {std::vector<int64_t>{5, 0, 1, 12, 3000}, {0, 7}, {1, 7}}) {
    Region region("r", eager);
    for (const int64_t rows : counts) {
      const Tensors inputs{leaf({rows, 12}), leaf({rows, 12}), leaf({12, 12})};
      compile::mark_dynamic(inputs[0], 0);
      compile::mark_dynamic(inputs[1], 0);
      EXPECT_TRUE(agree(std::ref(region), eager, inputs, 1e-5)) << rows << " rows";
    }
    const compile::RegionReport report = region.reports().at(0);
    EXPECT_EQ(report.traces, 1) << ::testing::PrintToString(report.recompiles);
    EXPECT_EQ(report.fallbacks, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, Operators, ::testing::ValuesIn(kCases),
                         [](const auto& info) { return std::string(info.param.name); });

TEST(Fusion, RandomProgramsMatchEager) {
  using Op = Tensor (*)(X, X);
  static const Op kOps[] = {[](X a, X b) { return a + b; },
                            [](X a, X b) { return a * b.sigmoid(); },
                            [](X a, X b) { return a - 0.5 * at::silu(b); },
                            [](X a, X b) { return a / (b.square() + 1).sqrt(); },
                            [](X a, X b) { return a * b.mean(-1, true); },
                            [](X a, X b) { return a + b.softmax(-1); },
                            [](X a, X b) { return a + b.sum(1, true) * 0.1; },
                            [](X a, X b) { return a + b.transpose(1, 2); },
                            [](X a, X b) { return a.sin() + b.flip(1); },
                            [](X a, X b) { return a + b.select(2, 1).unsqueeze(1); },
                            [](X a, X b) { return a.detach() * b; },
                            [](X a, X b) { return a.flatten(1).cos().view_as(b) - b; },
                            [](X a, X b) { return at::bmm(a, b) * 0.2; },
                            [](X a, X b) {
                              Tensor c = a + 1;
                              c.slice(2, 1, 4).add_(b.slice(2, 0, 3));
                              return c;
                            }};
  for (uint32_t seed = 0; seed < 12; ++seed) {
    const Function program = [seed](const Tensors& inputs) {
      std::mt19937 random(seed);
      Tensors values = inputs;
      for (int i = 0; i < 10; ++i) {
        const Op op = kOps[random() % std::size(kOps)];
        const Tensor a = values[values.size() - 1 - random() % 2];
        values.push_back(op(a, values[random() % values.size()]));
      }
      return Tensors{values.back(), values[values.size() / 2]};
    };
    Region region("random", program);
    for (const int64_t rows : {4, 0, 1, 9}) {
      const Tensors inputs{leaf({rows, 9, 9}), leaf({rows, 9, 9})};
      for (const Tensor& input : inputs) compile::mark_dynamic(input, 0);
      EXPECT_TRUE(agree(std::ref(region), program, inputs, 1e-5))
          << "seed " << seed << ", " << rows << " rows";
    }
    EXPECT_EQ(region.reports().at(0).fallbacks, 0) << "seed " << seed;
  }
}

TEST(Fusion, NormAndSwigluAreOneKernelEachWay) {
  Region region("r", [](const Tensors& in) {
    return Tensors{at::silu(in[0] * at::rsqrt(in[0].square().mean(-1, true) + 1e-6)) * in[1]};
  });
  region({leaf({4, 16}), leaf({4, 16})});
  EXPECT_EQ(region.reports().at(0).kernels, 2);
}

Tensor awkward_floats() {
  const Tensor special = at::tensor(
      {0.0F, -0.0F, INFINITY, -INFINITY, NAN, 65504.F, 65519.F, 65520.F, 6e-8F, 2.9e-8F});
  // Every half, the midpoints between neighbours, and random bit patterns.
  const Tensor halves = at::arange(-32768, 32768).to(at::kShort).view(at::kHalf).to(at::kFloat);
  const Tensor patterns = at::randint(INT32_MIN, INT32_MAX, {100'000}, at::kInt).view(at::kFloat);
  return at::cat({special, halves, (halves + halves.roll(1)) / 2, patterns});
}

TEST(Fusion, RoundsToSixteenBitsExactlyAsEagerDoes) {
  const Function casts = [](const Tensors& in) {
    return Tensors{in[0].to(at::kHalf), in[0].to(at::kBFloat16), in[0].to(at::kHalf).to(at::kFloat),
                   (in[0].to(at::kBFloat16) * 1.3).to(at::kFloat) * 3};
  };
  const Tensor x = awkward_floats();
  const Tensors got = Region("casts", casts)({x});
  const Tensors want = casts({x});
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(got[i].allclose(want[i], 0, 0, /*equal_nan=*/true)) << i;
}

TEST(Fusion, ExpIsWithinTwoUlpAndKeepsSpecialValues) {
  const Tensor x = at::cat({awkward_floats(), at::linspace(-90, 90, 100'001)});
  const Tensor got = Region("exp", [](const Tensors& in) { return Tensors{in[0].exp()}; })({x})[0];
  const Tensor want = x.to(at::kDouble).exp().to(at::kFloat);
  EXPECT_TRUE(
      got.allclose(want, 2 * 0x1p-23, /*atol: subnormals are 0*/ 1.2e-38, /*equal_nan=*/true));
}

TEST(Fusion, ANanSurvivesMaximaAndClamps) {
  const Function function = [](const Tensors& in) {
    return Tensors{in[0].amax(1), in[0].clamp(0, 1), in[0].relu()};
  };
  const Tensor x = at::randn({20, 20}).fill_diagonal_(NAN);
  const Tensors got = Region("nan", function)({x});
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(got[i].isnan().equal(function({x})[i].isnan())) << i;
}

TEST(Symbolic, SimplifyingNeverChangesAValue) {
  using compile::Expr;
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<int64_t> symbols{static_cast<int64_t>(random() % 5),
                                       static_cast<int64_t>(random() % 5)};
    std::vector<std::pair<Expr, int64_t>> known{
        {Expr::symbol(0), symbols[0]}, {Expr::symbol(1), symbols[1]}, {2, 2}, {-3, -3}};
    for (int step = 0; step < 6; ++step) {
      const auto [a, x] = known[random() % known.size()];
      const auto [b, y] = known[random() % known.size()];
      const std::pair<Expr, int64_t> choices[] = {
          {a + b, x + y},
          {a - b, x - y},
          {a * b, x * y},
          {min(a, b), std::min(x, y)},
          {max(a, b), std::max(x, y)},
          {floordiv(a, 2), static_cast<int64_t>(std::floor(static_cast<double>(x) / 2))}};
      known.push_back(choices[random() % std::size(choices)]);
      ASSERT_EQ(known.back().first.eval(symbols), known.back().second) << known.back().first.str();
      ASSERT_EQ(compile::Condition::less(a, b).eval(symbols), x < y) << a.str() << " < " << b.str();
      ASSERT_EQ(compile::Condition::equal(a, b).eval(symbols), x == y)
          << a.str() << " == " << b.str();
    }
  }
}

}  // namespace
}  // namespace switchyard::test
