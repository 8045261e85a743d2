#pragma once

#include <torch/csrc/autograd/autograd.h>

#include "base/process.h"
#include "compile/region.h"
#include "tests/support.h"

namespace switchyard::test {

using compile::Region;
using Function = std::function<Tensors(const Tensors&)>;

// The outputs, then the gradient of each trainable tensor in `wrt` under random upstream gradients.
inline Tensors outputs_and_gradients(const Function& function, const Tensors& inputs, Tensors wrt) {
  at::manual_seed(11);
  Tensors all = function(inputs);
  Tensors roots;
  Tensors upstream;
  for (const Tensor& output : all) {
    if (!output.requires_grad()) continue;
    roots.push_back(output);
    upstream.push_back(at::randn(output.sizes(), output.options()));
  }
  std::ranges::copy_if(inputs, std::back_inserter(wrt),
                       [](const Tensor& x) { return x.requires_grad(); });
  if (roots.empty()) return all;
  const Tensors gradients = torch::autograd::grad(roots, wrt, upstream, false, false, true);
  for (size_t i = 0; i < wrt.size(); ++i) {
    all.push_back(gradients[i].defined() ? gradients[i] : at::zeros_like(wrt[i]));
  }
  return all;
}

inline ::testing::AssertionResult agree(const Function& actual, const Function& expected,
                                        const Tensors& inputs, double tolerance,
                                        const Tensors& parameters = {}) {
  const Tensors got = outputs_and_gradients(actual, inputs, parameters);
  const Tensors want = outputs_and_gradients(expected, inputs, parameters);
  if (got.size() != want.size())
    return ::testing::AssertionFailure() << "different gradients exist";
  for (size_t i = 0; i < got.size(); ++i) {
    if (auto result = close(got[i], want[i], tolerance); !result)
      return result << " in result " << i;
  }
  return ::testing::AssertionSuccess();
}

// What `action` logs.
inline std::string log_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  action();
  return ::testing::internal::GetCapturedStderr();
}

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value)
      : name_(name), old_(environment(name)) {
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() {
    if (old_) {
      setenv(name_, old_->c_str(), 1);
    } else {
      unsetenv(name_);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace switchyard::test
