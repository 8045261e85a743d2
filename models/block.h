// A decoder block: norm, mixer, add, norm, MLP or experts, add.
//
// With experts it is three regions: before, experts and after. Only dispatch and combine cut it,
// since only they need counts on the host. A checkpoint spans all three; what the regions
// recompute by themselves repeats no exchange. A block without experts is one region.
#pragma once

#include "models/layers/experts.h"
#include "models/mixer.h"
#include "models/router.h"

namespace switchyard::compile {
class Tail;
}

namespace switchyard::models {

struct BlockRunner;

// What all blocks of one forward pass are told of its tokens.
struct BlockContext {
  Rope rope;
  Tensor positions_BS;       // These two are as in data::Batch, and may be undefined.
  Tensor is_token_BS;        // Of this rank's positions.
  KvCache* cache = nullptr;  // While generating: the earlier positions, which these will join.
  Tensor keys_BSK;           // What the previous layer selected.
};

// Routing results are returned, never kept, so a recomputation cannot count them twice. A block
// without experts has only x_BSD.
struct BlockOutput {
  Tensor x_BSD;
  Tensor sums_N;  // See Routed.
  Tensor load_E;
  Tensor dropped;
  // If the runner asks for it. The experts' input is the same, unless they have their own norm.
  Tensor router_input_BSD;
  Tensor keys_BSK;  // See Span.
};

class Block final : public nn::Module, public nn::BuiltIn {
 public:
  // What crosses the edges of the regions.
  struct Input {
    Tensor x_BSD;
    Tensor cos;
    Tensor sin;
    Tensor expert_bias_E;  // These four may be undefined.
    Tensor positions_BS;
    Tensor is_token_BS;
    Tensor keys_BSK;
  };
  struct RoutedTokens {
    Tensor residual_BSD;
    Tensor normed_BSD;  // The input of the experts.
    Tensor choice_TK;   // These four are those of Routed.
    Tensor gate_TK;
    Tensor sums_N;
    Tensor load_E;
  };
  struct CombinedTokens {
    Tensor residual_BSD;
    Tensor experts_TD;
    Tensor normed_BSD;  // Only for shared experts that have the input of the others.
  };

  Block(const ModelConfig& config, int64_t layer, const parallel::SequenceSplit& split = {});
  BlockOutput forward(const Tensor& x_BSD, const BlockContext& context, BlockRunner& runner);

  Mixer& mixer() const { return mixer_; }
  Router* router() const { return router_; }  // These two are null without experts.
  Experts* experts() const { return experts_; }
  // Blocks of one kind have the same parts, and so can share their regions.
  const std::string& kind() const { return kind_; }
  bool has_window() const { return has_window_; }

  // The bodies of the regions.
  Tensor dense(const Input& in) const;
  RoutedTokens before(const Input& in) const;
  Tensor after(const CombinedTokens& in) const;

 private:
  Block(const ModelConfig& config, const LayerConfig& spec, int64_t layer,
        const parallel::SequenceSplit& split);

  Tensor select_keys(const Tensor& x_BSD, const BlockContext& context) const;
  BlockOutput run_or_recompute(const Input& in, BlockRunner& runner);
  BlockOutput run(const Input& in, BlockRunner& runner, const compile::Tail& tail);
  BlockOutput extend(const Input& in, const BlockContext& context, BlockRunner& runner);
  BlockOutput add_experts(const RoutedTokens& routed, BlockRunner& runner,
                          const compile::Tail& tail);
  Tensor add_mixer(const Input& in) const;
  Tensor add_mlp(const Tensor& residual_BSD) const;
  RoutedTokens route(const Tensor& residual_BSD, const Input& in) const;
  Tensor experts_input(const Tensor& residual_BSD) const;
  Tensor router_input(const Tensor& residual_BSD, const Tensor& normed_BSD) const;
  Tensor shared_experts(const CombinedTokens& in) const;
  Tensor add_last(const Tensor& residual_BSD, const Tensor& y_BSD) const;
  Tensor add(const Tensor& residual_BSD, const Tensor& y_BSD, const TokenLayer* norm) const;
  TokenLayer* add_norm(const std::string& name, const ModelConfig& config);

  int64_t layer_;
  std::string kind_;
  bool has_window_;
  KeySelection selection_;
  parallel::SequenceSplit split_;
  nn::Attr<double>& residual_scale_;
  TokenLayer* mixer_input_norm_;
  Mixer& mixer_;
  TokenLayer* mixer_output_norm_;
  TokenLayer* mlp_input_norm_;
  TokenLayer* mlp_output_norm_;
  TokenLayer* experts_input_norm_ = nullptr;
  TokenLayer* experts_output_norm_ = nullptr;
  TokenLayer* shared_output_norm_ = nullptr;
  nn::Parameter* output_scale_ = nullptr;
  Linear* shared_gate_ = nullptr;
  TokenLayer* mlp_ = nullptr;  // Takes every token: a dense layer's, or the shared experts.
  Router* router_ = nullptr;
  Experts* experts_ = nullptr;
};

}  // namespace switchyard::models
