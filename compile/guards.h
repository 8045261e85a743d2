// What a trace assumed about its call. A later call may use the graph only if all of it holds.
#pragma once

#include "compile/graph.h"
#include "nn/module.h"

namespace switchyard::compile {

// Everything that a call of a region may read.
struct CallInputs {
  Tensors tensors;  // The arguments, then the module's parameters, then the captures.
  size_t num_arguments = 0;
  nn::Contents module;
};

class Guards {
 public:
  // Gives each marked dimension a symbol, and fixes all others.
  Guards(const CallInputs& inputs, nn::Module& module);

  const std::shared_ptr<ShapeEnv>& env() const { return env_; }
  const Sizes& sizes(size_t input) const { return tensors_[input].sizes; }
  void add_attr(size_t index, std::string name, const nn::AttrBase::Value& value);

  // True if the guards hold, with `symbols` set for this call. If not, `why`, when given, is set
  // to the first that failed.
  bool check(const CallInputs& inputs, std::vector<int64_t>& symbols,
             std::string* why = nullptr) const;

 private:
  struct TensorGuard {
    std::string source;
    at::ScalarType dtype = at::ScalarType::Undefined;
    at::Device device = at::kCPU;
    bool requires_grad = false;
    Sizes sizes;

    bool check(const Tensor& tensor, std::vector<int64_t>& symbols, std::string* why) const;
  };
  struct AttrGuard {
    size_t index;
    std::string name;
    nn::AttrBase::Value value;
  };

  std::shared_ptr<ShapeEnv> env_ = std::make_shared<ShapeEnv>();
  size_t num_arguments_;
  size_t structure_;
  std::vector<TensorGuard> tensors_;
  std::vector<AttrGuard> attrs_;
};

// Asks regions that receive `tensor` to keep one graph for every size of `dim`, 0 and 1 included.
// The mark is on this tensor alone, not on its views or on what is computed from it.
void mark_dynamic(const Tensor& tensor, int64_t dim);

// Whether this call will differentiate with respect to `tensor`.
bool is_trained(const Tensor& tensor);

}  // namespace switchyard::compile
