// The compiler's passes that save memory traffic, on the CPU as on a GPU.
#include <random>

#include "compile/marks.h"
#include "kernels/matmul.h"
#include "models/layers/experts.h"
#include "models/layers/rope.h"
#include "nn/flat_buffer.h"
#include "tests/compile/compare.h"
#include "tests/gpu/gpu_fixture.h"

namespace switchyard::test {
namespace {

using TrafficPasses = OnGpu;

int64_t steps_named(const std::vector<std::string>& steps, const std::string& name) {
  return std::ranges::count(steps, name);
}

Tensor with_unit_rows(const Tensor& x, const Tensor& gain) {
  const Tensor wide = x.to(at::kFloat);
  return gain * (wide * at::rsqrt(wide.square().mean(-1, true) + 1e-6)).to(x.scalar_type());
}

TEST_P(TrafficPasses, ANormWithRopeIsOneKernelEachWay) {
  for (const auto& [dtype, head, norms_each_head] :
       {std::tuple(at::kFloat, 32, true), {at::kBFloat16, 128, true}, {at::kFloat, 6, false}}) {
    const Function function = [head, norms_each_head](const Tensors& in) {
      const auto heads = [&](const Tensor& x) { return x.unflatten(-1, {-1, head}); };
      return Tensors{models::rotate(norms_each_head ? with_unit_rows(heads(in[0]), in[1])
                                                    : heads(with_unit_rows(in[0], in[1])),
                                    in[2], in[3])};
    };
    const auto trained = [&](at::IntArrayRef sizes) {
      return up(at::randn(sizes).to(dtype).requires_grad_());
    };
    const Tensors inputs{trained({2, 13, 3 * head}), trained({norms_each_head ? head : 3 * head}),
                         up(at::randn({13, 1, 1, head / 2})), up(at::randn({13, 1, 2, head / 2}))};
    Region region("r", function);
    EXPECT_TRUE(agree(std::ref(region), function, inputs, dtype == at::kFloat ? 1e-5 : 0x1p-7));
    const compile::RegionReport report = region.reports().at(0);
    EXPECT_THAT(report.forward, ElementsAre("kernel"));
    // Then come the sum of the gain's partial sums, and its rounding.
    std::vector<std::string> backward{"kernel", "aten::sum"};
    if (dtype != at::kFloat) backward.emplace_back("kernel");
    EXPECT_EQ(report.backward, backward);
  }
}

TEST_P(TrafficPasses, ColumnsAreSummedForAnyNumberOfRows) {
  const Function function = [](const Tensors& in) {
    return Tensors{in[0] * in[1] + in[2], in[0].exp().sum(0, true)};
  };
  for (const int64_t columns : {2, 37, 1040}) {
    Region region("r", function);
    for (const int64_t rows : {40, 0, 1, 16, 17, 100}) {
      const Tensors inputs{up(leaf({rows, columns})), up(leaf({columns})), up(leaf({1, columns}))};
      compile::mark_dynamic(inputs[0], 0);
      EXPECT_TRUE(agree(std::ref(region), function, inputs, 1e-5)) << rows << " x " << columns;
    }
    EXPECT_EQ(region.reports().at(0).traces, 1);
  }
}

// Each program reshapes 240 elements at random between pointwise work, flips and reductions.
TEST_P(TrafficPasses, RandomReshapesAndFlipsAgreeWithEagerCode) {
  const std::vector<std::vector<int64_t>> shapes = {
      {240},   {20, 12}, {2, 10, 12},      {20, 2, 6}, {20, 3, 4},   {4, 60},
      {40, 6}, {6, 40},  {2, 5, 2, 1, 12}, {10, 24},   {20, 2, 2, 3}};
  const auto program = [&](int seed, Tensor x, const Tensor& other) {
    std::mt19937 random(seed);
    for (int step = 0; step < 7; ++step) {
      x = x.reshape(shapes[random() % shapes.size()]);
      const auto dim = static_cast<int64_t>(random() % x.dim());
      const Tensor y = other.view_as(x);
      const Tensor choices[] = {x.tanh() * y,
                                x.flip(dim) * y + x,
                                x - x.mean(-1, true),
                                x * y.flatten().narrow(0, 0, x.size(-1)),
                                x.softmax(-1) + y.flip(-1),
                                x * y.narrow(-1, 0, 1).sigmoid()};
      x = choices[random() % std::size(choices)];
    }
    return x;
  };
  // Several programs share a region, since building its kernels takes most of the time.
  for (int first = 0; first < 24; first += 8) {
    const Function function = [&](const Tensors& in) {
      Tensors results;
      for (int i = 0; i < 8; ++i) results.push_back(program(first + i, in[2 * i], in[2 * i + 1]));
      return results;
    };
    Tensors inputs;
    for (int i = 0; i < 16; ++i) inputs.push_back(up(leaf({240})));
    Region region("r", function);
    EXPECT_TRUE(agree(std::ref(region), function, inputs, 2e-5)) << "seeds from " << first;
    EXPECT_THAT(region.reports().at(0).fallback_reasons, ElementsAre());
  }
}

struct Projections : nn::Module, nn::Pure {
  explicit Projections(bool has_biases)
      : q(add_child<models::Linear>("q", 32, 32, nn::Sharding::kReplicated, has_biases)),
        k(add_child<models::Linear>("k", 32, 8, nn::Sharding::kReplicated, has_biases)),
        v(add_child<models::Linear>("v", 32, 16, nn::Sharding::kReplicated, has_biases)),
        gate(add_child<models::GroupedLinear>("gate", 2, 32, 8)),
        up(add_child<models::GroupedLinear>("up", 2, 32, 8)) {}

