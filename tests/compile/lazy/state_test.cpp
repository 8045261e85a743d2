// Code that reads plain C++ state, which differs between layers or changes between calls.
#include <torch/version.h>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include "compile/checkpoint.h"
#include "tests/compile/lazy/scenario.h"

namespace switchyard::test::lazy {
namespace {

struct DepthScaled : nn::Module {
  explicit DepthScaled(double depth) : scale(1 / std::sqrt(2 * depth)) {}
  Tensors forward(const Tensors& in) const {
    ++runs;
    return {in[0] + in[0].mm(*weight) * scale};
  }

  nn::Parameter& weight = add_parameter("weight", leaf({4, 4}));
  double scale;
  mutable int runs = 0;
};

void train_a_stack(Trial& t, int64_t layers, const std::function<double(int64_t)>& depth,
                   bool checkpointed = false, compile::RegionOptions options = {}) {
  std::deque<DepthScaled> stack;
  Tensors weights;
  for (int64_t i = 0; i < layers; ++i) weights.push_back(*stack.emplace_back(depth(i)).weight);
  Region& region = t.region(&DepthScaled::forward, std::move(options));
  const auto model = [&](Tensor x) {
    for (DepthScaled& layer : stack) {
      const Function call = [&](const Tensors& in) { return region(layer, in); };
      x = (checkpointed ? compile::checkpoint(call, {x}) : call({x}))[0];
    }
    return x;
  };
  t.repeat(model, [] {}, weights);
}

double by_layer(int64_t layer) { return static_cast<double>(layer + 1); }

SCENARIO(Members, EqualLayersShareAGraph, compiles()) {
  train_a_stack(t, 3, [](int64_t) { return 1; });
}

SCENARIO(Members, AScaleByDepthBecomesAnInputOfTheGraph, compiles(2)) {
  train_a_stack(t, 12, by_layer);
}

SCENARIO(Members, AScaleByDepthUnderCheckpoints, compiles(2)) {
  train_a_stack(t, 4, by_layer, true);
}

SCENARIO(Members, AScaleByDepthIsVerified, compiles(2)) {
  train_a_stack(t, 3, by_layer, false, {.verify = true});
}

SCENARIO(Members, ATemperatureThatAlwaysChangesCompilesTwice, compiles(2)) {
  double temperature = 1;
  t.repeat(t.unary([&](X x) { return x / temperature; }), [&] { temperature *= 0.9; }, {}, 20);
}

SCENARIO(Members, AChangeInTheLastBitOrTheSignOfZeroIsSeen, compiles(2)) {
  double number = 0;
  const auto layer = t.unary([&](X x) { return at::full_like(x, number); });
  for (const double next : {0.0, -0.0, 1.0, std::nextafter(1.0, 2.0)}) {
    number = next;
    const Tensor y = layer(at::ones({1}, at::kDouble));
    t.note(y.signbit().to(at::kFloat) + y.eq(1));
  }
}

SCENARIO(Members, AnIntegerThatTurnsRealChangesTheDtype, compiles(2)) {
  at::Scalar factor = 2;
  const auto layer = t.unary([&](X x) { return x * factor; });
  t.note(layer(at::arange(3)).is_floating_point());
  factor = 2.0;
  t.note(layer(at::arange(3)).is_floating_point());
}

SCENARIO(Members, ANumberThatCannotBeDynamicStopsAtTheLimit, eager("limit of 2 recompiles")) {
  double p = 0.1;
  t.repeat(
      t.unary([&](X x) { return at::dropout(x, p, true); }, {.recompile_limit = 2}),
      [&] { p += 0.1; }, {}, 5);
}

// In LibTorch 2.11, the derivative of pow reads its exponent as a plain number.
SCENARIO(Members, AChangingExponent, compiles(TORCH_VERSION_MINOR == 11 ? 3 : 2)) {
  double power = 2;
  t.repeat(t.unary([&](X x) { return x.pow(power); }), [&] { power += 1; });
}

SCENARIO(Members, AFlagChoosesABranch, compiles(2)) {
  bool flag = false;
  t.repeat(
      t.unary([&](X x) { return flag ? x.mm(x) : x.t().mm(x); }), [&] { flag = !flag; }, {}, 5);
}

SCENARIO(Members, AFlagChoosesOnlyWhatIsReturned, compiles(2)) {
  bool flag = false;
  const auto layer = [&](X x) {
    const Tensors both{x.mm(x), x.t().mm(x)};
    return both[flag];
  };
  t.repeat(t.unary(layer), [&] { flag = !flag; });
}

SCENARIO(Members, AFlagChoosesOnlyTheGradMode, compiles(2)) {
  bool frozen = false;
  const auto layer = [&](X x) {
    const Tensor gate = [&] {
      const at::AutoGradMode mode(!frozen);
      return x.mm(x);
    }();
    return gate.mm(x);
  };
  t.repeat(t.unary(layer), [&] { frozen = !frozen; });
}

SCENARIO(Members, ALoopCountGrows, compiles(3)) {
  int loops = 1;
  const auto layer = [&](Tensor x) {
    for (int i = 0; i < loops; ++i) x = x.mm(x);
    return x;
  };
  t.repeat(t.unary(layer), [&] { ++loops; });
}

SCENARIO(Members, AWindowSlides, compiles(3)) {
  int64_t start = 0;
  t.repeat(t.unary([&](X x) { return x.narrow(0, start, 2).mm(x); }), [&] { ++start; });
}

SCENARIO(Members, AnActivationIsSwapped, compiles(2)) {
  std::function<Tensor(X)> activation = [](X x) { return x.relu(); };
  t.repeat(t.unary([&](X x) { return activation(x); }),
           [&] { activation = [](X x) { return x.tanh(); }; });
}

SCENARIO(Members, AStringChoosesTheRounding, compiles(2)) {
  std::string mode = "floor";
  const auto layer = t.unary([&](X x) { return at::div(x, 2, mode); });
  t.note(layer(at::arange(-3, 3)));
  mode = "trunc";
  t.note(layer(at::arange(-3, 3)));
}

SCENARIO(Members, AnotherModulesAttribute, compiles(2)) {
  nn::Module other;
  nn::Attr<double>& scale = other.add_attr("scale", 2.0);
  t.repeat(t.unary([&](X x) { return x / *scale; }), [&] { scale.set(*scale + 1); });
}

SCENARIO(Members, LayersAreDroppedByDrawsOnTheHost, compiles(2)) {
  const auto layer = [](X x) {
    const auto draw = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>()->random();
    return draw % 2 == 0 ? x.mm(x) : x;
  };
  t.repeat(t.unary(layer), [] {}, {}, 8);
}

SCENARIO(Members, ANumberChangesWhileSizesDo, compiles(2)) {
  double scale = 1;
  const auto layer = t.unary([&](X x) { return x.view_symint({x.sym_size(0) * 2, 2}) * scale; });
  for (const int64_t rows : {3, 0, 1, 7, 7}) {
    const Tensor x = leaf({rows, 4});
    compile::mark_dynamic(x, 0);
    t.train(layer(x), {x});
    scale += 1;
  }
}

SCENARIO(Members, AnInnerRegionOrCheckpointReadsAMember, compiles(2)) {
  double scale = 1;
  const auto inner = t.unary([&](X x) { return x / scale; });
  const Function twice = [&](const Tensors& in) { return Tensors{inner(inner(in[0]))}; };
  t.repeat(t.unary([&](X x) { return compile::checkpoint(twice, {x})[0]; }), [&] { scale += 1; });
}

SCENARIO(Replaced, AParameterIsRebound, compiles()) {
  DepthScaled layer(1);
  Region& region = t.region(&DepthScaled::forward);
  for (int call = 0; call < 3; ++call) {
    const Tensor old = layer.weight.bind(leaf({4, 4}));
    t.train(region(layer, {at::randn({4, 4})})[0], {*layer.weight, old});
  }
}

SCENARIO(Replaced, ACaptureGetsOtherDataOfAnotherSize, compiles(2)) {
  const Tensor w = leaf({4, 4});
  t.repeat(t.unary([&](X x) { return x.mm(w); }, {.captures = {w}}),
           [&] { w.set_data(at::randn({4, 2})); }, {w});
}

SCENARIO(Replaced, ACapturedVariableIsAssigned, eager("not an argument")) {
  Tensor w = leaf({4, 4});
  const auto layer = t.unary([&](X x) { return x.mm(w); }, {.captures = {w}});
  for (int call = 0; call < 3; ++call) {
    t.train(layer(at::randn({4, 4})), {w});
    w = leaf({4, 4});
  }
}

SCENARIO(Replaced, TwoCapturesChangePlaces, compiles(2)) {
  Tensor a = leaf({4, 4});
  Tensor b = leaf({4, 4});
  t.repeat(t.unary([&](X x) { return x.mm(a).mm(b); }, {.captures = {a, b}}),
           [&] { std::swap(a, b); }, {a, b});
}

SCENARIO(Replaced, AnArgumentIsAtFirstTheCaptureItself, compiles(2)) {
  const Tensor w = leaf({4, 4});
  const auto layer = t.unary([&](X x) { return x.mm(w); }, {.captures = {w}});
  t.train(layer(w), {w});
  t.repeat(layer, [] {}, {w});
}

SCENARIO(Replaced, AWeightIsFrozenAndThawed, compiles(2)) {
  const Tensor w = leaf({4, 4});
  t.repeat(t.unary([&](X x) { return x.mm(w); }, {.captures = {w}}),
           [&] { w.requires_grad_(!w.requires_grad()); }, {w});
}

struct Probe final : torch::nn::Module {
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 4));
};

