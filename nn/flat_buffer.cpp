#include "nn/flat_buffer.h"

namespace switchyard::nn {

FlatBuffer::FlatBuffer(std::vector<NamedParameter> parameters, const at::TensorOptions& options,
                       int64_t parts)
    : parameters_(std::move(parameters)) {
  constexpr int64_t kAlignment = 64;  // In elements: enough for any vector unit, and for cuBLAS.
  const auto round_up = [](int64_t count, int64_t unit) {
    return (count + unit - 1) / unit * unit;
  };
  int64_t size = 0;
  for (const NamedParameter& parameter : parameters_) {
    offsets_.push_back(size);
    size += round_up((*parameter.slot)->numel(), kAlignment);
  }
  values_ = at::zeros({round_up(size, parts * kAlignment)}, options);
  for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].slot->bind(part(values_, i));
}

void FlatBuffer::allocate_gradients() {
  gradients_ = at::zeros_like(values_, at::kFloat);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& value = **parameters_[i].slot;
    value.set_requires_grad(true);
    value.set_grad_dtype(at::kFloat);
    value.mutable_grad() = part(gradients_, i);
  }
}

Tensor FlatBuffer::part(const Tensor& flat, size_t index) const {
  const Tensor& like = **parameters_[index].slot;
  // variable_data() shares memory but is no view to autograd, so each part can be a leaf.
  return flat.narrow(0, offsets_[index], like.numel()).view(like.sizes()).variable_data();
}

std::vector<Piece> allocate_parameters(Module& model, const at::TensorOptions& options) {
  std::vector<Piece> pieces;
  for (const NamedParameter& parameter : model.named_parameters()) {
    const Tensor value = at::empty((*parameter.slot)->sizes(), options);
    parameter.slot->bind(value.variable_data());
    pieces.push_back({parameter, 0, value.view(-1)});
  }
  return pieces;
}

}  // namespace switchyard::nn