  Tensors run(const Tensors& in) const {
    const Tensor queries = q(in[0]).unflatten(-1, {4, 8}).tanh().flatten(2);
    // No strides can show the keys flattened, so they are copied out, as the values are.
    const Tensor keys = k(in[0]).flatten().sigmoid().view({2, 20, 8});
    return {at::cat({queries, keys, v(in[0])}, 2), at::silu(gate(in[1], in[2])) * up(in[1], in[2])};
  }

  models::Linear& q;
  models::Linear& k;
  models::Linear& v;
  models::GroupedLinear& gate;
  models::GroupedLinear& up;
};

TEST_P(TrafficPasses, ProjectionsOfOneInputAreJoinedOnAGpuAndTheirGradientsStayFloat32) {
  for (const bool has_biases : {false, true}) {
    Projections module(has_biases);
    nn::FlatBuffer buffer(module.named_parameters(),
                          at::TensorOptions(at::kBFloat16).device(gpu()));
    buffer.values().copy_(at::randn(buffer.values().sizes()) / 4);
    buffer.allocate_gradients();
    Region region("r", {}, [](nn::Module& owner, const Tensors& in) {
      return static_cast<Projections&>(owner).run(in);
    });
    const Tensors inputs{up(at::randn({2, 20, 32}).to(at::kBFloat16).requires_grad_()),
                         up(at::randn({40, 32}).to(at::kBFloat16).requires_grad_()),
                         up(at::tensor({15, 40}, at::kInt))};
    Tensors parameters;
    for (const auto& [name, slot] : module.named_parameters()) parameters.push_back(**slot);
    EXPECT_TRUE(agree([&](const Tensors& in) { return region(module, in); },
                      [&](const Tensors& in) { return module.run(in); }, inputs, 0x1p-6,
                      parameters));
    const compile::RegionReport report = region.reports().at(0);
    EXPECT_EQ(steps_named(report.forward, "switchyard::joined_mm"), gpu().is_cpu() ? 0 : 1);
    EXPECT_EQ(steps_named(report.backward, "switchyard::joined_mm"), gpu().is_cpu() ? 0 : 2);

    // Two passes add up in the buffer, and nothing on the way rounds to 16 bits.
    const Tensor upstream = at::randn({2, 20, 16}).to(at::kBFloat16);
    for (int pass = 0; pass < 2; ++pass)
      region(module, inputs)[0].backward(up(at::pad(upstream, {40, 0})));
    const auto exact = [](const Tensor& x) {
      return x.detach().cpu().flatten(0, 1).to(at::kFloat);
    };
    EXPECT_TRUE(close(module.v.weight->grad(), 2 * exact(upstream).t().mm(exact(inputs[0])), 1e-6));
  }
}

TEST_P(TrafficPasses, AFloat32MatmulReadsSixteenBitTokensWithoutACopy) {
  const Function function = [](const Tensors& in) {
    return Tensors{kernels::linear(in[0].flatten(0, 1).to(at::kFloat), in[1])};
  };
  const Tensor x = up(at::randn({2, 9, 40}).to(at::kBFloat16));
  Region region("r", function);
  EXPECT_TRUE(agree(std::ref(region), function, {x, up(leaf({5, 40}))}, 1e-6));
  Region trained("r", function, {.pure = true});
  EXPECT_TRUE(agree(std::ref(trained), function, {x.requires_grad_(), up(leaf({5, 40}))}, 0x1p-7));
  EXPECT_THAT(trained.reports().at(0).forward, ElementsAre("switchyard::mm"));
  EXPECT_THAT(trained.reports().at(0).backward, ElementsAre("switchyard::mm", "switchyard::mm"));

  // Eager code saves the copy, so its caller may write to the tokens.
  const auto then_writing = [](const Function& inner) {
    return [inner](const Tensors& in) {
      Tensor tokens = in[0] * 2;
      tokens += inner({tokens, in[1]})[0].sum().to(at::kBFloat16);
      return Tensors{tokens};
    };
  };
  EXPECT_TRUE(agree(then_writing(std::ref(region)), then_writing(function), {x, up(leaf({5, 40}))},
                    0x1p-7));
}

TEST_P(TrafficPasses, OneGradientMayFeedTheSumsOfTwoInputs) {
  const Function gated_cell = [](const Tensors& in) {
    const auto gate = [&](int i) {
      return kernels::linear(in[0], in[i]) + kernels::linear(in[1], in[i + 1]);
    };
    return Tensors{gate(2).sigmoid() * gate(4).tanh()};
  };
  Tensors inputs;
  for (const int64_t rows : {9, 9, 16, 16, 16, 16})
    inputs.push_back(up((at::randn({rows, 16}) / 2).to(at::kBFloat16).requires_grad_()));
  Region region("r", gated_cell);
  EXPECT_TRUE(agree(std::ref(region), gated_cell, inputs, 0x1p-6));
  EXPECT_THAT(region.reports().at(0).fallback_reasons, ElementsAre());
}

RUN_ON_GPUS(TrafficPasses);
INSTANTIATE_TEST_SUITE_P(Cpu, TrafficPasses, ::testing::Values(at::Device(at::kCPU)));

}  // namespace
}  // namespace switchyard::test
