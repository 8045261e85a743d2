// The passes, their verifier, and the generated code.
#include "compile/passes/passes.h"

#include "compile/ir/graph_check.h"
#include "compile/passes/schedule.h"
#include "compile/trace/trace.h"
#include "kernels/allocator.h"
#include "models/layers/experts.h"
#include "quantize/tuning/quantizer.h"
#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using Steps = std::vector<std::string>;

compile::RegionReport report_of(const Function& function, const Tensors& inputs) {
  Region region("r", function);
  EXPECT_TRUE(agree(std::ref(region), function, inputs, 1e-5));
  return region.reports().at(0);
}

TEST(Passes, DeadAndRepeatedWorkGoesButRandomDrawsAndSeparateResultsStay) {
  const compile::RegionReport report = report_of(
      [](const Tensors& in) {
        in[0].cos().mm(in[0]);
        at::rand({2});
        const Tensor noise = at::rand_like(in[0]) - at::rand_like(in[0]);
        return Tensors{in[0].mm(in[0]) + in[0].mm(in[0]) * noise, in[0] * 0.1, in[0] * 0.1000001};
      },
      {at::randn({3, 3})});
  EXPECT_THAT(report.forward, ElementsAre("aten::rand", "aten::rand_like", "aten::rand_like",
                                          "aten::mm", "kernel", "kernel"));

  const Tensors twins = Region(
      "r", [](const Tensors& in) { return Tensors{in[0].sin(), in[0].sin()}; })({at::ones({2})});
  EXPECT_FALSE(twins[0].is_alias_of(twins[1]));
}

TEST(Passes, ResultsTakeTheMemoryOfOperandsThatAreDone) {
  Region region("r", [](const Tensors& in) {
    Tensor y = in[0].sin().exp() + 1;
    y.select(1, 0).zero_();
    return Tensors{y.cos_().softmax(-1)};
  });
  const Tensor x = at::randn({1024, 256});
  region({x});
  const size_t before = kernels::allocated_bytes();
  kernels::take_peak_bytes();
  region({x});
  EXPECT_EQ(kernels::take_peak_bytes() - before, x.nbytes());
}

