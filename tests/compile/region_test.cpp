// When a region traces again, when it falls back, and what it says.
#include "compile/region.h"

#include <ATen/autocast_mode.h>

#include "compile/kernel_cache.h"
#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using compile::Region;

Tensors doubled(const Tensors& in) { return {in[0] * 2}; }

struct Affine final : nn::Layer<Affine> {
  nn::Parameter& weight = add_parameter("weight", leaf({4, 4}));
  nn::Attr<double>& scale = add_attr("scale", 2.0);
  nn::Attr<int64_t>& unread = add_attr("unread", int64_t{0});

  Tensor forward(const Tensor& x) const { return at::linear(x, *weight) * *scale; }
  Tensors run(const Tensors& in) const { return {(*this)(in[0])}; }
};

::testing::AssertionResult matches_eager(Region& region, Affine& module) {
  return agree([&](const Tensors& in) { return region(module, in); },
               [&](const Tensors& in) { return module.run(in); }, {leaf({3, 4})}, 1e-6,
               {*module.weight});
}

// What `action` logs.
std::string log_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  action();
  return ::testing::internal::GetCapturedStderr();
}

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value)
      : name_(name), old_(std::getenv(name) ? std::getenv(name) : "") {
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() { setenv(name_, old_.c_str(), 1); }

 private:
  const char* name_;
  std::string old_;
};

TEST(Region, EachRecompileSaysWhatChanged) {
  Region region("r", doubled);
  for (const Tensor& x : {at::ones({2, 3}), at::ones({2, 3}), at::ones({5, 3}), at::ones({5}),
                          at::ones({5}, at::kDouble), at::ones({5}, at::kDouble).requires_grad_(),
                          at::ones({2, 3})}) {
    EXPECT_TRUE(region({x})[0].equal(x * 2));
  }
  EXPECT_THAT(region.reports().at(0).recompiles,
              ElementsAre(HasSubstr("dimension 0 of argument 0 changed from 2 to 5; mark_dynamic"),
                          HasSubstr("from 2 dimensions to 1"), HasSubstr("from Float to Double"),
                          HasSubstr("requires_grad")));
}

TEST(Region, ABranchOnADynamicSizeIsGuarded) {
  const Function branch = [](const Tensors& in) {
    return Tensors{in[0].sym_size(0) > 4 ? in[0] * 2 : in[0] * 3};
  };
  Region region("r", branch);
  for (const int64_t rows : {5, 99, 4, 0, 6}) {
    const Tensor x = leaf({rows});
    compile::mark_dynamic(x, 0);
    EXPECT_TRUE(agree(std::ref(region), branch, {x}, 0));
  }
  const compile::RegionReport report = region.reports().at(0);
  EXPECT_THAT(report.recompiles, ElementsAre(HasSubstr("4 < s0 no longer holds")));
  EXPECT_EQ(report.rows, std::pair(int64_t{0}, int64_t{99}));
}

TEST(Region, FixingAMarkedDimensionIsAnErrorThatNamesTheCause) {
  const Tensor x = at::ones({5, 3});
  compile::mark_dynamic(x, 0);
  const auto run = [&](const Function& function) { return [=] { Region("r", function)({x}); }; };
  const auto says = [](const char* text) {
    return ::testing::ThrowsMessage<compile::FixedDimensionError>(HasSubstr(text));
  };
  EXPECT_THAT(run([](const Tensors& in) { return Tensors{in[0] / in[0].size(0)}; }),
              says("size(), in place of sym_size()"));
  EXPECT_THAT(run([](const Tensors& in) { return Tensors{in[0].roll(1)}; }), says("aten::roll"));
  EXPECT_NO_THROW(run([](const Tensors& in) { return Tensors{in[0] / in[0].size(1)}; })());
}

TEST(Region, ModulesShareAGraphUntilAnAttributeThatWasReadChanges) {
  Region region("r", &Affine::run);
  Affine first;
  Affine second;
  second.unread.set(1);
  EXPECT_TRUE(matches_eager(region, first));
  EXPECT_TRUE(matches_eager(region, second));
  EXPECT_EQ(region.reports().at(0).traces, 1);
  second.scale.set(3);
  EXPECT_TRUE(matches_eager(region, second));
  EXPECT_THAT(region.reports().at(0).recompiles,
              ElementsAre("attribute scale changed from 2 to 3"));
}

TEST(Region, CallsWithoutGradientsAreARegionOfTheirOwn) {
  Region region("r", doubled);
  region({leaf({2})});
  const at::NoGradGuard no_grad;
  EXPECT_FALSE(region({leaf({2})})[0].requires_grad());
  const Json report = compile::to_json(region.reports());
  EXPECT_EQ(report[1].dump(),
            R"({"name":"r/eval","calls":1,"traces":1,"fallbacks":0,"kernels":1,"recompiles":[]})");
}

