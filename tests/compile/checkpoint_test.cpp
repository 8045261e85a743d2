#include "compile/checkpoint.h"

#include "compile/region.h"
#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using compile::checkpoint;
using compile::Region;

Function checkpointed(const Function& function) {
  return [function](const Tensors& in) { return checkpoint(function, in); };
}

Tensors layer(const Tensors& in) { return {at::silu(in[0].sin().mm(in[1])) * in[0]}; }

TEST(Checkpoint, LetsActivationsGo) {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
  const Function function = [&](const Tensors& in) {
    const Tensor hidden = in[0].sin();
    activation = hidden.storage().getWeakStorageImpl();
    return Tensors{hidden.cos()};
  };
  const Tensors kept = function({leaf({8})});
  EXPECT_FALSE(activation->expired());
  const Tensors dropped = checkpoint(function, {leaf({8})});
  EXPECT_TRUE(activation->expired());
  dropped[0].sum().backward();
  EXPECT_TRUE(activation->expired()) << "the recomputed one is let go too";
}

TEST(Checkpoint, RecomputesOnceAndRepeatsRandomDraws) {
  int runs = 0;
  Region region("r",
                [](const Tensors& in) { return Tensors{at::dropout(layer(in)[0], 0.5, true)}; });
  const Function noisy = [&](const Tensors& in) {
    ++runs;
    const Tensor y = at::dropout(region(in)[0], 0.5, true);
    return Tensors{y.exp(), y.square().sum()};
  };
  const Tensors inputs{leaf({6, 4}), leaf({4, 4})};
  outputs_and_gradients(checkpointed(noisy), inputs, {});
  EXPECT_EQ(runs, 2);
  const Tensor next_draw = at::rand({});
  EXPECT_TRUE(agree(checkpointed(noisy), noisy, inputs, 0));
  EXPECT_TRUE(at::rand({}).equal(next_draw)) << "the recomputation leaves the generator as it was";
  EXPECT_EQ(region.reports().at(0).fallbacks, 0);
}

// The second block's dynamic graph would accept the first block's 48 rows too, and saves other
// tensors than the static one did.
TEST(Checkpoint, RecomputesWithItsOwnGraphAfterARecompile) {
  int traces = 0;
  Region region("r", [&](const Tensors& in) {
    return ++traces == 1 ? layer(in) : layer({in[0].cos(), in[1]});
  });
  const Function compiled = [&](const Tensors& in) {
    const Tensor first = checkpoint(std::ref(region), {in[0], in[2]})[0];
    compile::mark_dynamic(in[1], 0);
    return Tensors{first, checkpoint(std::ref(region), {in[1], in[2]})[0]};
  };
  const Function eager = [](const Tensors& in) {
    return Tensors{layer({in[0], in[2]})[0], layer({in[1].cos(), in[2]})[0]};
  };
  EXPECT_TRUE(agree(compiled, eager, {leaf({48, 4}), leaf({80, 4}), leaf({4, 4})}, 1e-6));
  EXPECT_EQ(traces, 2);
}

TEST(Checkpoint, RecomputationKeepsTheForwardsRoutingWhenATieBreaksTheOtherWay) {
  for (const bool compiled : {false, true}) {
    Region router("r",
                  [](const Tensors& in) {
                    const Tensor choice = compile::pin((in[0] + in[1]).argmax(1, true));
                    return Tensors{in[0].gather(1, choice).exp()};
                  },
                  {.enable = compiled});
    Tensor nudge = at::tensor({1e-6F, 0.0F});
    const Tensor scores = at::zeros({1, 2}).requires_grad_();
    const Tensor y =
        checkpoint([&](const Tensors& in) { return router({in[0], nudge}); }, {scores})[0];
    nudge = -nudge;
    y.sum().backward();
    EXPECT_TRUE(scores.grad().equal(at::tensor({1.0F, 0.0F}).view({1, 2})));
  }
}

TEST(Checkpoint, AnInputChangedInPlaceIsAnError) {
  const Tensor x = leaf({3}) * 2;
  const Tensor y = checkpoint([](const Tensors& in) { return Tensors{in[0].sin()}; }, {x})[0];
  x.add_(1);
  EXPECT_THAT([&] { y.sum().backward(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("changed in place")));
}

TEST(Checkpoint, ASavedTensorChangedInPlaceIsAnError) {
  const Tensor y = checkpoint([](const Tensors& in) { return Tensors{in[0].exp().add_(1)}; },
                              {leaf({3}), Tensor()})[0];
  EXPECT_THROW(y.sum().backward(), c10::Error);

  const Tensor weight = leaf({3});
  const Tensor z =
      checkpoint([&](const Tensors& in) { return Tensors{in[0] * weight}; }, {leaf({3})})[0];
  weight.detach().add_(1);
  EXPECT_THROW(z.sum().backward(), c10::Error);
}

TEST(Checkpoint, DrawsAfterARememberedDrawStayTheSame) {
  const Function function = [](const Tensors& in) {
    const Tensor noise = compile::remember([] { return at::rand({64}); });
    return Tensors{at::dropout(in[0] * noise, 0.5, true)};
  };
  EXPECT_TRUE(agree(checkpointed(function), function, {leaf({64})}, 0));
}

TEST(Checkpoint, NestsInAnotherAndInARegion) {
  const Tensors inputs{leaf({6, 4}), leaf({4, 4})};
  EXPECT_TRUE(agree(checkpointed(checkpointed(layer)), layer, inputs, 0));
  Region region("r", checkpointed(layer));
  EXPECT_TRUE(agree(std::ref(region), layer, inputs, 1e-6));
}

}  // namespace
}  // namespace switchyard::test
