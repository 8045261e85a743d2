// A router gives each token its K experts and their gates. It sees tokens one by one, in float32 at
// any precision. What it says of each is summed for it, over the whole batch and without padding,
// so its losses, its measures and its state are the same on every layout.
#pragma once

#include "models/layers/layers.h"

namespace switchyard::models {

struct Routing {
  Tensor choice_TK;
  Tensor gate_TK;
  Tensor logit_TE;        // For the z-loss.
  Tensor probability_TE;  // Each row sums to 1. For the auxiliary loss and the entropy.
  Tensor loss_T;          // If defined, its mean over tokens and layers joins the training loss.
  std::vector<Tensor> measures;  // One [T] or [T, width] for each add_measure().
};

// A routing, with its sums over this rank's tokens. Padding chooses E, which is no expert, and
// counts for nothing: it would all go to the same few.
struct Routed {
  // The entries of sums_N. The E probabilities are followed by the router's measures.
  enum Sum : uint8_t {
    // Over sequences, of E * sum_e f_e P_e, with f_e the choices of expert e per token and P_e its
    // mean probability. Ranks that split a sequence each get their share.
    kAuxLoss,
    kZLoss,  // Of logsumexp(logits)^2 (ST-MoE, arXiv:2202.08906).
    kEntropy,
    kOwnLoss,
    kProbabilities,
  };

  Tensor choice_TK;
  Tensor gate_TK;
  Tensor sums_N;
  Tensor load_E;  // Tokens per expert.
};

class Router : public nn::Module {
 public:
  struct Measure {
    std::string name;
    int64_t width;
  };

  // `bias_E` is for a family that stores none.
  Routed forward(const Tensor& x_BSD, const Tensor& bias_E = {}, const Tensor& is_token_BS = {},
                 const parallel::SequenceSplit& split = {}) const;

  // All that it makes of these tokens, with nothing summed.
  Routing inspect(const Tensor& x_TD, const Tensor& bias_E = {}) const;

  // Changes the router's state in place, once a step. It gets the whole batch's load, and the mean
  // of each measure. A step that is not finite is undone.
  virtual void update(const Tensor& /*load_E*/, const std::vector<Tensor>& /*means*/) {}

  const std::vector<Measure>& measures() const { return measures_; }
  int64_t num_sums() const;
  std::vector<Tensor> measures_in(const Tensor& sums_N) const;
  Tensor stored_bias() const { return stored_bias_ ? **stored_bias_ : Tensor(); }

 protected:
  explicit Router(const ModelConfig& config);

  // Its mean is logged under `name`, per layer.
  void add_measure(std::string name, int64_t width = 1);
  // The indices of each row's largest, after adding the bias if it is defined. A recomputation gets
  // the same ones.
  static Tensor choose(const Tensor& score_TE, const Tensor& bias_E, int64_t count);

 private:
  // The expert bias, if the job balances with one, should steer the choice and not reach the gates.
  // It may be traced, so it reads only parameters, states and Attrs, and changes nothing.
  virtual Routing route(const Tensor& x_TD, const Tensor& bias_E) const = 0;
  void check(const Routing& routing) const;

  int64_t num_experts_;
  int64_t top_k_;
  nn::Parameter* stored_bias_ = nullptr;
  std::vector<Measure> measures_;
};

// What RouterConfig describes.
class TopKRouter final : public Router, public nn::BuiltIn {
 public:
  explicit TopKRouter(const ModelConfig& config);

 private:
  Routing route(const Tensor& x_TD, const Tensor& bias_E) const override;
  Tensor with_group_limit(const Tensor& score_TE, const Tensor& bias_E) const;

  nn::Parameter& weight_;
  nn::Parameter* bias_ = nullptr;
  nn::Attr<int64_t>& top_k_;
  nn::Attr<bool>& is_sigmoid_;
  nn::Attr<bool>& normalizes_;
  nn::Attr<double>& scale_;
  nn::Attr<int64_t>& groups_;
  nn::Attr<int64_t>& groups_kept_;
  nn::Attr<int64_t>& judged_per_group_;
};

// The config's router, with all its parameters in float32.
std::unique_ptr<Router> make_router(const ModelConfig& config);

// Moves each expert's bias by `step` against its load, and keeps a layer's mean (Wang et al.,
// arXiv:2408.15664). The bias is float32 and the load int64: in bfloat16 both would stall.
void balance_bias(const Tensor& bias_E, const Tensor& load_E, double step);

}  // namespace switchyard::models
