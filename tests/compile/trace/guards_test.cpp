// What a graph assumes of tensors, attributes and hooks, and what it says when that changes.
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include "compile/checkpoint.h"
#include "models/layers/layers.h"
#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using compile::Guard;

std::vector<std::string> recompiles(const Region& region) {
  return region.reports().at(0).recompiles;
}

TEST(Guards, EachRecompileSaysWhatChanged) {
  const Function sum = [](const Tensors& in) {
    return Tensors{in[0].is_same(in[1]) ? in[0] * 5 : in[0] + in[1]};
  };
  Region region("r", sum, {.shapes = compile::ShapePolicy::kStatic});
  const Tensor one = at::ones({1});
  const Tensor x = at::randn({2, 3});
  for (const Tensors& inputs :
       std::vector<Tensors>{{x, one},
                            {at::randn({2, 6}).slice(1, 0, 6, 2), one},
                            {at::randn({3, 2}).t(), one},
                            {at::ones({5, 3}), one},
                            {at::ones({5}), one},
                            {at::ones({5}, at::kDouble), one},
                            {at::ones({5}, at::kDouble).requires_grad_(), one},
                            {x, one},
                            {one, at::ones({1})},
                            {one, one}}) {
    EXPECT_TRUE(agree(std::ref(region), sum, inputs, 0));
    EXPECT_EQ(region(inputs)[0].strides(), sum(inputs)[0].strides());
  }
  EXPECT_THAT(
      recompiles(region),
      ElementsAre("the strides of argument 0 changed from [3, 1] to [1, 2]",
                  HasSubstr("changed from 2 to 5"), "argument 0 went from 2 dimensions to 1",
                  "the type of argument 0 changed from Float to Double",
                  "requires_grad of argument 0 changed from false to true",
                  HasSubstr("from Double to Float"),
                  "argument 1 is now the same tensor as argument 0"));
}

TEST(Guards, AChangeOfDeviceRecompiles) {
  Region region("r", [](const Tensors& in) { return Tensors{in[0] * 2}; });
  region({at::ones({2})});
  EXPECT_TRUE(region({at::ones({2}, at::kMeta)})[0].is_meta());
  EXPECT_THAT(recompiles(region), ElementsAre("argument 0 moved from cpu to meta"));
}

TEST(Guards, AWriteIsSeenThroughEveryAlias) {
  const Function function = [](const Tensors& in) {
    in[0].add_(1);
    return Tensors{in[1] * 2};
  };
  Region region("r", function);
  for (const int64_t start : {4, -1, 2, 4}) {
    const auto run = [&](const Function& subject) {
      const Tensor memory = at::arange(8.0);
      const Tensor first = memory.narrow(0, 0, 4);
      return at::cat({subject({first, start < 0 ? first : memory.narrow(0, start, 4)})[0], memory});
    };
    EXPECT_TRUE(run(std::ref(region)).equal(run(function))) << start;
  }
  EXPECT_THAT(
      region.reports().at(0).fallback_reasons,
      ElementsAre(HasSubstr("it writes to argument 0, which shares memory with argument 1")));
  EXPECT_EQ(region.reports().at(0).fallbacks, 1);
}

struct Counter final : nn::Module {
  nn::Attr<int64_t>& step = add_attr("step", 0);

  Tensors forward(const Tensors& in) const {
    step.set(*step + 1);
    return {(in[0] * *step).sin() / (*step % 3 + 1)};
  }
};

TEST(Attributes, ACounterRecompilesAndTheReasonGivesTheRemedy) {
  Counter counter;
  Region region("r", &Counter::forward);
  for (int call = 0; call < 3; ++call) region(counter, {at::ones({2})});
  EXPECT_EQ(*counter.step, 3);
  EXPECT_THAT(recompiles(region),
              ::testing::Each(AllOf(HasSubstr("attribute step changed from"),
                                    HasSubstr(".dynamic()"), HasSubstr("dynamic_attributes"))));
  EXPECT_EQ(recompiles(region).size(), 2);
}

TEST(Attributes, OnceDynamicAHundredValuesNeedOneTraceAndEachIsUsed) {
  for (const bool globally : {false, true}) {
    Counter compiled;
    Counter eager;
    if (!globally) compiled.step.dynamic();
    Region region("r", &Counter::forward, {.dynamic_attributes = globally});
    for (int call = 0; call < 100; ++call) {
      EXPECT_TRUE(agree([&](const Tensors& in) { return region(compiled, in); },
                        [&](const Tensors& in) { return eager.forward(in); }, {leaf({4})}, 1e-6));
    }
    EXPECT_EQ(*compiled.step, 100);
    EXPECT_EQ(region.reports().at(0).traces, 1);
    EXPECT_EQ(region.reports().at(0).fallbacks, 0);
  }
}

