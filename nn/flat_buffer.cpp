#include "nn/flat_buffer.h"

namespace switchyard::nn {

FlatBuffer::FlatBuffer(std::vector<NamedParameter> parameters, const at::TensorOptions& options)
    : parameters_(std::move(parameters)) {
  constexpr int64_t kAlignment = 64;  // In elements: enough for any vector unit, and for cuBLAS.
  int64_t size = 0;
  for (const NamedParameter& parameter : parameters_) {
    offsets_.push_back(size);
    size += ((*parameter.slot)->numel() + kAlignment - 1) / kAlignment * kAlignment;
  }
  values_ = at::zeros({size}, options);
  for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].slot->bind(part(values_, i));
}

void FlatBuffer::allocate_gradients() {
  gradients_ = at::zeros_like(values_);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& value = **parameters_[i].slot;
    value.set_requires_grad(true);
    value.mutable_grad() = part(gradients_, i);
  }
}

Tensor FlatBuffer::part(const Tensor& flat, size_t index) const {
  const Tensor& like = **parameters_[index].slot;
  // variable_data() shares memory but is no view to autograd, so each part can be a leaf.
  return flat.narrow(0, offsets_[index], like.numel()).view(like.sizes()).variable_data();
}

}  // namespace switchyard::nn
