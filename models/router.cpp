#include "models/router.h"

#include "compile/checkpoint.h"
#include "kernels/matmul.h"

namespace switchyard::models {
namespace {

constexpr double kTinySum = 1e-20;

Tensor steered(const Tensor& score_TE, const Tensor& bias_E) {
  return bias_E.defined() ? score_TE.detach() + bias_E : score_TE.detach();
}

// ATen's would not fuse.
Tensor log_sum_exp(const Tensor& x_TE) {
  const Tensor most_T1 = x_TE.detach().amax(1, true);
  return (x_TE - most_T1).exp().sum(1, true).log() + most_T1;
}

}  // namespace

Router::Router(const ModelConfig& config) : num_experts_(config.num_experts), top_k_(config.top_k) {
  if (config.balance.stores_bias)
    stored_bias_ = &add_state("e_score_correction_bias", unallocated({num_experts_}));
}

void Router::add_measure(std::string name, int64_t width) {
  measures_.push_back({std::move(name), width});
}

int64_t Router::num_sums() const {
  int64_t count = Routed::kProbabilities + num_experts_;
  for (const Measure& measure : measures_) count += measure.width;
  return count;
}

std::vector<Tensor> Router::measures_in(const Tensor& sums_N) const {
  std::vector<Tensor> all;
  for (int64_t first = Routed::kProbabilities + num_experts_; const Measure& measure : measures_) {
    all.push_back(sums_N.narrow(0, first, measure.width));
    first += measure.width;
  }
  return all;
}

Tensor Router::choose(const Tensor& score_TE, const Tensor& bias_E, int64_t count) {
  return compile::pin(std::get<1>(steered(score_TE, bias_E).topk(count)));
}

void Router::check(const Routing& routing) const {
  const auto expect = [](const Tensor& x, std::string_view name, int64_t width) {
    TORCH_CHECK(x.defined(), "the router returned no ", name);
    TORCH_CHECK(x.dim() == 2 ? x.size(1) == width : x.dim() == 1 && width == 1, "the router's ",
                name, " needs ", width, " for each token, but is ", x.sym_sizes());
  };
  expect(routing.choice_TK, "choice_TK", top_k_);
  expect(routing.gate_TK, "gate_TK", top_k_);
  expect(routing.logit_TE, "logit_TE", num_experts_);
  expect(routing.probability_TE, "probability_TE", num_experts_);
  if (routing.loss_T.defined()) expect(routing.loss_T, "loss_T", 1);
  TORCH_CHECK(routing.measures.size() == measures_.size(), "the router added ", measures_.size(),
              " measures, but returned ", routing.measures.size());
  for (size_t i = 0; i < measures_.size(); ++i)
    expect(routing.measures[i], measures_[i].name, measures_[i].width);
}

Routing Router::inspect(const Tensor& x_TD, const Tensor& bias_E) const {
  Routing routing = route(x_TD.to(at::kFloat), stored_bias_ ? **stored_bias_ : bias_E);
  check(routing);
  return routing;
}

Routed Router::forward(const Tensor& x_BSD, const Tensor& bias_E, const Tensor& is_token_BS,
                       const parallel::SequenceSplit& split) const {
  const Routing routing = inspect(x_BSD.flatten(0, 1), bias_E);
  const Tensor is_token_T1 = is_token_BS.defined() ? is_token_BS.flatten().unsqueeze(1) : Tensor();
  const auto counted = [&](const Tensor& x) {
    const Tensor x_TN = x.dim() == 1 ? x.unsqueeze(1) : x;
    return is_token_T1.defined() ? x_TN * is_token_T1 : x_TN;
  };
  const auto by_sequence = [&](const Tensor& x_TN) {
    return x_TN.unflatten_symint(0, x_BSD.sym_sizes().slice(0, 2));
  };

  // Per sequence, so that the loss does not depend on how a batch is split.
  const Tensor choice_BN = by_sequence(routing.choice_TK).flatten(1);
  const Tensor load_BE =
      at::zeros_symint({x_BSD.sym_size(0), num_experts_}, choice_BN.options())
          .scatter_add(1, choice_BN,
                       by_sequence(counted(at::ones_like(routing.choice_TK))).flatten(1));
  const Tensor whole_load_BE = split.sum(load_BE).to(at::kFloat);
  const Tensor tokens_B1 = (whole_load_BE.sum(1, true) / top_k_).clamp_min(1);
  const Tensor probability_BE = by_sequence(counted(routing.probability_TE)).sum(1);
  const Tensor aux_loss =
      (whole_load_BE * probability_BE / tokens_B1.square()).sum() * num_experts_;

  const Tensor p_TE = routing.probability_TE.detach();
  std::vector<Tensor> sums{
      aux_loss.view(1), counted(log_sum_exp(routing.logit_TE).square()).sum(0),
      counted(-(p_TE * p_TE.clamp_min(kTinySum).log()).sum(1, true)).sum(0),
      routing.loss_T.defined() ? counted(routing.loss_T).sum(0) : at::zeros({1}, p_TE.options()),
      probability_BE.sum(0)};
  for (const Tensor& measure : routing.measures)
    sums.push_back(counted(measure.detach().to(at::kFloat)).sum(0));
  return {is_token_T1.defined() ? at::where(is_token_T1, routing.choice_TK, num_experts_)
                                : routing.choice_TK,
          routing.gate_TK.to(x_BSD.scalar_type()), at::cat(sums), load_BE.sum(0)};
}

TopKRouter::TopKRouter(const ModelConfig& config)
    : Router(config),
      weight_(add_parameter("weight", unallocated({config.num_experts, config.hidden_size}))),
      top_k_(add_attr("top_k", config.top_k)),
      is_sigmoid_(add_attr("is_sigmoid", config.router.is_sigmoid)),
      normalizes_(add_attr("normalizes", config.router.normalizes)),
      scale_(add_attr("scale", config.router.scale)),
      groups_(add_attr("groups", config.router.groups)),
      groups_kept_(add_attr("groups_kept", config.router.groups_kept)),
      judged_per_group_(add_attr("judged_per_group", config.router.judged_per_group)) {
  if (config.router.has_bias)
    bias_ = &add_parameter("bias", unallocated({config.num_experts})).start_at(0);
}

// DeepSeek-V3, section 2.1.2.
Tensor TopKRouter::with_group_limit(const Tensor& score_TE, const Tensor& bias_E) const {
  if (*groups_kept_ == *groups_) return score_TE;
  const auto grouped = [&](const Tensor& x_TE) { return x_TE.unflatten(1, {*groups_, -1}); };
  const Tensor merit_TG =
      std::get<0>(grouped(steered(score_TE, bias_E)).topk(*judged_per_group_)).sum(2);
  const Tensor best_Tk = std::get<1>(merit_TG.topk(*groups_kept_));
  const Tensor barrier_TG = at::full_like(merit_TG, -INFINITY).scatter(1, best_Tk, 0);
  return (grouped(score_TE.detach()) + barrier_TG.unsqueeze(2)).flatten(1);
}

Routing TopKRouter::route(const Tensor& x_TD, const Tensor& bias_E) const {
  Tensor logit_TE = kernels::linear(x_TD, *weight_);
  if (bias_) logit_TE = logit_TE + **bias_;
  const Tensor score_TE = *is_sigmoid_ ? logit_TE.sigmoid() : logit_TE.softmax(1);
  const auto normalized = [](const Tensor& x) { return x / (x.sum(1, true) + kTinySum); };

  const Tensor choice_TK = choose(with_group_limit(score_TE, bias_E), bias_E, *top_k_);
  const Tensor gate_TK = score_TE.gather(1, choice_TK);
  return {.choice_TK = choice_TK,
          .gate_TK = scaled(*normalizes_ ? normalized(gate_TK) : gate_TK, scale_),
          .logit_TE = logit_TE,
          .probability_TE = *is_sigmoid_ ? normalized(score_TE) : score_TE};
}

std::unique_ptr<Router> make_router(const ModelConfig& config) {
  std::unique_ptr<Router> router =
      config.make_router ? config.make_router(config) : std::make_unique<TopKRouter>(config);
  for (const auto& [name, slot] : router->named_parameters()) slot->keep_float32();
  return router;
}

void balance_bias(const Tensor& bias_E, const Tensor& load_E, double step) {
  const Tensor move_E = (load_E.sum(-1, true) - load_E * load_E.size(-1)).sign() * step;
  bias_E.add_(move_E - move_E.mean(-1, true));
}

}  // namespace switchyard::models
