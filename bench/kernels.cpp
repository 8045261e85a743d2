// Each fast path beside its plain reference: on a GPU if there is one, in bfloat16 at the sizes of
// configs/h100_1b.yaml, and otherwise at those of the `fine` shape, in float32 unless the first
// argument is --bfloat16.
#include <benchmark/benchmark.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/allocator.h"
#include "kernels/attention.h"
#include "kernels/counting_sort.h"
#include "kernels/gpu/cuda_driver.h"
#include "kernels/joined_matmul.h"
#include "kernels/loss.h"
#include "kernels/matmul.h"
#include "kernels/optimizer_step.h"
#include "kernels/packed_matmul.h"
#include "kernels/permute.h"
#include "kernels/recurrent/causal_conv.h"
#include "kernels/recurrent/delta_rule.h"
#include "kernels/routed_matmul.h"
#include "kernels/sparse_attention.h"
#include "models/hf/weights.h"
#include "models/layers/rope.h"
#include "quantize/tuning/quantizer.h"

namespace switchyard {
namespace {

using at::Tensor;
using benchmark::State;
using compile::Tensors;

struct Shape {
  at::TensorOptions options;
  int64_t tokens;
  int64_t width;
  int64_t hidden;
  int64_t experts;
  int64_t vocabulary;
  int64_t head_dim;
  int64_t positions;

