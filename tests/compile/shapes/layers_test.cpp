// What a researcher's layers call, forward and backward, serves every batch and length with one
// trace: linear attention, delta rules, scans, short convolutions, pooling and in-place views.
#include <torch/version.h>

#include "tests/compile/compare.h"

namespace switchyard::test {
namespace {

using X = const Tensor&;
using at::indexing::Ellipsis;
using at::indexing::None;
using at::indexing::Slice;

// From x and y of shape [B, S, 6], and w of shape [6, 6]. B and S are marked dynamic.
struct LayerCase {
  const char* name;
  Tensor (*function)(X x, X y, X w);
};

Tensor eye_for(X x) { return at::eye_symint(x.sym_size(1), x.options()); }
Tensor positive_definite(X x, X w) { return x.mT().bmm(x) + at::eye(6, w.options()); }
Tensor unit_lower(X x) { return (x.bmm(x.mT()) * 0.1).tril(-1) + eye_for(x); }
Tensor images(X x) { return x.unflatten(2, {1, 6}).transpose(1, 2); }  // [B, 1, S, 6]

const LayerCase kLayerCases[] = {
    {"linear_attention",
     [](X x, X y, X) {
       const Tensor state = at::einsum("bsk,bsv->bskv", {at::elu(x) + 1, y}).cumsum(1);
       return at::einsum("bsk,bskv->bsv", {y, state});
     }},
    {"decayed_attention",
     [](X x, X y, X) {
       const Tensor decay = at::log_sigmoid(y.select(2, 0)).cumsum(1);
       const Tensor mask = (decay.unsqueeze(2) - decay.unsqueeze(1)).tril().exp().tril();
       return (x.matmul(y.mT()) * mask).matmul(y);
     }},
    {"delta_rule", [](X x, X y, X) { return at::linalg_solve_triangular(unit_lower(x), y, false, true, true); }},
    {"solve_triangular_from_the_right",
     [](X x, X, X w) { return at::linalg_solve_triangular(w.triu() + at::eye(6) * 9, x, true, false); }},
    {"triangular_solve", [](X x, X y, X) { return std::get<0>(at::triangular_solve(y, unit_lower(x), false)); }},
    {"inverse", [](X x, X y, X) { return at::linalg_inv(unit_lower(x)).bmm(y); }},
    {"solve", [](X x, X y, X) { return at::linalg_solve(unit_lower(x), y); }},
    {"cholesky", [](X x, X, X w) { return at::linalg_cholesky(positive_definite(x, w)); }},
    {"cholesky_solve", [](X x, X y, X w) { return at::cholesky_solve(y.mT(), positive_definite(x, w).tril()); }},
    {"matrix_exp", [](X x, X, X w) { return x.matmul(at::linalg_matrix_exp(w * 0.1)); }},
    {"batched_matrix_exp", [](X x, X, X) { return at::linalg_matrix_exp(x.mT().bmm(x) * 0.01); }},
    {"cross", [](X x, X y, X) { return at::linalg_cross(x.slice(2, 3), y.slice(2, 3)); }},
    {"cdist", [](X x, X y, X) { return at::cdist(x, y, 1); }},
    {"outer", [](X x, X y, X w) { return at::addr(w[0][0], x.flatten(), y.flatten()) + at::outer(x.flatten(), y.flatten()); }},
    {"addbmm", [](X x, X y, X w) { return at::addbmm(w, x.mT(), y); }},
    {"tensordot", [](X x, X y, X) { return at::tensordot(x, y, {0, 1}, {0, 1}); }},
    {"trace", [](X x, X y, X) { return x[0].mm(y[0].t()).trace(); }},
    {"diag_embed", [](X x, X y, X) { return at::diag_embed(x.mT()) + at::diag_embed(y.mT().slice(2, 1), -1); }},
    {"diagonal", [](X x, X y, X) { return x.bmm(y.mT()).diagonal(1, 1, 2) * 2; }},
    {"write_to_a_diagonal",
     [](X x, X y, X) {
       Tensor scores = x.bmm(y.mT());
       scores.diagonal(0, 1, 2).add_(y.sum(2));
       return scores;
     }},
    {"logcumsumexp", [](X x, X y, X) { return x.logcumsumexp(1) + y.logcumsumexp(-1); }},
    {"parallel_scan",
     [](X x, X y, X) {
       const Tensor decay = (-at::softplus(x)).cumsum(1);
       return (decay + (y - decay).logcumsumexp(1)).exp();
     }},
    {"cummax", [](X x, X y, X) { return std::get<0>(x.cummax(1)) - std::get<0>(y.cummin(2)); }},
    {"cumprod", [](X x, X, X) { return x.sigmoid().cumprod(1); }},
    {"cumprod_with_zeros", [](X x, X y, X) { return (x - x.detach() * (y > 0)).cumprod(1); }},
    {"gated_state_update",
     [](X x, X y, X w) {
       const Tensor key = x.select(1, 0).unsqueeze(2);
       return at::baddbmm(w * y.select(1, -1).sigmoid().unsqueeze(1), key, key.mT()).addcmul(w, w);
     }},
    {"segment_sums",
     [](X x, X, X) {
       const Tensor repeated = x.mT().unsqueeze(3).expand_symint({-1, -1, -1, x.sym_size(1)});
       return repeated.masked_fill(~eye_for(x).cumsum(0).to(at::kBool), 0).cumsum(-2);
     }},
    {"gated_norm", [](X x, X y, X w) { return at::rms_norm(x * at::silu(y), {6}, w[0]); }},
    {"norms_over_time", [](X x, X y, X w) { return at::group_norm(x.mT(), 2, w[0]) + at::instance_norm(y.mT(), {}, {}, {}, {}, true, 0, 1e-5, false); }},
    {"weight_norm", [](X x, X, X w) { return at::linear(x, at::_weight_norm(w, w[0].unsqueeze(1))); }},
    {"same_padding", [](X x, X, X w) { return at::conv1d(x.mT(), w.view({2, 6, 3}), {}, 1, "same"); }},
    {"chunks_of_time", [](X x, X y, X) { return at::cat({x, y}, 1).chunk(2, 1)[1] * 2; }},
    {"narrow_and_index_copy", [](X x, X y, X) { return x.index_copy(1, at::arange(2), y.narrow(1, -2, 2)); }},
    {"scatter_reduce", [](X x, X y, X) { return x.scatter_reduce(1, y.argsort(int64_t{1}), y, "amax"); }},
    {"masked_scatter", [](X x, X y, X) { return x.masked_scatter(x > 0, y.detach()); }},
    {"broadcasts", [](X x, X y, X) { return at::broadcast_tensors({x, y.sum(1, true)})[1] * at::atleast_3d(x).movedim(0, 1).swapaxes(0, 1); }},
    {"stacks", [](X x, X y, X) { return at::hstack({x, y}).sum() + at::vstack({x, y}).sum() + at::dstack({x, y}); }},
    {"special_functions", [](X x, X y, X) { return at::logaddexp(x, y) + at::xlogy(x, y.exp()) + x.expm1().log1p() + at::atan2(x, y); }},
    {"norms", [](X x, X y, X) { return at::linalg_norm(x, 2, {1}) + at::linalg_vecdot(x, y, 1) + at::linalg_matrix_norm(y).unsqueeze(1); }},
    {"matrix_power", [](X x, X, X) { return at::linalg_matrix_power(unit_lower(x), 3); }},
    {"top_k_over_time", [](X x, X, X) { return std::get<0>(x.topk(2, 1)); }},
    {"global_pooling", [](X x, X, X) { return at::adaptive_avg_pool1d(x.mT(), 1); }},
    {"repeat_over_time", [](X x, X, X) { return x.repeat_interleave(2, 1); }},
    {"loss_over_sequences", [](X x, X y, X) { return at::cross_entropy_loss(x.mT(), y.argmax(2), {}, 1, -100, 0.1); }},
    {"prod", [](X x, X, X) { return x.sigmoid().prod(1); }},
    {"reverse_cumsum", [](X x, X, X) { return x.flip(1).cumsum(1).flip(1); }},
    {"diff", [](X x, X, X) { return at::diff(x, 1, 1); }},
    {"token_shift", [](X x, X, X w) { return at::lerp(x, at::pad(x, {0, 0, 1, -1}), w[0]); }},
    {"short_convolution",
     [](X x, X, X w) {
       const Tensor padded = at::pad(x.mT(), {3, 0});
       return at::silu(at::conv1d(padded, w.slice(1, 2).unsqueeze(1), w[0], 1, at::IntArrayRef{0}, 1, 6)).mT();
     }},
    {"convolution_cut_to_length",
     [](X x, X, X w) {
       return at::conv1d(x.mT(), w.slice(1, 2).unsqueeze(1), {}, 1, at::IntArrayRef{3}, 1, 6)
           .slice_symint(2, 0, x.sym_size(1));
     }},
    {"transposed_convolution", [](X x, X, X w) { return at::conv_transpose1d(x.mT(), w.view({6, 2, 3}), {}, 2); }},
    {"unfold", [](X x, X, X w) { return (at::pad(x, {0, 0, 2, 0}).unfold(1, 3, 1) * w.slice(1, 3)).sum(3); }},
    {"avg_pool1d", [](X x, X, X) { return at::avg_pool1d(x.mT(), 3, 2, 1); }},
    {"max_pool1d", [](X x, X, X) { return at::max_pool1d(x.mT(), 2); }},
    {"avg_pool2d", [](X x, X, X) { return at::avg_pool2d(images(x), 2, 2, 1, /*ceil_mode=*/true); }},
    {"max_pool2d", [](X x, X, X) { return at::max_pool2d(images(x), {2, 3}, {2, 1}, 1, 2, true); }},
    {"avg_pool3d", [](X x, X, X) { return at::avg_pool3d(images(x).unsqueeze(1), {1, 2, 2}); }},
    {"adaptive_avg_pool", [](X x, X, X) { return at::adaptive_avg_pool1d(x.mT(), 2); }},
    {"adaptive_max_pool", [](X x, X, X) { return std::get<0>(at::adaptive_max_pool1d(x.mT(), 2)); }},
    {"upsample", [](X x, X, X) { return at::upsample_nearest1d(x.mT(), {9}) + at::upsample_linear1d(x.mT(), {9}, false); }},
    {"edge_padding", [](X x, X y, X) { return at::pad(x.mT(), {2, 1}, "reflect") + at::pad(y.mT(), {3, 0}, "replicate"); }},
    {"circular_padding", [](X x, X, X) { return at::pad(x.mT(), {2, 1}, "circular"); }},
    {"im2col", [](X x, X, X) { return at::im2col(images(x), {2, 2}, {1, 1}, {0, 1}, {1, 2}); }},
    {"pixel_shuffle", [](X x, X, X) { return at::pixel_shuffle(images(x).repeat({1, 4, 1, 1}), 2); }},
    {"order_statistics",
     [](X x, X y, X) { return std::get<0>(x.median(1)) + std::get<0>(y.kthvalue(2, 1)); }},
    {"take_along_dim", [](X x, X y, X) { return at::take_along_dim(x, y.argsort(int64_t{1}), 1); }},
    {"repeat_interleave", [](X x, X, X) { return x.repeat_interleave(2, 2) + x.tile({2}); }},
    {"renorm", [](X x, X, X) { return x.renorm(2, 0, 1.0); }},
    {"cosine_similarity", [](X x, X y, X) { return at::cosine_similarity(x, y, 2); }},
    {"kl_div", [](X x, X y, X) { return at::kl_div(x.log_softmax(2), y.softmax(2)); }},
    {"statistics_over_time", [](X x, X y, X) { return x.std(1, true, true) + y.mean(at::IntArrayRef{0, 1}) + x.logsumexp(1, true) + y.amax(1, true); }},
    {"sort_over_time", [](X x, X y, X) { return std::get<0>(x.sort(1)) + std::get<0>(y.max(1, true)); }},
    {"roll_over_time", [](X x, X, X) { return x.roll(1, 1); }},
    {"python_indexing", [](X x, X y, X) { return x.index({Ellipsis, None, Slice(None, None, 2)}) * y.index({Slice(), -1, None, None, Slice(3)}); }},
    {"assignment_to_a_slice",
     [](X x, X y, X) {
       Tensor z = at::zeros_like(x);
       z.index_put_({Slice(), Slice(1)}, y.index({Slice(), Slice(None, -1)}));
       return z + x;
     }},
    {"unflatten_features", [](X x, X, X) { return x.unflatten(-1, {-1, 3}).sin().flatten(-2); }},
    {"unflatten_tokens",
     [](X x, X, X) { return x.flatten(0, 1).sin().unflatten_symint(0, {-1, x.sym_size(1)}); }},
    {"unflatten_into_chunks", [](X x, X y, X) { return at::cat({x, y}, 1).unflatten(1, {-1, 2}).cumsum(2); }},
    {"unflatten_time", [](X x, X, X) { return x.slice(1, 2).unflatten(1, {-1, 3}).cumsum(2); }},
    {"unflatten_time_in_three", [](X x, X, X) { return x.slice(1, 2).unflatten(1, {3, -1}).sum(1); }},
    {"reshape_into_chunks", [](X x, X, X) { return x.slice(1, 2).mT().reshape_symint({x.sym_size(0), 6, -1, 3}) * 2; }},
    {"squeeze_all_in_place", [](X x, X, X) { return x.sum(2, true).squeeze_().sin(); }},
    {"squeeze_several_in_place", [](X x, X, X) { return x.sum(at::IntArrayRef{0, 2}, true).squeeze_({0, 2}).sin(); }},
#if TORCH_VERSION_MINOR != 11  // Which has no derivative for it.
    {"narrow_copy", [](X x, X, X) { return x.narrow_copy_symint(1, 1, x.sym_size(1) - 1); }},
#endif
    {"pad_to_an_even_length", [](X x, X, X) { return at::pad_symint(x, {0, 0, 0, x.sym_size(1) % 2}); }},
    {"expand_to_a_square", [](X x, X, X) { return x.unsqueeze(1).expand_symint({-1, x.sym_size(1), -1, -1}) * 2; }},
    {"size_as_a_number", [](X x, X, X) { return x / at::Scalar(c10::SymFloat(x.sym_numel()).sqrt()); }},
    {"branch_on_a_size", [](X x, X y, X) { return x.sym_size(1) > 3 ? x * y : y; }},
    {"padded_chunks",
     [](X x, X, X) {
       const c10::SymInt rest = (c10::SymInt(4) - x.sym_size(1) % 4) % 4;
       return at::pad_symint(x, {0, 0, 0, rest}).unflatten(1, {-1, 4}).cumsum(2).flatten(1, 2);
     }},
    {"squeeze_in_place", [](X x, X y, X) { return x.sum(2, true).squeeze_(2).unsqueeze_(-1) * y; }},
    {"transpose_in_place", [](X x, X y, X) { return (x * y).transpose_(1, 2).swapaxes_(0, 1).sin(); }},
    {"t_in_place_on_a_view", [](X x, X y, X) { return (x * y).select(2, 1).t_().sin(); }},
    {"detach_in_place", [](X x, X y, X) { return x.sin().detach_() * y; }},
};

class ResearchLayers : public ::testing::TestWithParam<LayerCase> {};

TEST_P(ResearchLayers, OneTraceServesEveryBatchAndLength) {
  const Function eager = [](const Tensors& in) {
    return Tensors{GetParam().function(in[0], in[1], in[2])};
  };
  const auto draw = [](at::IntArrayRef sizes) {
    return at::randn(sizes, at::kDouble).requires_grad_();
  };
  const WithoutKernels quickly;
  Region region("r", eager);
  for (const auto& [batch, length] : {std::pair{2, 5}, {3, 8}, {4, 11}}) {
    const Tensors inputs{draw({batch, length, 6}), draw({batch, length, 6}), draw({6, 6})};
    for (int i = 0; i < 4; ++i) compile::mark_dynamic(inputs[i / 2], i % 2);
    EXPECT_TRUE(agree(std::ref(region), eager, inputs, 1e-9)) << inputs[0].sizes();
  }
  EXPECT_THAT(region.reports().at(0).recompiles, ElementsAre());
  EXPECT_THAT(eager_reasons(region), ElementsAre());
}

INSTANTIATE_TEST_SUITE_P(, ResearchLayers, ::testing::ValuesIn(kLayerCases),
                         [](const auto& info) { return std::string(info.param.name); });

}  // namespace
}  // namespace switchyard::test
