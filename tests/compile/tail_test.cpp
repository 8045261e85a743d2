#include "compile/tail.h"

#include <torch/library.h>

#include "tests/compile/compare.h"
#include "tests/operator_calls.h"

namespace switchyard::test {
namespace {

using compile::Tail;
using WithTail = std::function<Tensors(const Tensors&, const Tail&)>;

Function stopping_early(const WithTail& function) {
  return [function](const Tensors& in) { return compile::checkpoint_with_tail(function, in); };
}

Function running_once(const WithTail& function) {
  return [function](const Tensors& in) { return function(in, Tail()); };
}

Tensors two_layers(const Tensors& in) { return {in[0].mm(in[1]).tanh().mm(in[1])}; }

Tensors inputs_of_two_layers() { return {leaf({6, 4}), leaf({4, 4})}; }

int matmuls_of(const Function& function) {
  const Tensors inputs = inputs_of_two_layers();
  const auto pass = [&] { outputs_and_gradients(function, inputs, {}); };
  pass();
  return count_calls("aten::mm", pass);
}

TEST(Tail, ARegionRepeatsOnlyWhatItsSavedTensorsNeed) {
  for (const bool pure : {true, false}) {
    Region region("r", two_layers, {.pure = pure});
    const WithTail function = [&](const Tensors& in, const Tail& tail) {
      return tail.feed(region, in);
    };
    EXPECT_TRUE(agree(stopping_early(function), running_once(function), inputs_of_two_layers(), 0));
    const Function whole = [&](const Tensors& in) {
      return compile::checkpoint(std::ref(region), in);
    };
    const int once = matmuls_of(running_once(function));
    EXPECT_EQ(matmuls_of(whole), once + 2);
    EXPECT_EQ(matmuls_of(stopping_early(function)), once + 1);
  }
}

TEST(Tail, NothingIsLeftOutInsideAnotherCheckpointOrARegion) {
  const WithoutKernels quickly;
  Region region("r", two_layers);
  const Function inner = stopping_early([&](const Tensors& in, const Tail& tail) {
    const Tensor y = tail.feed(region, in)[0];
    return Tensors{tail.result_of([&] { return y.cos(); })};
  });
  const Function outer = [&](const Tensors& in) { return Tensors{inner(in)[0].exp()}; };
  const Function plain = [](const Tensors& in) { return Tensors{two_layers(in)[0].cos().exp()}; };
  const Function nested = [&](const Tensors& in) { return compile::checkpoint(outer, in); };
  Region recorded("outer", outer);
  Region traced("outer", outer, {.pure = true});
  for (const Function& subject :
       {outer, nested, Function(std::ref(recorded)), Function(std::ref(traced))}) {
    EXPECT_TRUE(agree(subject, plain, inputs_of_two_layers(), 1e-6));
  }
}

TEST(Tail, ARegionInsideAnEagerOneComputesItsResults) {
  const WithoutKernels quickly;
  Region inner("inner", two_layers);
  Region eager("eager", [&](const Tensors& in) { return Tensors{inner(in)[0].sin()}; },
               {.enable = false});
  const WithTail function = [&](const Tensors& in, const Tail& tail) {
    return tail.feed(eager, in);
  };
  EXPECT_TRUE(agree(stopping_early(function), running_once(function), inputs_of_two_layers(), 0));
}

TEST(Tail, ASavedTensorThatDependsOnWhatWasLeftOutIsAnError) {
  const WithoutKernels quickly;
  Region region("r", two_layers);
  const WithTail mistakes[] = {
      [&](const Tensors& in, const Tail& tail) { return Tensors{tail.feed(region, in)[0].sin()}; },
      [&](const Tensors& in, const Tail& tail) {
        return Tensors{tail.result_of([&] { return in[0] + 1; }).sin()};
      },
      [&](const Tensors& in, const Tail& tail) {
        const Tensor hidden = in[0] + 1;
        tail.run([&] { hidden.mul_(2); });
        return Tensors{(hidden + 1).sin()};
      },
      [&](const Tensors& in, const Tail& tail) {
        const Tensor hidden = in[0] + 1;
        const Tensor total = tail.result_of([&] { return hidden.mul_(2).sum(); });
        return Tensors{(hidden + 1).sin(), total};
      }};
  for (const WithTail& mistake : mistakes) {
    EXPECT_THAT([&] { outputs_and_gradients(stopping_early(mistake), inputs_of_two_layers(), {}); },
                ::testing::ThrowsMessage<c10::Error>(HasSubstr("other values than its forward")));
  }
}

TEST(Tail, ItsResultMayBeWrittenTo) {
  const WithTail function = [](const Tensors& in, const Tail& tail) {
    const Tensor hidden = in[0].tanh();
    Tensor y = tail.result_of([&] { return hidden.mm(in[1]); });
    y += in[0];
    return Tensors{y};
  };
  EXPECT_TRUE(agree(stopping_early(function), running_once(function), inputs_of_two_layers(), 0));
}

TEST(Tail, AWeightThatChangesBeforeTheRecomputationIsStillAnError) {
  const WithoutKernels quickly;
  Region region("r",
                [](const Tensors& in) { return Tensors{(in[0] + in[1]).mm(in[0]).exp() * 2}; });
  const Tensor shift = at::ones({4});
  const Tensor y = stopping_early([&](const Tensors& in, const Tail& tail) {
    return tail.feed(region, Tensors{in[0], shift});
  })({leaf({4, 4})})[0];
  shift.add_(1);
  EXPECT_THAT([&] { y.sum().backward(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("change it afterwards")));
}

int announcements = 0;
TORCH_LIBRARY_FRAGMENT(test, library) {
  library.def("announce(Tensor x) -> ()");
  library.impl("announce",
               torch::dispatch(c10::DispatchKey::CPU, [](const Tensor&) { ++announcements; }));
  library.impl("announce", torch::dispatch(c10::DispatchKey::Meta, [](const Tensor&) {}));
}

// Each comes after the last saved tensor of one call, and the next call depends on it.
TEST(Tail, EffectsWritesAndRandomDrawsKeepTheirPlaces) {
  const WithoutKernels quickly;
  const auto announce = c10::Dispatcher::singleton()
                            .findSchemaOrThrow("test::announce", "")
                            .typed<void(const Tensor&)>();
  const auto observe = [&](Function (*how)(const WithTail&)) {
    at::manual_seed(3);
    const Tensor state = at::zeros({4});
    Region region("r",
                  [&](const Tensors& in) {
                    const Tensor y = two_layers({in[0] + state + at::rand({4}), in[1]})[0];
                    state.add_(y.detach().mean(0));
                    announce.call(y.detach() * 2);
                    return Tensors{y + at::rand({4})};
                  },
                  {.captures = {state}, .pure = true});
    const WithTail twice = [&](const Tensors& in, const Tail& tail) {
      Tensors results;
      for (int i = 0; i < 2; ++i) {
        const Tensor y = tail.feed(region, in)[0];
        results.push_back(tail.result_of([&] { return y * at::rand({4}); }));
      }
      return results;
    };
    announcements = 0;
    Tensors seen = outputs_and_gradients(how(twice), inputs_of_two_layers(), {});
    seen.insert(seen.end(), {state, at::rand({})});
    return seen;
  };
  const Tensors want = observe(running_once);
  EXPECT_EQ(announcements, 2);
  EXPECT_TRUE(same_observations(observe(stopping_early), want));
  EXPECT_EQ(announcements, 4);
}

TEST(Tail, ItRecomputesEvenIfNothingWasDroppedAndThenLetsItsInputGo) {
  int runs = 0;
  Tensor x = leaf({3}) + 1;
  const auto memory = x.storage().getWeakStorageImpl();
  const Tensors outputs = stopping_early([&](const Tensors& in, const Tail&) {
    ++runs;
    return Tensors{in[0] + 1, in[0] + 2};
  })({std::exchange(x, {})});
  outputs[0].sum().backward();
  EXPECT_EQ(runs, 2);
  EXPECT_TRUE(memory.expired());
}

}  // namespace
}  // namespace switchyard::test