void replace_a_torch_head(Trial& t, int64_t width, bool pure) {
  const auto probe = std::make_shared<Probe>();
  const auto layer =
      t.unary([&](X x) { return probe->head(x); }, compile::capturing(*probe, {.pure = pure}));
  for (int call = 0; call < 2; ++call) {
    t.train(layer(at::randn({4, 4})), probe->parameters());
    probe->head = probe->replace_module("head", torch::nn::Linear(4, width));
  }
}

SCENARIO(Replaced, ATorchSubmodule, compiles(2)) { replace_a_torch_head(t, 2, false); }
SCENARIO(Replaced, ATorchSubmoduleInPureCode, compiles(2)) { replace_a_torch_head(t, 4, true); }

SCENARIO(Replaced, ATorchModuleGrows, compiles(3)) {
  torch::nn::Sequential network(torch::nn::Linear(4, 4));
  const auto layer =
      t.unary([&](X x) { return network->forward(x); }, compile::capturing(*network));
  for (int call = 0; call < 3; ++call) {
    t.train(layer(at::randn({4, 4})), network->parameters());
    network->push_back(torch::nn::Linear(4, 4));
  }
}

SCENARIO(Replaced, ATorchModulesOption, compiles(2)) {
  torch::nn::LeakyReLU leaky;
  t.repeat(t.unary([&](X x) { return leaky(x); }, compile::capturing(*leaky)),
           [&] { leaky->options.negative_slope(0.5); });
}

