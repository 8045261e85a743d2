// Compiled code gives eager code's results and gradients.
#include <torch/csrc/autograd/custom_function.h>

#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using X = const Tensor&;

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(torch::autograd::AutogradContext* context, X x) {
    context->save_for_backward({x});
    return x * x * x;
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    return {grads[0] * 3 * context->get_saved_variables()[0].square()};
  }
};

// From x and y of shape [rows, 12], and w of shape [12, 12].
struct Case {
  const char* name;
  Tensor (*function)(X x, X y, X w);
};

Tensor labels_for(X x) { return x.argmax(1).masked_fill(x.select(1, 0) > 1, -100); }

const Case kCases[] = {
    {"swiglu", [](X x, X y, X) { return at::silu(x) * y; }},
    {"rms_norm",
     [](X x, X, X w) { return x * at::rsqrt(x.square().mean(-1, true) + 1e-6) * w[0]; }},
    {"softmax_topk", [](X x, X, X) { return std::get<0>(x.softmax(-1).topk(3)); }},
    {"cross_entropy",
     [](X x, X y, X) { return at::cross_entropy_loss(x, labels_for(y), {}, at::Reduction::Sum); }},
    {"cross_entropy_per_row",
     [](X x, X y, X) { return at::cross_entropy_loss(x, labels_for(y), {}, at::Reduction::None); }},
    {"linear", [](X x, X, X w) { return at::linear(x, w, w[1]).relu().matmul(w); }},
    {"rope",
     [](X x, X, X w) {
       return (x.unflatten(1, {2, 6}).flip(1) * w[0].view({2, 6})).flatten(1) + x;
     }},
    {"flip_rows", [](X x, X y, X) { return (x * 2).flip(0) - y; }},
    {"chunk_cat",
     [](X x, X y, X) { return at::cat({x.chunk(2, 1)[1].sigmoid(), y.slice(1, 0, 12, 2)}, 1); }},
    {"slice_rows", [](X x, X, X) { return x.exp().slice(0, 1) * 3; }},
    {"transposed", [](X x, X y, X) { return (x.t() * 2 + y.t().tanh()).t().reshape({-1}); }},
    {"square_transpose",
     [](X x, X, X w) {
       const Tensor m = w * 2;
       return x.matmul(m + m.t());
     }},
    {"column_sum", [](X x, X y, X) { return y - x.sum(0, true) / at::Scalar(x.sym_size(0) + 1); }},
    {"row_sum_dropped",
     [](X x, X y, X) { return y * x.abs().sum(1).unsqueeze(1) + x.amin(1, true); }},
    {"one_column",
     [](X x, X, X) {
       const Tensor e = x.exp();
       return e / e.slice(1, 3, 4);
     }},
    {"masks",
     [](X x, X y, X) {
       return at::where((x > 0) & ~(y >= x), x.clamp(-0.5, 0.5), at::maximum(x, y));
     }},
    {"in_place", [](X x, X y, X) { return (x * 2).add_(y, 3).mul_(0.5).masked_fill_(y < 0, 1); }},
    {"in_place_on_a_slice",
     [](X x, X y, X) {
       Tensor h = x * 2;
       const Tensor seen_later = h.slice(1, 2, 8);
       h.slice(1, 0, 4).mul_(0.5);
       h.select(1, 5).copy_(y.select(1, 0));
       return h + seen_later.sum(1, true);
     }},
    {"gather_scatter",
     [](X x, X y, X) {
       const Tensor i = y.argsort(int64_t{1});
       return y.scatter_add(1, i, x.gather(1, i));
     }},
    {"custom_function", [](X x, X y, X) { return Cube::apply(x + y); }},
    {"dropout",
     [](X x, X, X) { return at::dropout(x, 0.3, true) + at::randn_symint(x.sym_sizes()); }},
    {"layer_norm", [](X x, X, X w) { return at::layer_norm(x, {12}, w[0], w[1]); }},
    {"layer_norm_of_two_dimensions",
     [](X x, X, X w) { return at::layer_norm(x.unflatten(1, {3, 4}), {3, 4}, w[0].view({3, 4})); }},
    {"aten_rms_norm", [](X x, X, X w) { return at::rms_norm(x, {12}, w[0], 1e-6); }},
    {"gelu", [](X x, X y, X) { return at::gelu(x) * at::gelu(y, "tanh"); }},
    {"activations",
     [](X x, X y, X) { return at::softplus(x) + at::leaky_relu(y) + at::elu(x) * at::mish(y); }},
    {"softmax_of_columns", [](X x, X y, X) { return x.softmax(0) + y.log_softmax(0); }},
    {"causal_scores",
     [](X x, X y, X) {
       const Tensor scores = x.mm(y.t()) / 4;
       const Tensor future = at::ones_like(scores, at::kBool).triu(1);
       return scores.masked_fill(future, -INFINITY).softmax(-1).mm(y);
     }},
    {"attention",
     [](X x, X y, X) {
       const Tensor q = x.unflatten(1, {1, 3, 4});
       const Tensor k = y.unflatten(1, {1, 3, 4});
       return at::scaled_dot_product_attention(q, k, q + k, {}, 0, true);
     }},
    {"cat_rows", [](X x, X y, X w) { return at::cat({x, w, y * 2}).sigmoid(); }},
    {"stack_unbind", [](X x, X y, X) { return at::stack({x, y}, 1).exp().unbind(2)[3]; }},
    {"split_sizes", [](X x, X, X) { return x.split_with_sizes({4, 8}, 1)[1].narrow(1, 2, 3) * 2; }},
    {"embedding", [](X x, X, X w) { return at::embedding(w, x.argmax(1)) * x; }},
    {"one_hot", [](X x, X y, X) { return at::one_hot(x.argmax(1), 12) * y; }},
    {"index_rows", [](X x, X y, X) { return x.index({y.select(1, 0).argsort(int64_t{0})}); }},
    {"index_pairs", [](X x, X y, X w) { return w.index({x.argmax(1), y.argmax(1)}) * x.sum(1); }},
    {"index_columns", [](X x, X, X w) { return x.index({at::indexing::Slice(), w.argmax(1)}); }},
    {"index_put",
     [](X x, X y, X) {
       return (x * 2).index_put_({at::arange(at::Scalar(x.sym_size(0)), at::kLong), y.argmax(1)},
                                 y.sum(1));
     }},
    {"index_add",
     [](X x, X y, X w) { return w.index_add(0, y.argmax(1), x).index_select(0, x.argmin(1)); }},
    {"statistics",
     [](X x, X y, X) {
       return x.var(1, true, true) + y.norm(2, {1}, true) + x.logsumexp(1, true);
     }},
    {"normalize",
     [](X x, X y, X) { return x * y / at::linalg_vector_norm(x, 2, {1}, true).clamp_min(1e-6); }},
    {"pad_repeat_roll",
     [](X x, X, X) { return at::constant_pad_nd(x, {1, 2, 1, 0}).repeat({2, 1}).roll(1, 1); }},
    {"more_activations",
     [](X x, X y, X w) {
       return at::hardswish(x) + at::relu6(y) * at::hardsigmoid(x) + at::log_sigmoid(y) +
              at::prelu(x, w[0]);
     }},
    {"glu", [](X x, X, X) { return at::glu(x); }},
    {"group_norm", [](X x, X, X w) { return at::group_norm(at::cat({x, w}), 2, w[0], w[1]); }},
    {"frozen_batch_norm",
     [](X x, X, X w) {
       return at::batch_norm(at::cat({x, w}), w[0], w[1], w[2].detach(), w[3].detach().exp(), false,
                             0, 1e-5, false);
     }},
    {"other_losses",
     [](X x, X y, X w) {
       return at::huber_loss(x, y, at::Reduction::None) +
              at::mse_loss(w[0], y, at::Reduction::None) +
              at::binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), {}, at::Reduction::None);
     }},
    {"dropout_of_a_slice", [](X x, X, X) { return at::dropout(x.slice(0, 64), 0.5, true); }},
    {"softmax_of_a_transpose",
     [](X x, X, X) { return at::dropout(x.unflatten(1, {3, 4}).mT().softmax(-1), 0.5, true); }},
    {"count_down",
     [](X x, X, X) { return x * at::arange(at::Scalar(x.sym_size(0)), 0, -1).unsqueeze(1); }},
    {"cumsum", [](X x, X y, X) { return x.cumsum(1) * y.cumsum(0); }},
    {"mse", [](X x, X y, X) { return at::mse_loss(x, y, at::Reduction::Sum); }},
    {"matrix_vector", [](X x, X y, X w) { return x.mv(w[0]) * at::einsum("ij,ij->i", {x, y}); }},
    {"batched_linear",
     [](X x, X, X w) { return at::linear(x.unflatten(1, {1, 12}).expand({-1, 3, -1}), w, w[0]); }},
    {"causal_convolution",
     [](X x, X, X w) {
       return at::conv1d(x.unflatten(1, {2, 6}), w[0].view({2, 2, 3}), {}, 1, at::IntArrayRef{2});
     }},
    {"positions",
     [](X x, X, X) {
       const Tensor position = at::arange(at::Scalar(x.sym_size(0))).unsqueeze(1);
       return x * (position / at::Scalar(c10::SymFloat(x.sym_size(0) + 1).sqrt())).cos();
     }},
    {"float64", [](X x, X y, X) { return (x.to(at::kDouble).exp() + y).sum(-1); }},
    {"identity", [](X x, X, X) { return x; }},
    {"view_of_input", [](X x, X, X) { return x.select(1, 2); }},
};

