#include "nn/flat_buffer.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

struct Scale final : nn::Layer<Scale> {
  nn::Parameter& weight = add_parameter("weight", at::full({3}, 2.0));
  Tensor forward(const Tensor& x) const { return x * *weight; }
};

TEST(Module, HooksSeeEachCallAndBindingsAreUndone) {
  nn::Module root;
  auto& scale = root.add_child<nn::Module>("outer").add_child<Scale>("inner");
  EXPECT_EQ(root.named_parameters().at(0).name, "outer.inner.weight");
  std::vector<double> seen;
  scale.add_hook(
      [&](const Tensors&, const Tensor& output) { seen.push_back(output.sum().item<double>()); });
  {
    nn::ScopedBinding binding;
    binding.bind(scale.weight, at::full({3}, 5.0));
    scale(at::ones({3}));
  }
  scale(at::ones({3}));
  EXPECT_THAT(seen, ElementsAre(15, 6));
}

TEST(FlatBuffer, ParametersAndGradientsLiveInOneBufferEach) {
  nn::Module root;
  const auto& first = root.add_child<Scale>("first");
  const auto& second = root.add_child<Scale>("second");
  nn::FlatBuffer buffer(root.named_parameters(), at::kFloat);
  buffer.values().fill_(3);
  buffer.allocate_gradients();
  for (int pass = 0; pass < 2; ++pass) second(first(at::ones({3}))).sum().backward();
  EXPECT_EQ(buffer.gradients().sum().item<double>(), 2 * 2 * 3 * 3);
  EXPECT_TRUE(buffer.part(buffer.gradients(), 1).equal(at::full({3}, 6.0)));
}

TEST(FlatBuffer, ClosedGradientsHoldNoMemoryAndTheirViewsSeeTheNextOnes) {
  nn::Module root;
  const auto& scale = root.add_child<Scale>("scale");
  nn::FlatBuffer buffer(root.named_parameters(), at::kFloat);
  buffer.allocate_gradients();
  const Tensor view = buffer.gradients().slice(0, 1, 5);
  for (const float input : {2.0F, 5.0F}) {
    buffer.close_gradients();
    EXPECT_EQ(view.storage().nbytes(), 0);
    scale(at::full({3}, input)).sum().backward();
    buffer.settle_gradients();
    EXPECT_TRUE(view.equal(at::tensor({input, input, 0.0F, 0.0F})));
  }
}

TEST(FlatBuffer, TakenGradientsHaveZerosInTheGapsAndWhereThereWasNone) {
  nn::Module root;
  root.add_child<Scale>("unused");
  const auto& used = root.add_child<Scale>("used");
  nn::FlatBuffer buffer(root.named_parameters(), at::kBFloat16, /*parts=*/3);
  buffer.make_trainable();
  used(at::ones({3}, at::kBFloat16)).sum().backward();
  const Tensor want = at::zeros({3 * 64});
  buffer.part(want, 1).fill_(1);
  EXPECT_TRUE(close(buffer.take_gradients(), want, 0));
  EXPECT_FALSE(buffer.take_gradients().any().item<bool>());
}

}  // namespace
}  // namespace switchyard::test
