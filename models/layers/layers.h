// Layers that the families share. Their parameters start on the Meta device, with a shape and no
// memory, so that a rank only ever allocates its own part.
//
// B sequences, S positions, T = B * S tokens, D width, H heads. Where ranks split a sequence, S and
// H count what this rank has at that point.
#pragma once

#include "models/config.h"
#include "models/projection.h"
#include "parallel/sequence.h"

namespace switchyard::models {

Tensor unallocated(at::IntArrayRef shape);

// Most families' multipliers are 1, and those cost nothing.
Tensor scaled(const Tensor& x, const nn::Attr<double>& factor);

class Embedding final : public nn::Layer<Embedding>, public nn::BuiltIn {
 public:
  Embedding(int64_t count, int64_t width, std::optional<int64_t> padding,
            parallel::Axis tensor = {});
  Tensor forward(const Tensor& ids) const;

  nn::Parameter& weight;

 private:
  nn::Attr<int64_t>& padding_;  // A row that is never trained, or -1.
  parallel::Axis tensor_;
};

class Linear final : public nn::Layer<Linear>, public LinearLayer, public nn::BuiltIn {
 public:
  // One that is split by input sums its products over `tensor`, and returns this rank's positions.
  Linear(int64_t inputs, int64_t outputs, nn::Sharding sharding = nn::Sharding::kReplicated,
         bool has_bias = false, parallel::Axis tensor = {});
  Tensor forward(const Tensor& x) const;

 private:
  nn::Parameter* bias_ = nullptr;
  parallel::Axis tensor_;
};

// A norm or an MLP: it maps each token by itself, from [B, S, D] to the same.
class TokenLayer : public nn::Layer<TokenLayer> {
 public:
  virtual Tensor forward(const Tensor& x_BSD) const = 0;
};

// x over the root of its mean square, in float32.
Tensor rms_normed(const Tensor& x, const nn::Attr<double>& eps);

class RmsNorm final : public TokenLayer, public nn::BuiltIn {
 public:
  // The ranks of `channels` each have an equal run of the width. If it `is_centred`, its gain is 1
  // plus its weight.
  RmsNorm(int64_t width, double eps, parallel::Axis channels = {}, bool is_centred = false);
  Tensor forward(const Tensor& x) const override;

 private:
  nn::Parameter& weight_;
  nn::Attr<double>& eps_;
  nn::Attr<bool>& is_centred_;
  parallel::Axis channels_;
};

// The family's norm of the hidden size.
std::unique_ptr<TokenLayer> make_norm(const ModelConfig& config);

// The family's gated activation: silu(gate) * up, unless it has its own.
class Activation {
 public:
  // A function of the user's may read anything, so it makes `owner` impure unless it is declared
  // pure.
  Activation(const ModelConfig& config, nn::Module& owner) : own_(config.activation) {
    if (own_ && !config.activation_is_pure) owner.set_pure(false);
  }
  Tensor operator()(const Tensor& gate, const Tensor& up) const {
    return own_ ? own_(gate, up) : at::silu(gate) * up;
  }

 private:
  decltype(ModelConfig::activation) own_;
};

// down(activation(gate(x), up(x))). Tensor parallelism splits its width.
class Mlp final : public TokenLayer, public nn::BuiltIn {
 public:
  Mlp(const ModelConfig& config, int64_t width, const parallel::Axis& tensor = {});
  Tensor forward(const Tensor& x_BSD) const override;

 private:
  parallel::Axis tensor_;
  Activation activation_;
  Linear& gate_proj_;
  Linear& up_proj_;
  Linear& down_proj_;
};

}  // namespace switchyard::models
