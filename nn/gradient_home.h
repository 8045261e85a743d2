// Where a parameter's gradient belongs. A compiled backward writes it straight there, so that it is
// neither copied nor added to zeros.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::nn {

class GradientHome {
 public:
  // `memory` is contiguous, has the parameter's shape, and need not be initialised.
  GradientHome(at::Tensor parameter, at::Tensor memory);
  GradientHome(const GradientHome&) = delete;
  GradientHome& operator=(const GradientHome&) = delete;
  ~GradientHome();

  // Afterwards the parameter's .grad is the memory, and holds what it held, or zeros.
  void settle() const;

  // The memory of this parameter, if the backward that is running may skip autograd's accumulation:
  // it fills every .grad, and no hook is waiting to see this one. It is then to be written and
  // made the .grad, or if it is that already, added to.
  static at::Tensor find(const at::Tensor& parameter);

 private:
  at::Tensor parameter_;
  at::Tensor memory_;
};

}  // namespace switchyard::nn
