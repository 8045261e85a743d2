// Layers that the families share. Their parameters start on the Meta device, with a shape and no
// memory, so that a rank only ever allocates its own part.
//
// B sequences, S positions, T = B * S tokens, D width, H heads. Where ranks split a sequence, S and
// H count what this rank has at that point.
#pragma once

#include "models/config.h"
#include "nn/module.h"
#include "parallel/sequence.h"

namespace switchyard::models {

using at::Tensor;

Tensor unallocated(at::IntArrayRef shape);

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

// What a quantiser may round: a weight whose last two dimensions are [outputs, inputs].
class Projection {
 public:
  explicit Projection(nn::Parameter& slot) : weight(slot) {}
  Projection(const Projection&) = delete;
  Projection& operator=(const Projection&) = delete;
  virtual ~Projection() = default;

  nn::Parameter& weight;
};

class Linear final : public nn::Layer<Linear>, public Projection, public nn::BuiltIn {
 public:
  Linear(int64_t inputs, int64_t outputs, nn::Sharding sharding = nn::Sharding::kReplicated);
  Tensor forward(const Tensor& x) const;
};

class RmsNorm final : public nn::Layer<RmsNorm>, public nn::BuiltIn {
 public:
  RmsNorm(int64_t width, double eps);
  Tensor forward(const Tensor& x) const;

 private:
  nn::Parameter& weight_;
  nn::Attr<double>& eps_;
};

// Rotary position embedding. Channel i pairs with channel i + head_dim / 2, as in transformers.
struct Rope {
  // `positions` is [S], or [B, S] if each sequence has its own; the rest then starts with B too.
  Rope(const ModelConfig& config, const Tensor& positions);

  Tensor cos;  // [S, 1, 1, head_dim / 2]
  Tensor sin;  // [S, 1, 2, head_dim / 2], negated for the first half.
};

// Causal grouped-query attention with an RMS norm on each query and key head.
class Attention final : public nn::Layer<Attention>, public nn::BuiltIn {
 public:
  explicit Attention(const ModelConfig& config, parallel::SequenceSplit split = {});
  // With `positions_BS`, which is on the host and of whole sequences, it stays within documents.
  Tensor forward(const Tensor& x_BSD, const Tensor& cos, const Tensor& sin,
                 const Tensor& positions_BS = {}) const;

 private:
  parallel::SequenceSplit split_;
  nn::Attr<int64_t>& head_dim_;
  Linear& q_proj_;
  Linear& k_proj_;
  Linear& v_proj_;
  Linear& o_proj_;
  RmsNorm& q_norm_;
  RmsNorm& k_norm_;
};

}  // namespace switchyard::models
