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

void FlatBuffer::make_trainable() const {
  for (const auto& [name, slot] : parameters_) {
    (*slot)->set_requires_grad(true);
    (*slot)->set_grad_dtype(at::kFloat);
  }
}

void FlatBuffer::allocate_gradients() {
  make_trainable();
  gradients_ = at::zeros_like(values_, at::kFloat);
  for (size_t i = 0; i < parameters_.size(); ++i)
    (*parameters_[i].slot)->mutable_grad() = part(gradients_, i);
}

Tensor FlatBuffer::take_gradients() const {
  Tensor flat = at::empty(values_.sizes(), values_.options().dtype(at::kFloat));
  int64_t filled = 0;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor gradient = std::exchange((*parameters_[i].slot)->mutable_grad(), Tensor());
    if (!gradient.defined()) continue;
    flat.slice(0, filled, offsets_[i]).zero_();
    part(flat, i).copy_(gradient);
    filled = offsets_[i] + gradient.numel();
  }
  flat.slice(0, filled).zero_();
  return flat;
}

Tensor FlatBuffer::part(const Tensor& flat, size_t index) const {
  const Tensor& like = **parameters_[index].slot;
  // variable_data() shares memory but is no view to autograd, so each part can be a leaf.
  return flat.narrow(0, offsets_[index], like.numel()).view(like.sizes()).variable_data();
}

std::vector<Piece> allocate_parameters(Module& model, const at::TensorOptions& options) {
  std::vector<Piece> pieces;
  for (const NamedParameter& parameter : model.named_parameters()) {
    const Tensor value =
        at::empty((*parameter.slot)->sizes(),
                  parameter.slot->is_always_float32() ? options.dtype(at::kFloat) : options);
    parameter.slot->bind(value.variable_data());
    pieces.push_back({parameter, 0, value.view(-1)});
  }
  return pieces;
}

}  // namespace switchyard::nn
