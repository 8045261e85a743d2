#pragma once

#include <vector>

#include "nn/module.h"

namespace switchyard::nn {

// One allocation behind a set of parameters and one behind their gradients, so that a collective
// or a norm takes one call per block. Gaps between parameters stay zero.
class FlatBuffer {
 public:
  // Rebinds each slot to an uninitialised view of the same shape.
  FlatBuffer(std::vector<NamedParameter> parameters, const at::TensorOptions& options);

  // Makes the parameters trainable. Backward passes then add into gradients().
  void allocate_gradients();

  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  const Tensor& values() const { return values_; }
  const Tensor& gradients() const { return gradients_; }
  // The part of `flat`, a buffer shaped like values(), that belongs to parameter `index`.
  Tensor part(const Tensor& flat, size_t index) const;

 private:
  std::vector<NamedParameter> parameters_;
  std::vector<int64_t> offsets_;
  Tensor values_;
  Tensor gradients_;
};

}  // namespace switchyard::nn