struct Growing final : nn::Module {
  Tensors forward(const Tensors& in) const {
    const Tensor y = in[0].mm(in[0]);
    if (bias == nullptr) bias = &const_cast<Growing*>(this)->add_parameter("bias", leaf({4}));
    return {y + **bias};
  }

  mutable nn::Parameter* bias = nullptr;
};

SCENARIO(Replaced, AParameterIsMadeInTheFirstCall, eager("requires_grad")) {
  Growing layer;
  Region& region = t.region(&Growing::forward);
  t.repeat([&](X x) { return region(layer, {x})[0]; }, [&] { t.note((*layer.bias)->grad()); });
}

TEST(Recomputation, TakesTheForwardsRecordingAndDoesNotRunTheCode) {
  for (const bool interrupted : {false, true}) {
    double scale = 2;
    int runs = 0;
    const Function code = [&](const Tensors& in) {
      ++runs;
      const Tensor y = (in[0] * scale).mm(in[0]);
      return Tensors{interrupted && y.sum().isfinite().item<bool>() ? y.clone() : y};
    };
    const Tensor x = leaf({4, 4});
    const Tensor want = torch::autograd::grad({code({x})[0].sin().sum()}, {x})[0];
    Region region("r", code);
    const Function outer = [&](const Tensors& in) { return Tensors{region(in)[0].sin()}; };
    const Tensor y = compile::checkpoint(outer, {x})[0];
    scale = 3;
    EXPECT_TRUE(close(torch::autograd::grad({y.sum()}, {x})[0], want, 1e-6));
    EXPECT_EQ(runs, 2);
  }
}

