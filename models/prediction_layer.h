// Multi-token prediction (DeepSeek-V3, arXiv:2412.19437, section 2.2). One more block takes the
// model's last hidden state together with the next token, and predicts the token after that. It
// shares the model's embedding and head.
#pragma once

#include "models/layers/layers.h"

namespace switchyard::models {

// The same model with that block after its last, and with the names that its family's files have
// for it. Rejects a family that has none.
ModelConfig with_prediction_layer(ModelConfig config);

// By a parameter's name in memory.
bool is_of_prediction_layer(const std::string& name, const ModelConfig& config);

// What surrounds the block.
class PredictionLayer final : public nn::Module, public nn::BuiltIn {
 public:
  static constexpr const char* kPath = "model.prediction.";
  static constexpr const char* kProjection = "model.prediction.eh_proj.weight";

  struct Input {
    Tensor hidden_BSD;
    Tensor embedded_BSD;  // Of the next tokens.
  };

  explicit PredictionLayer(const ModelConfig& config);

  // The hidden states have passed the model's final norm.
  Tensor before_block(const Input& in) const;
  Tensor after_block(const Tensor& x_BSD) const { return norm_(x_BSD); }

 private:
  TokenLayer& embedding_norm_;
  TokenLayer& hidden_norm_;
  Linear& projection_;
  TokenLayer& norm_;
};

}  // namespace switchyard::models