class Operators : public ::testing::TestWithParam<Case> {
 protected:
  static bool needs_purity() { return std::string_view(GetParam().name) == "custom_function"; }
};

TEST_P(Operators, OneTraceServesEveryRowCount) {
  const Function eager = [](const Tensors& in) {
    return Tensors{GetParam().function(in[0], in[1], in[2])};
  };
  for (const std::vector<int64_t>& counts :
       {std::vector<int64_t>{5, 0, 1, 12, 1500}, {0, 7}, {1, 7}}) {
    Region region("r", eager, {.pure = needs_purity()});
    for (const int64_t rows : counts) {
      const Tensors inputs{leaf({rows, 12}), leaf({rows, 12}), leaf({12, 12})};
      compile::mark_dynamic(inputs[0], 0);
      compile::mark_dynamic(inputs[1], 0);
      EXPECT_TRUE(agree(std::ref(region), eager, inputs, 1e-5)) << rows << " rows";
    }
    const compile::RegionReport report = region.reports().at(0);
    EXPECT_EQ(report.traces, 1) << ::testing::PrintToString(report.recompiles);
    EXPECT_EQ(report.fallbacks, 0);
  }
}

TEST_P(Operators, WorkWithEveryDimensionDynamic) {
  const Function eager = [](const Tensors& in) {
    return Tensors{GetParam().function(in[0], in[1], in[2])};
  };
  Region region("r", eager, {.shapes = compile::ShapePolicy::kDynamic, .pure = needs_purity()});
  for (const int64_t rows : {5, 12, 7}) {
    EXPECT_TRUE(
        agree(std::ref(region), eager, {leaf({rows, 12}), leaf({rows, 12}), leaf({12, 12})}, 1e-5));
  }
  EXPECT_THAT(region.reports().at(0).recompiles, ElementsAre());
  EXPECT_THAT(region.reports().at(0).fallback_reasons, ElementsAre());
}

INSTANTIATE_TEST_SUITE_P(, Operators, ::testing::ValuesIn(kCases),
                         [](const auto& info) { return std::string(info.param.name); });

}  // namespace
}  // namespace switchyard::test
