#pragma once

#include <vector>

#include "nn/gradient_home.h"
#include "nn/module.h"

namespace switchyard::nn {

// Frees the memory behind a tensor and all its views, or gives them new, uninitialised memory. They
// keep their shapes, and must not be read in between. It works with any device's allocator.
void free_storage(const Tensor& flat);
void allocate_storage(const Tensor& flat);

// One allocation behind a set of parameters and one behind their gradients, so that a collective
// or a norm takes one call per block. Gaps between parameters stay zero.
class FlatBuffer {
 public:
  // Rebinds each slot to a view of the same shape. The buffer can be cut into `parts` equal ones.
  FlatBuffer(std::vector<NamedParameter> parameters, const at::TensorOptions& options,
             int64_t parts = 1);

  // Makes the parameters trainable. Their gradients are float32, whatever they are.
  void make_trainable() const;
  // Backward passes then add into gradients(), which start at zero.
  void allocate_gradients();
  // The same without the zeros: gradients() are only complete after settle_gradients(). It does
  // nothing if they are open already.
  void open_gradients();
  void settle_gradients();  // Opens them if need be.
  // Discards them, and frees their memory. Views of gradients() work again once they are open.
  void close_gradients();
  bool has_open_gradients() const { return !homes_.empty(); }
  // Settles them, and hands over their memory.
  Tensor take_gradients();

  const std::vector<NamedParameter>& parameters() const { return parameters_; }
  int64_t offset(size_t index) const { return offsets_[index]; }
  const Tensor& values() const { return values_; }
  const Tensor& gradients() const { return gradients_; }
  // The part of `flat`, a buffer shaped like values(), that belongs to parameter `index`.
  Tensor part(const Tensor& flat, size_t index) const;

 private:
  std::vector<NamedParameter> parameters_;
  std::vector<int64_t> offsets_;
  Tensor values_;
  Tensor gradients_;
  std::vector<std::shared_ptr<const GradientHome>> homes_;
};

// A run of one parameter's elements: what a rank initialises, updates and saves of it.
struct Piece {
  NamedParameter parameter;
  int64_t begin;              // In the flattened tensor of the slot.
  Tensor values;              // One-dimensional, as are
  Tensor gradients;           // these, if the parameter is trained.
  bool is_first_copy = true;  // Of the ranks that hold these elements, one has this set.
  // The same elements of the bfloat16 copy that the model computes with, if this rank keeps one.
  Tensor rounded;
};

// Gives each parameter uninitialised memory, and returns it as one piece.
std::vector<Piece> allocate_parameters(Module& model, const at::TensorOptions& options);

}  // namespace switchyard::nn