TEST(Members, EveryUseOfAChangingScalarGivesWhatEagerCodeGives) {
  using S = const at::Scalar&;
  const std::function<Tensor(X, S)> uses[] = {
      [](X x, S s) { return at::add(x, x.t(), s) - s; },
      [](X x, S s) { return at::rsub(x, s).clamp(s) + x.clamp_max(s); },
      [](X x, S s) { return at::where(x > s, x, s) + x.masked_fill(x < 0, s); },
      [](X x, S s) { return at::leaky_relu(x, s) + at::threshold(x, s, s); },
      [](X x, S s) { return at::elu(x, s) + at::hardtanh(x, -2, s); },
      [](X x, S s) { return at::lerp(x, x.t(), s) + at::addcmul(x, x, x, s); },
      [](X x, S s) { return at::addmm(x, x, x, s, s); },
      [](X x, S s) { return (x.abs() + 1).pow(s); },
      [](X x, S s) { return at::constant_pad_nd(x, {1, 0}, s) * at::full({5}, s); },
      [](X x, S s) { return x.clone().fill_(s) * x + (at::arange(4) * s).floor(); },
      [](X x, S s) { return x * (at::arange(4) == s) + at::scalar_tensor(s); },
      [](X x, S s) { return (x.to(at::kBFloat16) * s).to(at::kFloat); }};
  const std::vector<at::Scalar> values[] = {{3.0, 0.3, 0.0, 1.0, -1.5}, {3, 2, 0, 1, -1}};
  for (size_t use = 0; use < std::size(uses); ++use) {
    at::Scalar scalar;
    const Function code = [&](const Tensors& in) { return Tensors{uses[use](in[0], scalar)}; };
    Region region("r", code);
    log_of([&] {
      for (S value : values[use % 2]) {
        scalar = value;
        EXPECT_TRUE(agree(std::ref(region), code, {leaf({4, 4})}, 1e-5)) << use << ": " << value;
      }
    });
  }
}

struct PureDepthScaled final : DepthScaled, nn::Pure {
  PureDepthScaled() : DepthScaled(1) {}
};

TEST(Purity, CodeRunsInEveryCallUnlessItsOptionsOrAllItsModulesArePure) {
  const auto runs = [](DepthScaled& layer, const compile::RegionOptions& options = {}) {
    Region region("r", &DepthScaled::forward, options);
    for (int call = 0; call < 3; ++call) region(layer, {leaf({4, 4})});
    EXPECT_EQ(region.reports().at(0).traces, 1);
    return std::exchange(layer.runs, 0);
  };
  DepthScaled plain(1);
  EXPECT_EQ(runs(plain), 3);
  EXPECT_EQ(runs(plain, {.pure = true}), 1);
  plain.set_pure(true);
  EXPECT_EQ(runs(plain), 1);

  PureDepthScaled pure;
  nn::Module& holder = pure.add_child<nn::Module>("holder");
  EXPECT_EQ(runs(pure), 1);
  DepthScaled& inner = holder.add_child<PureDepthScaled>("inner");
  EXPECT_EQ(runs(pure), 1);
  inner.set_pure(false);
  EXPECT_EQ(runs(pure), 3);

  Region lambda("r", [&](const Tensors& in) { return plain.forward(in); },
                {.captures = {*plain.weight}});
  nn::Module empty;
  for (int call = 0; call < 3; ++call) lambda(empty, {leaf({4, 4})});
  EXPECT_EQ(plain.runs, 3) << "a module does not vouch for a function";
}

TEST(Purity, APureModuleDoesNotTakeTheGraphOfOneThatIsNot) {
  PureDepthScaled pure;
  PureDepthScaled changed;
  changed.scale = 5;
  changed.set_pure(false);
  Region region("r", &DepthScaled::forward);
  const Tensors x{leaf({4, 4})};
  for (DepthScaled* layer : {&changed, &pure, &changed})
    EXPECT_TRUE(close(region(*layer, x)[0], layer->forward(x)[0], 1e-6));
}

TEST(Recompiles, SayWhereTheCodeWentAnotherWay) {
  int call = 0;
  Region region("r", [&](const Tensors& in) {
    const Tensor y = in[0].mm(in[0]) / (call == 0 ? 2.0 : 3.0);
    return Tensors{call < 2 ? y : y.transpose(call - 2, 1)};
  });
  for (; call < 4; ++call) region({leaf({4, 4})});
  EXPECT_THAT(
      region.reports().at(0).recompiles,
      ElementsAre("number 0 of the code, for aten::div, changed from 2 to 3",
                  "after 2 operators the code calls aten::transpose, where the last graph returns",
                  "after 2 operators the code calls aten::transpose with other arguments"));
}

}  // namespace
}  // namespace switchyard::test::lazy