TEST(Attributes, ARecomputationSeesItsForwardsValuesAndCountsNothing) {
  for (const bool compiled : {false, true}) {
    Counter subject;
    Counter eager;
    subject.step.dynamic();
    Region region("r", &Counter::forward, {.enable = compiled});
    const Function once = [&](const Tensors& in) { return region(subject, in); };
    EXPECT_TRUE(agree(
        [&](const Tensors& in) { return compile::checkpoint(once, compile::checkpoint(once, in)); },
        [&](const Tensors& in) { return eager.forward(eager.forward(in)); }, {leaf({4})}, 1e-6));
    EXPECT_EQ(*subject.step, 2);
  }
}

struct Adam final : nn::Module {
  nn::Parameter& weight = add_parameter("weight", at::ones({50}).requires_grad_());
  nn::Parameter& mean = add_parameter("mean", at::zeros({50}));
  nn::Parameter& square = add_parameter("square", at::zeros({50}));
  nn::Attr<double>& lr = add_attr("lr", 0.0).dynamic();
  nn::Attr<int64_t>& step = add_attr("step", 0).dynamic();

  Tensors update(const Tensors& gradient) const {
    const at::NoGradGuard no_grad;
    step.set(*step + 1);
    mean->mul_(0.9).add_(gradient[0], 0.1);
    square->mul_(0.99).addcmul_(gradient[0], gradient[0], 0.01);
    weight->addcdiv_(*mean, square->sqrt() / sqrt(1 - pow(0.99, *step)) + 1e-8,
                     -*lr / (1 - pow(0.9, *step)));
    return {};
  }
};

TEST(Attributes, LearningRatesAndStepCountsNeverRecompile) {
  Adam compiled;
  Adam eager;
  Region region("r", &Adam::update);
  for (int step = 0; step < 30; ++step) {
    const Tensor gradient = at::randn({50});
    for (Adam* adam : {&compiled, &eager}) adam->lr.set(0.01 * step);
    region(compiled, {gradient});
    eager.update({gradient});
  }
  EXPECT_TRUE(close(*compiled.weight, *eager.weight, 1e-6));
  EXPECT_EQ(region.reports().at(0).traces, 1);
  EXPECT_THAT(region.reports().at(0).forward, ElementsAre("kernel"));
}

struct Sampler final : nn::Module {
  nn::Attr<double>& temperature = add_attr("temperature", 1.0).dynamic();
  nn::Attr<double>& dropout = add_attr("dropout", 0.5).dynamic();

  Tensors forward(const Tensors& in) const {
    return {at::dropout(*temperature > 0 ? in[0] / *temperature : in[0], *dropout, is_training())};
  }
};

TEST(Attributes, ABranchAPlainUseAndTrainingModeAreEachGuarded) {
  Sampler sampler;
  Region region("r", &Sampler::forward);
  const auto check = [&] {
    EXPECT_TRUE(agree([&](const Tensors& in) { return region(sampler, in); },
                      [&](const Tensors& in) { return sampler.forward(in); }, {leaf({40})}, 0));
  };
  for (const double temperature : {1.0, 0.5, 0.0}) {
    sampler.temperature.set(temperature);
    check();
  }
  sampler.dropout.set(0.25);
  check();
  sampler.train(false);
  check();
  EXPECT_THAT(recompiles(region),
              ElementsAre(HasSubstr("(attribute temperature > 0)"),
                          HasSubstr("dropout changed from 0.5 to 0.25; it cannot be dynamic"),
                          "attribute training changed from true to false"));
}

// Runs whatever it is given, which may use its members.
struct AnyBody final : nn::Module {
  nn::Parameter& state = add_parameter("state", at::ones({2}));
  nn::Attr<double>& alpha = add_attr("alpha", 0.25).dynamic();
  nn::Attr<int64_t>& count = add_attr("count", 2).dynamic();
  std::function<Tensor(AnyBody&, const Tensor&)> work;

  Tensors forward(const Tensors& in) const { return {work(const_cast<AnyBody&>(*this), in[0])}; }
};

