// The `switchyard` command with one more family and one more router:
//
//   own_model train job.yaml --model.config.model_type geglu_moe --model.config.router centred
#include "kernels/matmul.h"
#include "launch/program.h"
#include "models/family.h"
#include "models/router.h"

namespace {

using namespace switchyard;
using namespace switchyard::models;

// GELU in place of SiLU, and a shared expert.
ModelConfig read_geglu_moe(ConfigReader& file) {
  ModelConfig config =
      read_decoder(file, {.architecture = "GegluMoeForCausalLM", .hidden_act = "gelu"});
  read_heads(file, config);
  read_experts(file, config,
               {.count_key = "num_experts",
                .count = 8,
                .top_k = 2,
                .size_key = "moe_intermediate_size",
                .size = 1024});
  config.shared_size = file.count("shared_expert_size", config.expert_size);
  config.activation = [](const Tensor& gate, const Tensor& up) { return at::gelu(gate) * up; };
  config.balance.aux_loss_coeff = 0.01;
  return config;
}

// Chooses by how far a logit is above its expert's running mean, and penalises large logits.
class CentredRouter final : public Router {
 public:
  CentredRouter(const ModelConfig& config, double penalty)
      : Router(config),
        weight_(add_parameter("weight", unallocated({config.num_experts, config.hidden_size}))),
        centre_(add_state("centre", unallocated({config.num_experts}))),
        top_k_(add_attr("top_k", config.top_k)),
        penalty_(add_attr("penalty", penalty)) {
    add_measure("logit", config.num_experts);
  }

  void update(const Tensor& /*load_E*/, const std::vector<Tensor>& means) override {
    centre_->mul_(0.9).add_(means[0], 0.1);
  }

 private:
  Routing route(const Tensor& x_TD, const Tensor& bias_E) const override {
    const Tensor logit_TE = kernels::linear(x_TD, *weight_);
    const Tensor probability_TE = logit_TE.softmax(1);
    const Tensor choice_TK = choose(logit_TE - *centre_, bias_E, *top_k_);
    return {.choice_TK = choice_TK,
            .gate_TK = probability_TE.gather(1, choice_TK),
            .logit_TE = logit_TE,
            .probability_TE = probability_TE,
            .loss_T = logit_TE.square().mean(1) * *penalty_,
            .measures = {logit_TE}};
  }

  nn::Parameter& weight_;
  nn::Parameter& centre_;
  nn::Attr<int64_t>& top_k_;
  nn::Attr<double>& penalty_;
};

}  // namespace

int main(int argc, char** argv) {
  register_family("geglu_moe", read_geglu_moe);
  register_router("centred", [](ConfigReader& file, ModelConfig& config) {
    config.make_router = [penalty = file.real("logit_penalty", 0.01)](const ModelConfig& model) {
      return std::make_unique<CentredRouter>(model, penalty);
    };
  });
  return launch::run_program(argc, argv);
}
