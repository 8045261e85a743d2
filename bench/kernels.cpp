// Each fast path beside its plain reference, at the sizes of the `fine` shape.
#include <benchmark/benchmark.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/allocator.h"
#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/optimizer.h"
#include "kernels/permute.h"
#include "quantize/quantizer.h"

namespace switchyard {
namespace {

using at::Tensor;
using benchmark::State;
using compile::Tensors;

constexpr int64_t kTokens = 2048;
constexpr int64_t kRows = 4 * kTokens;
constexpr int64_t kWidth = 256;
constexpr int64_t kHidden = 128;
constexpr int64_t kExperts = 32;

void repeat(State& state, const std::function<void()>& work) {
  work();  // Compiles, and warms the memory.
  while (state.KeepRunning()) work();
}

void count_flops(State& state, int64_t multiply_adds) {
  state.counters["FLOPS"] = {2.0 * static_cast<double>(multiply_adds),
                             benchmark::Counter::kIsIterationInvariantRate};
}

// Uneven, as real routing is: the busiest expert has several times the mean.
Tensor skewed_offsets() {
  const Tensor shares = at::arange(1, kExperts + 1, at::kDouble).reciprocal().cumsum(0);
  return (shares / shares[-1] * kRows).round().to(at::kInt);
}

void dense_mm(State& state, Tensor (*multiply)(const Tensor&, const Tensor&)) {
  const Tensor x = at::randn({kTokens, kWidth});
  const Tensor w = at::randn({4096, kWidth});
  repeat(state, [&] { multiply(x, w.t()); });
  count_flops(state, kTokens * w.numel());
}

void grouped_mm(State& state, decltype(kernels::grouped_mm)* multiply) {
  const Tensor x = at::randn({kRows, kWidth});
  const Tensor w = at::randn({kExperts, kHidden, kWidth});
  const Tensor offsets = skewed_offsets();
  repeat(state, [&] { multiply(x, w.mT(), offsets); });
  count_flops(state, kRows * kWidth * kHidden);
}

void grouped_outer(State& state, decltype(kernels::grouped_outer)* multiply) {
  const Tensor x = at::randn({kRows, kWidth});
  const Tensor grad = at::randn({kRows, kHidden});
  const Tensor offsets = skewed_offsets();
  repeat(state, [&] { multiply(grad, x, offsets); });
  count_flops(state, kRows * kWidth * kHidden);
}

void gather_and_sum(State& state, decltype(kernels::gather_rows)* gather,
                    decltype(kernels::sum_rows)* sum) {
  const Tensor x = at::randn({kTokens, kWidth});
  const Tensor index = at::randperm(kRows, at::kLong) % kTokens;
  repeat(state, [&] { sum(gather(x, index), index, kTokens); });
}

// Forward and backward, for the last of four context chunks.
void late_attention(State& state, decltype(kernels::causal_attention)* attend) {
  const auto heads = [](int64_t count, int64_t positions) {
    return at::randn({1, count, positions, 32}).requires_grad_();
  };
  const Tensors inputs{heads(8, kTokens / 4), heads(4, kTokens), heads(4, kTokens)};
  const Tensor grad = at::randn_like(inputs[0]);
  repeat(state,
         [&] { torch::autograd::grad({attend(inputs[0], inputs[1], inputs[2])}, inputs, {grad}); });
}

void norm_and_adamw(State& state, decltype(kernels::sum_of_squares)* norm,
                    decltype(kernels::adamw)* update) {
  const Tensors t = at::rand({4, kExperts * 3 * kWidth * kHidden}).unbind();
  repeat(state, [&] {
    norm(t[1]);
    update(t[0], t[1], t[2], t[3], 1, 1e-3, 0.9, 0.95, 1e-8, 0.1, at::ones({}));
  });
}

void allocate_and_fill(State& state, c10::Allocator* allocator) {
  constexpr size_t kBytes = 64 << 20;
  repeat(state, [&] {
    const c10::DataPtr memory = allocator->allocate(kBytes);
    std::memset(memory.get(), 1, kBytes);
    benchmark::ClobberMemory();
  });
}

// Forward and backward.
void norm_and_swiglu(State& state, bool compiled) {
  compile::Region region("bench",
                         [](const Tensors& in) {
                           const Tensor unit =
                               in[0] * at::rsqrt(in[0].square().mean(-1, true) + 1e-6);
                           return Tensors{at::silu(unit) * in[1]};
                         },
                         {.enable = compiled});
  const Tensors inputs{at::randn({kRows, kHidden}).requires_grad_(),
                       at::randn({kRows, kHidden}).requires_grad_()};
  const Tensor grad = at::randn({kRows, kHidden});
  repeat(state, [&] { torch::autograd::grad(region(inputs), inputs, {grad}); });
}

// Forward, backward and the sign step.
void fake_quantize(State& state, bool compiled) {
  quantize::Quantizer quantizer(4, false, {.enable = compiled});
  quantize::Rounding rounding(at::randn({kExperts, kHidden, kWidth}), 32);
  const Tensor grad = at::randn({kExperts, kHidden, kWidth});
  repeat(state, [&] {
    quantizer.fake_quantize(rounding).backward(grad);
    rounding.step(1e-4);
  });
}

template <typename Function, typename... Args>
void add(const std::string& name, Function function, Args... args) {
  benchmark::RegisterBenchmark(name, function, args...)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

void add_all() {
  namespace plain = kernels::reference;
  add("mm/fast", dense_mm, &kernels::mm);
  add("mm/reference", dense_mm, +[](const Tensor& a, const Tensor& b) { return a.mm(b); });
  add("grouped_mm/fast", grouped_mm, &kernels::grouped_mm);
  add("grouped_mm/reference", grouped_mm, &plain::grouped_mm);
  add("grouped_outer/fast", grouped_outer, &kernels::grouped_outer);
  add("grouped_outer/reference", grouped_outer, &plain::grouped_outer);
  add("gather_and_sum/fast", gather_and_sum, &kernels::gather_rows, &kernels::sum_rows);
  add("gather_and_sum/reference", gather_and_sum, &plain::gather_rows, &plain::sum_rows);
  add("late_attention/fast", late_attention, &kernels::causal_attention);
  add("late_attention/reference", late_attention, &plain::causal_attention);
  add("norm_and_adamw/fast", norm_and_adamw, &kernels::sum_of_squares, &kernels::adamw);
  add("norm_and_adamw/reference", norm_and_adamw, &plain::sum_of_squares, &plain::adamw);
  add("allocate_and_fill/fast", allocate_and_fill, &kernels::caching_allocator());
  add("allocate_and_fill/reference", allocate_and_fill, c10::GetDefaultCPUAllocator());
  add("norm_and_swiglu/fast", norm_and_swiglu, true);
  add("norm_and_swiglu/reference", norm_and_swiglu, false);
  add("fake_quantize/fast", fake_quantize, true);
  add("fake_quantize/reference", fake_quantize, false);
}

}  // namespace
}  // namespace switchyard

// NOLINTNEXTLINE(bugprone-exception-escape): a failure may as well abort.
int main(int argc, char** argv) {
  switchyard::kernels::install_caching_allocator();  // The references get it too.
  switchyard::add_all();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
