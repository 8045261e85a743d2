// A layer's weight, in the form that kernels::multiply_packed reads.
#pragma once

#include <variant>

#include "formats/quantized_weight.h"
#include "kernels/packed_matmul.h"
#include "models/projection.h"

namespace switchyard::models {

// Of one matrix on an integer grid.
kernels::PackedMatrix pack(const formats::QuantizedWeight& weight, at::Device device);

// One matrix of N outputs by K inputs, or one for each of E experts. Any of them may be floats.
// It takes the place of its layer's weight, which then needs no memory. It has no derivative.
class PackedWeight final : public Projection, public nn::BuiltIn {
 public:
  using Matrix = std::variant<kernels::PackedMatrix, Tensor>;

  explicit PackedWeight(std::vector<Matrix> matrices);

  Tensor multiply(const Operands& in) const override;
  std::optional<Operands> fold(const Operands& in) const override;  // Expands a dense layer's.
  bool is_linear() const override { return true; }

  int64_t bytes() const;

 private:
  Tensor multiply_groups(const Tensor& x_RK, std::span<const int32_t> ends) const;

  std::vector<Matrix> matrices_;
  int64_t outputs_;
};

}  // namespace switchyard::models
