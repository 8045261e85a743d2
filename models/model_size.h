// The floating-point operations that training needs, which MFU and `plan` rest on.
#pragma once

#include <ATen/ATen.h>

#include <map>

#include "models/config.h"

namespace switchyard::models {

// Of some sequences of S tokens, on the host. Padding is left out.
struct TokenCounts {
  at::Tensor by_position_S;  // float64. An isolated document counts positions from its own start.
  double labelled = 0;

  double total() const { return by_position_S.sum().item<double>(); }
};

// It counts a forward pass, the gradients of trained weights, and the gradients of activations that
// lead to one. Attention counts the keys that a query sees, and the head only labelled tokens.
class FlopCounter {
 public:
  // Parameters that the model itself freezes stay frozen, whatever `freezes` says of their names.
  explicit FlopCounter(const ModelConfig& config,
                       const std::function<bool(const std::string&)>& freezes = {});

  // `dropped` is the share of the routed load that found its expert full.
  double count(const TokenCounts& tokens, double dropped = 0) const;

 private:
  double per_token_ = 0;
  double per_routed_token_ = 0;
  double per_label_ = 0;
  std::map<int64_t, double> per_key_;  // By window, of which 0 is none.
};

}  // namespace switchyard::models