TEST(Region, AParametersMemoryCanBeFreedAndGatheredAgainBeforeTheBackward) {
  Region region("r", &Affine::run);
  Affine module;
  const Tensor x = leaf({3, 4});
  const Tensor want = torch::autograd::grad({module(x).sum()}, {x})[0];
  const Tensor y = region(module, {x})[0];
  const auto old_memory = module.weight->storage().getWeakStorageImpl();
  module.weight->set_data(module.weight->detach().clone());
  EXPECT_TRUE(old_memory.expired());
  EXPECT_TRUE(close(torch::autograd::grad({y.sum()}, {x})[0], want, 1e-6));
}

TEST(Region, ChangingAParameterBeforeTheBackwardIsAnError) {
  Region region("r", &Affine::run);
  Affine module;
  const Tensor y = region(module, {leaf({3, 4})})[0];
  module.weight->detach().add_(1);
  EXPECT_THROW(y.sum().backward(), c10::Error);
}

TEST(Region, RepeatedAndDetachedOutputsKeepTheirOwnHistories) {
  const Function function = [](const Tensors& in) {
    const Tensor y = in[0].exp();
    return Tensors{y, y, y.detach(), y.t(), in[0] > 0};
  };
  Region region("r", function);
  EXPECT_TRUE(agree(std::ref(region), function, {leaf({3, 2}).t()}, 1e-6));
  EXPECT_FALSE(region({leaf({2, 3})})[2].requires_grad());
}

TEST(Region, DeclaredCapturesAreLiveAndTheirHooksRunOnce) {
  const Tensor w = leaf({4, 4});
  const Function function = [&](const Tensors& in) {
    return Tensors{at::linear(in[0], w).sigmoid()};
  };
  Region region("r", function, {.captures = {w, w}});
  EXPECT_TRUE(agree(std::ref(region), function, {leaf({3, 4})}, 1e-6, {w}));
  w.detach().mul_(2);
  EXPECT_TRUE(agree(std::ref(region), function, {leaf({3, 4})}, 1e-6, {w}));
  EXPECT_EQ(region.reports().at(0).fallbacks, 0);
  w.register_hook([](const Tensor& grad) { return grad * 2; });
  EXPECT_TRUE(agree(std::ref(region), function, {leaf({3, 4})}, 1e-6, {w}));
}

TEST(Region, WhatCannotBeTracedRunsEagerlyAndSaysWhyOnce) {
  const Tensor outside = at::ones({3});
  const Affine other;
  const std::pair<Function, const char*> cases[] = {
      {[](const Tensors& in) { return Tensors{in[0] * in[0].sum().item()}; },
       "depend on a tensor's values"},
      {[](const Tensors& in) { return Tensors{in[0].nonzero()}; }, "aten::nonzero"},
      {[](const Tensors& in) { return Tensors{in[0].abs_()}; }, "writes to an input"},
      {[](const Tensors& in) {
         const Tensor y = in[0] * 2;
         y.set_data(in[0] * 3);
         return Tensors{y};
       },
       "set_data"},
      {[&](const Tensors& in) { return Tensors{in[0] + outside}; }, "not an argument"},
      {[&](const Tensors& in) { return Tensors{in[0] * *other.scale}; },
       "scale of another module"}};
  for (const auto& [function, cause] : cases) {
    Region region("r", function);
    const auto call = [&] { EXPECT_TRUE(agree(std::ref(region), function, {at::rand({3})}, 0)); };
    EXPECT_THAT(log_of(call), AllOf(HasSubstr("region r runs eagerly"), HasSubstr(cause)));
    EXPECT_EQ(log_of(call), "");
    EXPECT_EQ(region.reports().at(0).fallbacks, 2);
  }
}

TEST(Region, AFaultInTheCodeSurfacesAsItWouldEagerly) {
  Region region("r", [](const Tensors& in) { return Tensors{in[0].mm(in[0])}; });
  EXPECT_THAT([&] { region({at::ones({2, 3})}); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("cannot be multiplied")));
  EXPECT_TRUE(region({at::eye(2)})[0].equal(at::eye(2)));
}

TEST(Region, OperatorsThatMayCopyAreRightBelowAutograd) {
  const Function function = [](const Tensors& in) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return Tensors{in[0].t().contiguous() * 1, in[0].slice(1, 0, 2).flatten() * 1};
  };
  Region region("r", function);
  EXPECT_TRUE(agree(std::ref(region), function, {at::randn({3, 4})}, 0));
  EXPECT_EQ(region.reports().at(0).fallbacks, 0);
}