TEST(Attributes, AwkwardUsesOfAModuleGiveWhatEagerCodeGives) {
  using X = const Tensor&;
  const auto in_backward = [](X y, const std::function<Tensor(X)>& hook) {
    y.register_hook([hook](X gradient) { return hook(gradient); });
    return y;
  };
  const decltype(AnyBody::work) cases[] = {
      [](AnyBody& m, X x) { return at::addmm(x, x, x, 1, *m.alpha); },
      [](AnyBody& m, X x) { return *m.count == 0 ? x * 2 : x * (1.0 * (10 / *m.count)); },
      [&](AnyBody& m, X x) {
        return in_backward(x * 2, [state = *m.state](X g) { return g * state.add_(1); });
      },
      [&](AnyBody& m, X x) { return in_backward(x * 2, [&m](X g) { return g * *m.alpha; }); },
      [](AnyBody& m, X x) { return m.state.bind(*m.state + 1) * x; }};
  for (const auto& work : cases) {
    AnyBody compiled;
    AnyBody eager;
    compiled.work = eager.work = work;
    Region region("r", &AnyBody::forward);
    for (const int64_t count : {2, 0}) {
      for (AnyBody* bench : {&compiled, &eager}) bench->count.set(count);
      EXPECT_TRUE(agree([&](const Tensors& in) { return region(compiled, in); },
                        [&](const Tensors& in) { return eager.forward(in); }, {leaf({2, 2})},
                        1e-6));
      EXPECT_TRUE(compiled.state->equal(*eager.state));
    }
  }
}

TEST(Guards, AnInnerRegionsWatchesAndTheDefaultTypeAreGuarded) {
  double scale = 1;
  Region inner("inner", [&](const Tensors& in) { return Tensors{in[0] * scale}; },
               {.watches = {{"scale", [&] { return scale; }}}});
  Region outer("outer", [&](const Tensors& in) { return Tensors{inner(in)[0], at::ones({1})}; },
               {.pure = true});
  const Tensors x{at::ones({1})};
  outer(x);
  scale = 5;
  EXPECT_EQ(outer(x)[0].item<double>(), 5);
  c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  EXPECT_EQ(outer(x)[1].scalar_type(), at::kDouble);
  c10::set_default_dtype(caffe2::TypeMeta::Make<float>());
}

TEST(Guards, ATorchModuleIsCapturedWithItsTrainingMode) {
  torch::nn::Sequential network(torch::nn::Linear(4, 4), torch::nn::Dropout(0.5));
  const Function function = [&](const Tensors& in) { return Tensors{network->forward(in[0])}; };
  Region region("r", function, compile::capturing(*network));
  for (const bool training : {true, false, true}) {
    network[1]->train(training);
    EXPECT_TRUE(agree(std::ref(region), function, {leaf({3, 4})}, 1e-6, network->parameters()));
  }
  EXPECT_THAT(recompiles(region), ElementsAre("1.training changed from 1 to 0"));
  EXPECT_EQ(region.reports().at(0).fallbacks, 0);
}

struct Gain final : nn::Layer<Gain> {
  nn::Attr<double>& factor = add_attr("factor", 2.0);
  Tensor forward(const Tensor& x) const { return (x * *factor).t().sin(); }
};

// A built-in container, as far as its type goes, around a user's layer.
struct Holder final : nn::Module, nn::BuiltIn {
  nn::Attr<double>& offset = add_attr("offset", 1.0);
  models::RmsNorm& norm = add_child<nn::Module>("ours").add_child<models::RmsNorm>("norm", 4, 1e-6);
  Gain& gain = add_child<Gain>("gain");

  Holder() { norm.named_parameters()[0].slot->bind(leaf({4})); }
  Tensors forward(const Tensors& in) const { return {gain(norm(in[0])).exp() + *offset}; }
};

std::set<std::string> guards_kept_by(const compile::GuardFilter& filter) {
  std::set<std::string> kept;
  const auto note = [&](const Guard& guard) {
    const bool keep = !filter || filter(guard);
    if (keep && (guard.kind == Guard::Kind::kShape || guard.kind == Guard::Kind::kAttribute))
      kept.insert(guard.str());
    return keep;
  };
  Holder holder;
  Region("r", &Holder::forward, {.unsafe_guard_filter = note})(holder, {leaf({3, 4})});
  return kept;
}

