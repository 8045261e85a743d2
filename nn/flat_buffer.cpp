#include "nn/flat_buffer.h"

#include <c10/core/DeviceGuard.h>

namespace switchyard::nn {

void free_storage(const Tensor& flat) {
  flat.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, flat.device()));
  flat.storage().set_nbytes(0);
}

void allocate_storage(const Tensor& flat) {
  const c10::DeviceGuard on_its_device(flat.device());
  flat.storage().set_data_ptr_noswap(flat.storage().allocator()->allocate(flat.nbytes()));
  flat.storage().set_nbytes(flat.nbytes());
}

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
  close_gradients();
  settle_gradients();
}

void FlatBuffer::open_gradients() {
  if (has_open_gradients()) return;
  if (gradients_.defined()) {
    allocate_storage(gradients_);
  } else {
    gradients_ = at::empty(values_.sizes(), values_.options().dtype(at::kFloat));
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    homes_.push_back(std::make_shared<GradientHome>(**parameters_[i].slot, part(gradients_, i)));
    const int64_t end = offsets_[i] + (*parameters_[i].slot)->numel();
    const int64_t next = i + 1 < offsets_.size() ? offsets_[i + 1] : gradients_.numel();
    if (end < next) gradients_.slice(0, end, next).zero_();
  }
}

void FlatBuffer::settle_gradients() {
  open_gradients();
  for (const auto& home : homes_) home->settle();
}

void FlatBuffer::close_gradients() {
  for (const auto& [name, slot] : parameters_) (*slot)->mutable_grad().reset();
  homes_.clear();
  if (gradients_.defined()) free_storage(gradients_);
}

Tensor FlatBuffer::take_gradients() {
  settle_gradients();
  Tensor taken = std::exchange(gradients_, Tensor());
  close_gradients();
  return taken;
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