  int64_t rows() const { return 4 * tokens; }
  Tensor random(at::IntArrayRef sizes) const { return at::randn(sizes, options); }
  Tensor leaf(at::IntArrayRef sizes) const { return random(sizes).requires_grad_(); }
};

Shape& shape() {
  static Shape chosen = kernels::why_no_cuda().empty()
                            ? Shape{at::TensorOptions(at::kBFloat16).device(at::kCUDA, 0),
                                    32768,
                                    2048,
                                    1024,
                                    16,
                                    32768,
                                    128,
                                    4096}
                            : Shape{at::kFloat, 2048, 256, 128, 32, 4096, 32, 2048};
  return chosen;
}

void repeat(State& state, const std::function<void()>& work) {
  const at::Device device = shape().options.device();
  const auto finish = [&] {
    work();
    if (!device.is_cpu())
      c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
  };
  finish();  // Compiles, and warms the memory.
  while (state.KeepRunning()) finish();
}

void count_flops(State& state, int64_t multiply_adds) {
  state.counters["FLOPS"] = {2.0 * static_cast<double>(multiply_adds),
                             benchmark::Counter::kIsIterationInvariantRate};
}

// Uneven, as real routing is: the busiest expert has several times the mean.
Tensor skewed_offsets(const Shape& s) {
  const Tensor shares = at::arange(1, s.experts + 1, at::kDouble).reciprocal().cumsum(0);
  return (shares / shares[-1] * s.rows()).round().to(s.options.dtype(at::kInt));
}

void dense_mm(State& state, const Shape& s, Tensor (*multiply)(const Tensor&, const Tensor&)) {
  const Tensor x = s.random({s.tokens, s.width});
  const Tensor w = s.random({s.vocabulary, s.width});
  repeat(state, [&] { multiply(x, w.t()); });
  count_flops(state, s.tokens * w.numel());
}

// A router's float32 weights times bfloat16 tokens.
void mixed_mm(State& state, const Shape& s, bool without_copy) {
  const Tensor x = s.random({s.tokens, s.width}).to(at::kBFloat16);
  const Tensor w = s.random({s.experts, s.width}).to(at::kFloat);
  const Tensor scores = w.new_empty({s.tokens, s.experts});
  repeat(state,
         [&] { kernels::mm_into(scores, false, without_copy ? x : x.to(at::kFloat), w.t()); });
}

// Queries, keys and values, whose weights are neighbours in memory.
void joined_mm(State& state, const Shape& s, bool as_one) {
  const Tensor x = s.random({s.tokens, s.width});
  const Tensors weights =
      s.random({2 * s.width, s.width}).t().split_with_sizes({s.width, s.width / 2, s.width / 2}, 1);
  repeat(state, [&] {
    if (as_one) return void(kernels::joined_mm({x}, weights, {}));
    for (const Tensor& w : weights) kernels::mm(x, w);
  });
  count_flops(state, 2 * s.tokens * s.width * s.width);
}

void sort_choices(State& state, const Shape& s, decltype(kernels::sort_choices)* sort) {
  const Tensor choices = at::randint(s.experts, {s.tokens, 4}, s.options.dtype(at::kLong));
  repeat(state, [&] { sort(choices, 0, s.experts, s.rows()); });
}

void grouped_mm(State& state, const Shape& s, decltype(kernels::grouped_mm)* multiply) {
  const Tensor x = s.random({s.rows(), s.width});
  const Tensor w = s.random({s.experts, s.hidden, s.width});
  const Tensor offsets = skewed_offsets(s);
  repeat(state, [&] { multiply(x, w.mT(), offsets); });
  count_flops(state, x.numel() * s.hidden);
}

// 4 bits in groups of 32. Without `multiply`, the same matrix as floats.
void packed_mm(State& state, const Shape& s, int64_t rows,
               decltype(kernels::multiply_packed)* multiply, bool may_round) {
  kernels::PackedMatrix w(
      {at::randint(INT32_MAX, {s.vocabulary, s.width / 8}, at::kInt),
       at::randn({s.vocabulary, s.width / 32}, at::kHalf), Tensor(), 4, 32, s.width},
      s.options.device());
  w.may_round_inputs = may_round;
  const Tensor floats = kernels::expand_packed(w).to(s.options).contiguous();
  const kernels::PackedProduct product{s.random({rows, s.width}), &w,
                                       s.random({rows, s.vocabulary})};
  repeat(state, [&] {
    if (multiply) return multiply({&product, 1});
    kernels::linear(product.x_MK, floats);
  });
  count_flops(state, rows * floats.numel());
}

// A bfloat16 matrix, which only a CPU packs.
void packed_float_mm(State& state, const Shape& s, int64_t rows, bool may_round) {
  const kernels::PackedMatrix w(at::randn({s.vocabulary, s.width}, at::kBFloat16), may_round);
  const kernels::PackedProduct product{at::randn({rows, s.width}), &w,
                                       at::empty({rows, s.vocabulary})};
  repeat(state, [&] { kernels::multiply_packed({&product, 1}); });
  count_flops(state, rows * s.vocabulary * s.width);
}

void grouped_outer(State& state, const Shape& s, decltype(kernels::grouped_outer)* multiply) {
  const Tensor x = s.random({s.rows(), s.width});
  const Tensor grad = s.random({s.rows(), s.hidden});
  const Tensor offsets = skewed_offsets(s);
  repeat(state, [&] { multiply(grad, x, offsets); });
  count_flops(state, x.numel() * s.hidden);
}

void gather_and_sum(State& state, const Shape& s, bool is_fast) {
  namespace plain = kernels::reference;
  const Tensor x = s.random({s.tokens, s.width});
  const Tensor index = at::randperm(s.rows(), s.options.dtype(at::kLong)) % s.tokens;
  repeat(state, [&] {
    is_fast ? kernels::sum_rows(kernels::gather_rows(x, index), index, s.tokens)
            : plain::sum_rows(plain::gather_rows(x, index), index, s.tokens);
  });
}

// From the tokens to the experts and back, and a weight's gradient.
void routed_products(State& state, const Shape& s, bool fused) {
  const Tensor x = s.random({s.tokens, s.width});
  const Tensor w = s.random({s.experts, s.hidden, s.width});
  const Tensor rows = at::randperm(s.rows(), s.options.dtype(at::kLong)) % s.tokens;
  const Tensor offsets = skewed_offsets(s);
  namespace plain = kernels::reference;
  repeat(state, [&] {
    if (fused) {
      const Tensor h = kernels::routed_mm(x, rows, w.mT(), offsets);
      kernels::combined_mm({h}, {w}, offsets, rows, s.tokens);
      kernels::routed_outer(h, std::nullopt, x, rows, offsets);
      return;
    }
    const Tensor gathered = plain::gather_rows(x, rows);
    const Tensor h = plain::grouped_mm(gathered, w.mT(), offsets);
    plain::sum_rows(plain::grouped_mm(h, w, offsets), rows, s.tokens);
    plain::grouped_outer(h, gathered, offsets);
  });
  count_flops(state, 3 * s.rows() * s.width * s.hidden);
}

// Forward and backward. The reference is LibTorch's own flash attention.
void whole_attention(State& state, const Shape& s, bool is_ours) {
  const int64_t length = s.positions / 8;
  const auto heads = [&](int64_t count) { return s.leaf({8, count, length, s.head_dim}); };
  const Tensors in{heads(8), heads(4), heads(4)};
  const Tensor grad = at::randn_like(in[0]);
  repeat(state, [&] {
    const Tensor y =
        is_ours ? kernels::causal_attention(in[0], in[1], in[2])
                : at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0, true, {}, true);
    torch::autograd::grad({y}, in, {grad});
  });
  count_flops(state, 3 * grad.numel() * length);
}

// Forward and backward, for the last of four context chunks.
void late_attention(State& state, const Shape& s, decltype(kernels::causal_attention)* attend) {
  const auto heads = [&](int64_t count, int64_t positions) {
    return s.leaf({1, count, positions, s.head_dim});
  };
  const Tensors inputs{heads(8, s.positions / 4), heads(4, s.positions), heads(4, s.positions)};
  const Tensor grad = at::randn_like(inputs[0]);
  repeat(state, [&] {
    torch::autograd::grad({attend(inputs[0], inputs[1], inputs[2], {})}, inputs, {grad});
  });
}

// Forward and backward, on one sequence of eight documents.
void packed_attention(State& state, const Shape& s, decltype(kernels::causal_attention)* attend) {
  const auto heads = [&](int64_t count) { return s.leaf({1, count, s.positions, s.head_dim}); };
  const Tensors inputs{heads(8), heads(4), heads(4)};
  const Tensor positions = at::arange(s.positions).remainder(s.positions / 8).unsqueeze(0);
  const Tensor grad = at::randn_like(inputs[0]);
  repeat(state, [&] {
    torch::autograd::grad({attend(inputs[0], inputs[1], inputs[2], {positions})}, inputs, {grad});
  });
}

// Forward and backward, with GPT-OSS's window and sinks.
void sliding_attention(State& state, const Shape& s, decltype(kernels::causal_attention)* attend) {
  const auto heads = [&](int64_t count) { return s.leaf({1, count, s.positions, s.head_dim}); };
  const Tensors inputs{heads(8), heads(4), heads(4), s.leaf({8})};
  const Tensor grad = at::randn_like(inputs[0]);
  repeat(state, [&] {
    torch::autograd::grad(
        {attend(inputs[0], inputs[1], inputs[2], {.window = 128, .sinks_H = inputs[3]})}, inputs,
        {grad});
  });
}

// Forward and backward.
void loss_head(State& state, const Shape& s, bool in_chunks) {
  const Tensor x = s.leaf({s.tokens, s.width});
  const Tensor w = (s.random({s.vocabulary, s.width}) * 0.02).requires_grad_();
  const Tensor labels = at::randint(s.vocabulary, {s.tokens}, s.options.dtype(at::kLong));
  repeat(state, [&] {
    torch::autograd::grad({in_chunks ? kernels::head_loss(x, w, labels, {.ignored = -1})
                                     : kernels::reference::head_loss(x, w, labels, -1)},
                          {x, w});
  });
  count_flops(state, 3 * s.tokens * w.numel());
}

// The same with a weight for each token. The logits that are formed twice count once.
void log_probs(State& state, const Shape& s, bool in_chunks) {
  const Tensor x = s.leaf({s.tokens, s.width});
  const Tensor w = (s.random({s.vocabulary, s.width}) * 0.02).requires_grad_();
  const Tensor ids = at::randint(s.vocabulary, {s.tokens}, s.options.dtype(at::kLong));
  const Tensor weights = s.random({s.tokens}).to(at::kFloat);
  repeat(state, [&] {
    const kernels::LogProbs scores = in_chunks ? kernels::head_log_probs(x, w, ids)
                                               : kernels::reference::head_log_probs(x, w, ids);
    torch::autograd::grad({scores.log_probs_T}, {x, w}, {weights});
  });
  count_flops(state, 3 * s.tokens * w.numel());
}

void norm_and_adamw(State& state, const Shape& s, decltype(kernels::sum_of_squares)* norm,
                    decltype(kernels::adamw)* update) {
  const Tensors t =
      at::rand({4, s.experts * 3 * s.width * s.hidden}, s.options.dtype(at::kFloat)).unbind();
  const Tensor scale = t[0].new_ones({});
  repeat(state, [&] {
    norm(t[1]);
    update(t[0], t[1], t[2], t[3], 1, 1e-3, 0.9, 0.95, 1e-8, 0.1, scale, {});
  });
}

void allocate_and_fill(State& state, const Shape&, c10::Allocator* allocator) {
  constexpr size_t kBytes = 64 << 20;
  repeat(state, [&] {
    const c10::DataPtr memory = allocator->allocate(kBytes);
    std::memset(memory.get(), 1, kBytes);
    benchmark::ClobberMemory();
  });
}

// Forward and backward.
void norm_and_swiglu(State& state, const Shape& s, bool compiled) {
  compile::Region region("bench",
                         [](const Tensors& in) {
                           const Tensor unit =
                               in[0] * at::rsqrt(in[0].square().mean(-1, true) + 1e-6);
                           return Tensors{at::silu(unit) * in[1]};
                         },
                         {.enable = compiled});
  const Tensors inputs{s.leaf({s.rows(), s.hidden}), s.leaf({s.rows(), s.hidden})};
  const Tensor grad = at::randn_like(inputs[0]);
  repeat(state, [&] { torch::autograd::grad(region(inputs), inputs, {grad}); });
}

// Forward and backward.
void norm_and_rope(State& state, const Shape& s, bool compiled) {
  compile::Region region("bench",
                         [](const Tensors& in) {
                           const Tensor unit =
                               in[0] * at::rsqrt(in[0].square().mean(-1, true) + 1e-6);
                           return Tensors{models::rotate(unit * in[1], in[2], in[3])};
                         },
                         {.enable = compiled});
  const auto table = [&](int64_t halves) {
    return s.random({s.tokens, 1, halves, s.head_dim / 2}).to(at::kFloat);
  };
  const Tensors inputs{s.leaf({1, s.tokens, 8, s.head_dim}), s.leaf({s.head_dim}), table(1),
                       table(2)};
  const Tensor grad = at::randn_like(inputs[0]);
  repeat(state, [&] { torch::autograd::grad(region(inputs), {inputs[0], inputs[1]}, {grad}); });
}

// Forward, backward and the sign step.
void fake_quantize(State& state, const Shape& s, bool compiled) {
  constexpr formats::Encoding kEncoding{.group_size = 32};
  quantize::Quantizer quantizer(kEncoding, {.region = {.enable = compiled}});
  const quantize::Rounding rounding(s.random({s.experts, s.hidden, s.width}), kEncoding);
  const Tensor grad = s.random({s.experts, s.hidden, s.width}).to(at::kFloat);
  repeat(state, [&] {
    quantizer.fake_quantize(rounding).backward(grad);
    for (const Tensor& learned : rounding.learned())
      learned.detach().sub_(std::exchange(learned.mutable_grad(), Tensor()).sign_(), 1e-4);
  });
}

void round_to_q4_k(State& state, const Shape& s, bool searches, bool uses_kernels) {
  constexpr formats::Encoding kEncoding{formats::Grid::kQ4K, 4, 32};
  quantize::Quantizer quantizer(kEncoding, {.uses_kernels = uses_kernels});
  const Tensor weight = s.random({s.experts, s.hidden, s.width});
  const Tensor importance = s.random({s.experts, s.width}).to(at::kFloat).square();
  repeat(state, [&] {
    quantize::Rounding rounding(weight, kEncoding);
    if (searches) quantizer.search(rounding, importance);
    quantizer.quantize(rounding);
  });
}

// The token that follows a quarter of the positions, in a Qwen3-MoE of four layers.
void next_token(State& state, const Shape& s, bool cached) {
  const at::NoGradGuard no_grad;
  const auto model =
      models::build_model(models::parse_model_config({{"model_type", "qwen3_moe"},
                                                      {"num_hidden_layers", 4},
                                                      {"vocab_size", s.vocabulary},
                                                      {"hidden_size", s.width},
                                                      {"num_attention_heads", 8},
                                                      {"head_dim", s.head_dim},
                                                      {"num_experts", s.experts},
                                                      {"num_experts_per_tok", 4},
                                                      {"moe_intermediate_size", s.hidden}}));
  models::initialize_weights(model->config(), nn::allocate_parameters(*model, s.options), 0);
  const Tensor ids =
      at::randint(s.vocabulary, {1, s.positions / 4 + 1}, s.options.dtype(at::kLong));
  models::BlockRunner runner(model->config());
  models::KvCache before(model->config());
  model->extend(ids.slice(1, 0, -1), before);
  repeat(state, [&] {
    models::KvCache cache = before;
    const Tensor x =
        cached ? model->extend(ids.slice(1, -1), cache) : model->decode(ids, runner).x_BSD;
    model->logits(x.select(1, -1));
  });
}

template <typename Function, typename... Args>
void add(const std::string& name, Function function, Args... args) {
  benchmark::RegisterBenchmark(name, function, shape(), args...)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

// Forward and backward, with Qwen3.5's heads, on a sequence of `times` the usual length.
void delta_rule(State& state, const Shape& s, int64_t times,
                decltype(kernels::gated_delta_rule)* rule) {
  const int64_t length = times * s.positions;
  const auto unit = [&] {
    return (s.random({1, length, 2, 128}) / std::sqrt(128)).requires_grad_();
  };
  const auto share = [&](double sign) {
    return (sign * at::rand({1, length, 4}, s.options.dtype(at::kFloat))).requires_grad_();
  };
  const Tensors in{unit(), unit(), s.leaf({1, length, 4, 128}), share(-0.1), share(1)};
  const Tensor grad = at::randn_like(in[2]);
  repeat(state, [&] {
    torch::autograd::grad({rule({in[0], in[1], in[2], in[3], in[4]}).y_BSHe}, in, {grad});
  });
  count_flops(state, 9 * grad.numel() * 128);
}

// Forward and backward.
void causal_conv(State& state, const Shape& s, decltype(kernels::causal_conv_silu)* convolve) {
  const Tensors in{s.leaf({1, s.positions, 4 * s.width}), s.leaf({4 * s.width, 4})};
  const Tensor grad = at::randn_like(in[0]);
  repeat(state, [&] { torch::autograd::grad({convolve(in[0], in[1], {})}, in, {grad}); });
}

// Forward and backward. Each query sees every eighth of its keys.
void sparse_attention(State& state, const Shape& s, decltype(kernels::sparse_attention)* attend) {
  const auto heads = [&] { return s.leaf({1, 8, s.positions, s.head_dim}); };
  const Tensors in{heads(), heads(), heads()};
  const Tensor index = at::arange(s.positions, s.options.dtype(at::kInt));
  const Tensor keys = (index.view({1, -1, 1}) - index.slice(0, 0, s.positions, 8)).clamp_min(-1);
  const Tensor grad = at::randn_like(in[0]);
  repeat(state,
         [&] { torch::autograd::grad({attend(in[0], in[1], in[2], keys, 0.1)}, in, {grad}); });
}

void add_all() {
  namespace plain = kernels::reference;
  add("mm/fast", dense_mm, &kernels::mm);
  add("mm/reference", dense_mm, +[](const Tensor& a, const Tensor& b) { return a.mm(b); });
  add("mixed_mm/fast", mixed_mm, true);
  add("mixed_mm/reference", mixed_mm, false);
  add("joined_mm/fast", joined_mm, true);
  add("joined_mm/reference", joined_mm, false);
  add("sort_choices/fast", sort_choices, &kernels::sort_choices);
  add("sort_choices/reference", sort_choices, &plain::sort_choices);
  add("grouped_mm/fast", grouped_mm, &kernels::grouped_mm);
  add("grouped_mm/reference", grouped_mm, &plain::grouped_mm);
  for (const int64_t rows : {1, 8, 512}) {
    const std::string name = fmt::format("packed_mm_{}_rows", rows);
    add(name + "/fast", packed_mm, rows, &kernels::multiply_packed, false);
    add(name + "/integers", packed_mm, rows, &kernels::multiply_packed, true);
    add(name + "/16_bit_floats", packed_float_mm, rows, false);
    add(name + "/16_bit_integers", packed_float_mm, rows, true);
    add(name + "/reference", packed_mm, rows, &plain::multiply_packed, false);
    add(name + "/floats", packed_mm, rows, nullptr, false);
  }
  add("grouped_outer/fast", grouped_outer, &kernels::grouped_outer);
  add("grouped_outer/reference", grouped_outer, &plain::grouped_outer);
  add("gather_and_sum/fast", gather_and_sum, true);
  add("gather_and_sum/reference", gather_and_sum, false);
  add("routed_products/fast", routed_products, true);
  add("routed_products/reference", routed_products, false);
  add("attention/fast", whole_attention, true);
  add("attention/reference", whole_attention, false);
  add("late_attention/fast", late_attention, &kernels::causal_attention);
  add("late_attention/reference", late_attention, &plain::causal_attention);
  add("packed_attention/fast", packed_attention, &kernels::causal_attention);
  add("packed_attention/reference", packed_attention, &plain::causal_attention);
  add("sliding_attention/fast", sliding_attention, &kernels::causal_attention);
  add("sliding_attention/reference", sliding_attention, &plain::causal_attention);
  add("sparse_attention/fast", sparse_attention, &kernels::sparse_attention);
  add("sparse_attention/reference", sparse_attention, &plain::sparse_attention);
  add("delta_rule/fast", delta_rule, 1, &kernels::gated_delta_rule);
  add("delta_rule/ten_times_as_long", delta_rule, 10, &kernels::gated_delta_rule);
  add("delta_rule/reference", delta_rule, 1, &plain::gated_delta_rule);
  add("causal_conv/fast", causal_conv, &kernels::causal_conv_silu);
  add("causal_conv/reference", causal_conv, &plain::causal_conv_silu);
  add("loss_head/fast", loss_head, true);
  add("loss_head/reference", loss_head, false);
  add("log_probs/fast", log_probs, true);
  add("log_probs/reference", log_probs, false);
  add("norm_and_adamw/fast", norm_and_adamw, &kernels::sum_of_squares, &kernels::adamw);
  add("norm_and_adamw/reference", norm_and_adamw, &plain::sum_of_squares, &plain::adamw);
  add("allocate_and_fill/fast", allocate_and_fill, &kernels::caching_allocator());
  add("allocate_and_fill/reference", allocate_and_fill, c10::GetDefaultCPUAllocator());
  add("norm_and_swiglu/fast", norm_and_swiglu, true);
  add("norm_and_swiglu/reference", norm_and_swiglu, false);
  add("norm_and_rope/fast", norm_and_rope, true);
  add("norm_and_rope/reference", norm_and_rope, false);
  add("fake_quantize/fast", fake_quantize, true);
  add("fake_quantize/reference", fake_quantize, false);
  add("round_to_nearest/fast", round_to_q4_k, false, true);
  add("round_to_nearest/reference", round_to_q4_k, false, false);
  add("search_scales/fast", round_to_q4_k, true, true);
  add("search_scales/reference", round_to_q4_k, true, false);
  add("next_token/fast", next_token, true);
  add("next_token/reference", next_token, false);
}

}  // namespace
}  // namespace switchyard

// NOLINTNEXTLINE(bugprone-exception-escape): a failure may as well abort.
int main(int argc, char** argv) {
  switchyard::kernels::install_caching_allocator();  // The references get it too.
  if (argc > 1 && std::string_view(argv[1]) == "--bfloat16") {
    switchyard::shape().options = switchyard::shape().options.dtype(at::kBFloat16);
    argv[1] = argv[0];
    ++argv;
    --argc;
  }
  switchyard::add_all();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