TEST(Guards, EachKnowsItsSourceAndFiltersGoByThat) {
  const std::string input = "argument 0: shape (input)";
  const std::string user = "attribute gain.factor: value (user module)";
  const std::string container = "attribute offset: value (user module)";
  const std::string built_in = "attribute ours.norm.eps: value (built-in layer)";
  const std::string flag = "attribute ours.norm.is_centred: value (built-in layer)";
  const std::string parameter = "parameter ours.norm.weight: shape (parameter)";
  EXPECT_THAT(guards_kept_by(nullptr),
              ElementsAre(input, user, container, built_in, flag, parameter));
  EXPECT_THAT(guards_kept_by(compile::unsafe::skip_built_in_layers),
              ElementsAre(input, user, container));
  EXPECT_THAT(guards_kept_by(compile::unsafe::keep_tensor_guards), ElementsAre(input, parameter));
  EXPECT_THAT(guards_kept_by(compile::unsafe::skip_modules), ElementsAre(input));

  Holder holder;
  Region region("r", &Holder::forward,
                {.unsafe_guard_filter = compile::unsafe::skip_modules, .pure = true});
  const Tensors x{at::randn({3, 4})};
  const Tensor before = region(holder, x)[0];
  holder.gain.factor.set(3);
  EXPECT_TRUE(region(holder, x)[0].equal(before)) << "which is why they are unsafe";
}

struct Sighting {
  std::string who;
  Tensor tensor;
};

void watch(Holder& holder, const std::string& name, std::vector<Sighting>& log) {
  holder.norm.add_hook([&, name](const Tensors& inputs, const Tensor& output) {
    log.push_back({name + " norm in", inputs[0]});
    log.push_back({name + " norm out", output});
    at::rand({3});  // As an observer that samples would.
  });
  holder.gain.add_hook(
      [&, name](const Tensors&, const Tensor& output) { log.push_back({name + " gain", output}); });
  holder.norm.add_gradient_hook(
      [&, name](const Tensor& gradient) { log.push_back({name + " gradient", gradient}); });
}

TEST(Hooks, SeeWhatTheyWouldInEagerCodeOnceForEachCallInEveryMode) {
  Holder first;
  Holder second;
  std::vector<Sighting> log;
  watch(first, "first", log);
  watch(second, "second", log);
  const Tensors inputs{leaf({4, 4})};
  const auto run = [&](const compile::RegionOptions& options, bool checkpointed) {
    Region region("r", &Holder::forward, options);
    const Function both = [&](const Tensors& in) {
      return region(second, {at::dropout(region(first, in)[0].t(), 0.5, true)});
    };
    outputs_and_gradients(
        [&](const Tensors& in) { return checkpointed ? compile::checkpoint(both, in) : both(in); },
        inputs, {});
    for (const compile::RegionReport& report : region.reports()) {
      EXPECT_EQ(report.traces, 1);
      EXPECT_EQ(report.fallbacks, 0);
    }
    return std::exchange(log, {});
  };
  const std::vector<Sighting> want = run({.enable = false}, false);
  ASSERT_EQ(want.size(), 8);
  const compile::Recompute all{compile::Recompute::Mode::kBudget, 0};
  for (const auto& got : {run({}, false), run({}, true), run({.enable = false}, true),
                          run({.recompute = all}, false), run({.verify = true}, false)}) {
    ASSERT_EQ(got.size(), want.size());
    for (size_t i = 0; i < got.size(); ++i) {
      EXPECT_EQ(got[i].who, want[i].who);
      EXPECT_TRUE(close(got[i].tensor, want[i].tensor, 1e-5)) << want[i].who;
      if (!want[i].who.ends_with("gradient")) {
        EXPECT_EQ(got[i].tensor.strides(), want[i].tensor.strides()) << want[i].who;
      }
    }
  }
}

TEST(Hooks, AttachingOneRecompilesAndChangingItsTensorIsAnError) {
  Holder holder;
  Region region("r", &Holder::forward);
  const Tensors x{leaf({3, 4})};
  region(holder, x);
  holder.gain.add_hook([](const Tensors&, const Tensor& output) { output.zero_(); });
  const auto refused = ::testing::ThrowsMessage<c10::Error>(HasSubstr("hooks only observe"));
  EXPECT_THAT([&] { region(holder, x); }, refused);
  EXPECT_THAT([&] { holder.forward(x); }, refused);
  holder.gain.clear_hooks();
  region(holder, x);
  EXPECT_THAT(recompiles(region),
              ElementsAre("the hooks on gain changed from none to forward hooks"));
}

}  // namespace
}  // namespace switchyard::test
