// All that a trace is told about its tensors.
#pragma once

#include "compile/ir/graph.h"
#include "compile/marks.h"
#include "compile/region_options.h"
#include "nn/module.h"

namespace switchyard::compile {

// Everything that a call of a region may read. It refers to what it was made from.
struct CallInputs {
  CallInputs(const Tensors& arguments, nn::Module& owner, const Tensors& captures);

  const Tensor& operator[](size_t i) const { return *tensors[i]; }
  size_t first_capture() const { return num_arguments + module.parameters.size(); }
  // The first argument that is this very tensor, or else `i`. Captures stand alone.
  size_t first_alias(size_t i) const;
  std::vector<const nn::Module*> modules() const;

  size_t num_arguments;
  const nn::Contents& module;
  c10::SmallVector<const Tensor*, 32> tensors;  // Arguments, then parameters, then captures.
  // Those that the code was seen to pass to operators. Pure code has none.
  std::span<const c10::Scalar> numbers;
};

// Whether this call will differentiate with respect to `tensor`.
inline bool is_trained(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

struct InputSpec {
  struct Dim {
    int64_t size;
    bool dynamic = false;
    bool marked = false;
    Bounds bounds;
  };

  std::string name;
  bool in_built_in_layer = false;
  at::ScalarType dtype = at::ScalarType::Undefined;
  at::Device device = at::kCPU;
  bool requires_grad = false;
  // What a parameter wants its gradient in. It needs no guard, since autograd converts any other.
  std::optional<at::ScalarType> grad_dtype;
  std::vector<Dim> dims;
  at::DimVector order;  // In memory. A tensor with gaps or repeats is copied into a dense one.
  size_t first_alias = 0;

  std::string dim_name(size_t d) const;
};

using Signature = std::vector<InputSpec>;

// `earlier` is the signature of the region's last trace, which kAutomatic compares with.
Signature make_signature(const CallInputs& inputs, ShapePolicy policy, const Signature& earlier);
// For each argument, whether that signature would have any of its dimensions dynamic.
std::vector<bool> find_dynamic_arguments(const CallInputs& inputs, ShapePolicy policy,
                                         const Signature& earlier);

}  // namespace switchyard::compile