TEST(Region, GradientsNeverShareMemoryAndAViewResultCanBeWritten) {
  Region region("r", [](const Tensors& in) {
    return Tensors{((in[0] + in[1]).view({-1}) * 2).view({2, 3})};
  });
  const Tensors inputs{leaf({2, 3}), leaf({2, 3})};
  for (int pass = 0; pass < 2; ++pass) region(inputs)[0].add_(1).sum().backward();
  for (const Tensor& input : inputs) EXPECT_TRUE(input.grad().equal(at::full({2, 3}, 4.0)));
}

TEST(Region, AWritesOperandsAreGuardedToFitItsTarget) {
  Region region("r", [](const Tensors& in) { return Tensors{(in[0] * 2).masked_fill_(in[1], 3)}; });
  const auto call = [&](int64_t rows, int64_t mask_rows) {
    const Tensors inputs{at::ones({rows, 4}), at::ones({mask_rows, 4}, at::kBool)};
    for (const Tensor& input : inputs) compile::mark_dynamic(input, 0);
    return region(inputs)[0];
  };
  EXPECT_TRUE(call(5, 5).equal(at::full({5, 4}, 3.0)));
  EXPECT_ANY_THROW(call(500, 3));
}

TEST(Region, AutocastRunsEagerly) {
  Region region("r", [](const Tensors& in) { return Tensors{in[0].mm(in[0])}; });
  region({at::eye(2)});
  at::autocast::set_autocast_enabled(at::kCPU, true);
  EXPECT_EQ(region({at::eye(2)})[0].scalar_type(), at::kBFloat16);
  at::autocast::set_autocast_enabled(at::kCPU, false);
}

TEST(Region, HooksSeeEveryCall) {
  Region region("r", &Affine::run);
  Affine module;
  region(module, {leaf({3, 4})});
  int calls = 0;
  module.add_hook([&](const Tensors&, const Tensor&) { ++calls; });
  EXPECT_THAT(log_of([&] { region(module, {leaf({3, 4})}); }),
              HasSubstr("while hooks are attached"));
  module.clear_hooks();
  region(module, {leaf({3, 4})});
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(region.reports().at(0).fallbacks, 1);
}

TEST(Region, PastItsLimitOnlyNewShapesRunEagerly) {
  Region region("r", doubled, {.recompile_limit = 1});
  const std::string log = log_of([&] {
    for (const int64_t size : {1, 2, 3, 4, 1})
      EXPECT_TRUE(agree(std::ref(region), doubled, {leaf({size})}, 0));
  });
  EXPECT_THAT(log, HasSubstr("limit of 1 recompiles"));
  EXPECT_EQ(region.reports().at(0).traces, 2);
  EXPECT_EQ(region.reports().at(0).fallbacks, 2);
}

TEST(Region, WithoutAHostCompilerItRunsUnfusedAndSaysSo) {
  const ScopedVariable compiler("SWITCHYARD_CXX", "/no/such/compiler");
  const Function function = [](const Tensors& in) {
    return Tensors{at::silu(in[0]).mul_(3).flip(0).sum(1)};
  };
  Region region("r", function);
  EXPECT_THAT(log_of([&] { EXPECT_TRUE(agree(std::ref(region), function, {leaf({3, 5})}, 0)); }),
              HasSubstr("without fused kernels: no C++ compiler"));
  EXPECT_EQ(region.reports().at(0).fallbacks, 1);
}

TEST(KernelCache, IsPrivateAndRebuildsADamagedEntry) {
  const Scratch scratch;
  const ScopedVariable cache("SWITCHYARD_CACHE", scratch / "cache");
  const auto answer = [] {
    const compile::KernelLibrary library("extern \"C\" int answer() { return 42; }");
    return reinterpret_cast<int (*)()>(library.find("answer"))();
  };
  EXPECT_EQ(answer(), 42);
  const fs::path entry = expand_glob(scratch / "cache/kernels/*").at(0);
  const auto built = fs::last_write_time(entry);
  EXPECT_EQ(answer(), 42);
  EXPECT_EQ(fs::last_write_time(entry), built);
  fs::resize_file(entry, 5000);
  EXPECT_EQ(answer(), 42);

  EXPECT_EQ(fs::status(entry.parent_path()).permissions(), fs::perms::owner_all);
  fs::permissions(entry.parent_path(), fs::perms::all);
  EXPECT_THROW(answer(), compile::HostCompilerError);
}

}  // namespace
}  // namespace switchyard::test