TEST(Passes, TheVerifierNamesThePassAndTheFault) {
  nn::Module none;
  const Tensors inputs{at::ones({4})};
  const compile::Body body = [](nn::Module&, const Tensors& in) {
    return Tensors{in[0].sin().cos_().slice(0, 2).exp()};
  };
  const compile::JointGraph traced =
      compile::trace(body, none,
                     compile::make_signature({inputs, none, {}}, compile::ShapePolicy::kStatic, {}),
                     {})
          .joint;
  const auto after = [&](const std::function<void(compile::JointGraph&)>& pass) -> std::string {
    compile::JointGraph joint = traced;
    compile::functionalize(joint);
    pass(joint);
    try {
      compile::check_graph(joint.graph, joint.given(), joint.results(), {}, "mine");
    } catch (const compile::BrokenGraphError& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_EQ(after([](auto&) {}), "");
  EXPECT_THAT(after([&](auto& joint) { joint = traced; }),
              AllOf(HasSubstr("pass mine"), HasSubstr("still writes in place")));
  EXPECT_THAT(after([](auto& joint) { std::ranges::reverse(joint.graph.nodes); }),
              HasSubstr("comes before the making"));
  EXPECT_THAT(after([](auto& joint) { joint.graph.nodes.pop_back(); }),
              HasSubstr("nothing makes the result"));
  EXPECT_THAT(after([](auto& joint) { joint.graph.nodes.push_back(joint.graph.nodes[0]); }),
              HasSubstr("not the only one"));
  EXPECT_THAT(after([](compile::JointGraph& joint) {
                std::get<compile::View>(joint.graph.nodes[2].arguments[0].content).layout.offset =
                    3;
              }),
              HasSubstr("aten::exp reads outside"));

  std::vector<compile::Step> steps = compile::schedule(traced.graph, traced.results(), 0, "k");
  steps[0].last_uses.push_back(traced.graph.nodes[0].outputs[0]);
  EXPECT_THROW(compile::check_schedule(traced.graph, steps, "mine"), compile::BrokenGraphError);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight) {
  const Tensor wide = x.scalar_type() == at::kDouble ? x : x.to(at::kFloat);
  return weight * (wide * at::rsqrt(wide.square().mean(-1, true) + 1e-6)).to(x.scalar_type());
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const Tensor halves = x.unflatten(-1, {2, -1});
  return (halves * cos + halves.flip(-2) * sin).flatten(-2);
}

TEST(Fusion, TheUsualLayersAreOneOrTwoKernelsEachWay) {
  const auto expect = [](const Function& function, const Tensors& inputs, const Steps& forward,
                         const Steps& backward) {
    const compile::RegionReport report = report_of(function, inputs);
    EXPECT_THAT(report.forward, ::testing::UnorderedElementsAreArray(forward));
    EXPECT_THAT(report.backward, ::testing::UnorderedElementsAreArray(backward));
  };
  const Tensor x = leaf({5, 4, 16});
  const Tensor w = leaf({16});
  const Steps one{"kernel"};
  expect([](const Tensors& in) { return Tensors{rms_norm(in[0], in[1])}; }, {x, w}, one,
         {"kernel", "aten::sum"});
  expect([](const Tensors& in) { return Tensors{at::layer_norm(in[0], {16}, in[1])}; }, {x, w}, one,
         {"kernel", "aten::sum"});
  expect([](const Tensors& in) { return Tensors{at::silu(in[0]) * in[1]}; }, {x, leaf({5, 4, 16})},
         one, one);
  expect([](const Tensors& in) { return Tensors{at::gelu(in[0])}; }, {x}, one, one);
  expect([](const Tensors& in) { return Tensors{rope(in[0], in[1], in[2])}; },
         {x, at::randn({5, 1, 1, 8}), at::randn({5, 1, 2, 8})}, one, one);
  expect(
      [](const Tensors& in) {
        const Tensor score = in[0].softmax(-1);
        const Tensor gate = score.gather(-1, std::get<1>(score.detach().topk(2)));
        return Tensors{gate / gate.sum(-1, true)};
      },
      {x}, {"kernel", "aten::topk", "aten::gather", "kernel"},
      {"kernel", /* zeros for */ "kernel", "aten::scatter_add", "kernel"});

  constexpr formats::Encoding kEncoding{.group_size = 32};
  quantize::Quantizer quantizer(kEncoding, {});
  quantizer.fake_quantize(quantize::Rounding(at::randn({1, 8, 64}), kEncoding));
  EXPECT_EQ(quantizer.reports().at(0).forward, one);
  EXPECT_EQ(quantizer.reports().at(0).backward, one);
}

// Five roundings of 2^-9 each act on terms that are together at most sqrt(2) times the largest
// normed element. Fused code makes the same five, so it can differ only by the order of a sum.
TEST(Fusion, NormThenRopeInBFloat16MeetsItsBoundFusedAndUnfused) {
  const Function function = [](const Tensors& in) {
    return Tensors{rope(rms_norm(in[0], in[1]), in[2], in[3])};
  };
  const Tensor angle = at::rand({512, 1, 32}) * 6;
  Tensors narrow{at::randn({512, 64}), at::randn({64}), angle.cos(),
                 at::cat({-angle.sin(), angle.sin()}, 1)};
  Tensors wide;
  for (Tensor& x : narrow) {
    x = x.to(at::kBFloat16);
    wide.push_back(x.to(at::kDouble));
  }
  const Tensor exact = function(wide)[0];
  const Tensor bound =
      rms_norm(wide[0], wide[1]).abs().amax(1, true) * (5 * 0x1p-9 * std::sqrt(2.0));
  const Tensor unfused = function(narrow)[0];
  const Tensor fused = Region("r", function)(narrow)[0];
  for (const Tensor& got : {unfused, fused})
    EXPECT_TRUE(((got - exact).abs() <= bound).all().item<bool>());
  EXPECT_LT(fused.ne(unfused).to(at::kDouble).mean().item<double>(), 1e-3);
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
                   (in[0].to(at::kBFloat16) * 1.3).to(at::kFloat) * 3,
                   in[0].to(at::kBFloat16) - 1.003};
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

TEST(Fusion, LogTanhAndErfAreWithinFourUlpAndKeepSpecialValues) {
  const Tensor x = at::cat({awkward_floats(), at::linspace(-6, 6, 200'001)});
  const Function all = [](const Tensors& in) {
    return Tensors{in[0].log(), in[0].tanh(), in[0].erf()};
  };
  const Tensors got = Region("all", all)({x});
  const Tensors want = all({x.to(at::kDouble)});
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(got[i].to(at::kDouble).allclose(want[i], 4 * 0x1p-23, 2e-45, /*equal_nan=*/true))
        << i;
  }
}

auto mismatch(const std::string& text) {
  return ::testing::ThrowsMessage<compile::MismatchError>(HasSubstr(text));
}

TEST(Verify, NamesTheOperatorThatAnUnguardedValueReached) {
  double scale = 2;
  const Function function = [&](const Tensors& in) {
    return Tensors{at::dropout(in[0].sin() * scale, 0.5, true).exp()};
  };
  Region region("r", function, {.verify = true, .pure = true});
  EXPECT_TRUE(agree(std::ref(region), function, {leaf({30})}, 1e-6)) << "it draws nothing itself";
  scale = 2.0000001;
  EXPECT_THAT([&] { region({leaf({30})}); },
              mismatch("operator 1 was traced as aten::mul.Scalar(v1, 2.)"));

  Region watched("r", function,
                 {.verify = true, .watches = {{"scale", [&] { return scale; }}}, .pure = true});
  for (const double value : {3.0, 4.0}) {
    scale = value;
    EXPECT_TRUE(agree(std::ref(watched), function, {leaf({30})}, 1e-6));
  }
}

TEST(Verify, NamesTheOperatorThatWasMiscompiledInEitherDirection) {
  const Scratch scratch;
  const ScopedVariable cache("SWITCHYARD_CACHE", scratch / "cache");
  const Function function = [](const Tensors& in) {
    return Tensors{at::silu(in[0].mm(in[0])).rsqrt().nan_to_num()};
  };
  const std::pair<const char*, const char*> faults[] = {
      {"s|1 / sqrt|2 / sqrt|", "in the forward, the generated code for aten::rsqrt"},
      {"s|grad . s . |grad * |", "in the backward, the generated code for aten::silu_backward"}};
  for (const auto& [edit, message] : faults) {
    const fs::path wrapper = scratch.write(
        fmt::format("cxx{}", std::strlen(message)),
        fmt::format("#!/bin/sh\nfor f; do case $f in *.cpp) sed -i '{}' \"$f\";; esac; done\n"
                    "[ \"$1\" = --version ] && echo \"$0\"\nexec '{}' \"$@\"\n",
                    edit, SWITCHYARD_HOST_CXX));
    fs::permissions(wrapper, fs::perms::owner_all);
    const ScopedVariable compiler("SWITCHYARD_CXX", wrapper);
    EXPECT_THAT(
        [&] { Region("r", function, {.verify = true})({at::rand({3, 3}).requires_grad_()}); },
        mismatch(message));
  }
}

}  // namespace
}  // namespace switchyard::test
