// AutoRound's symmetric integer quantiser (Cheng et al., arXiv:2309.05516). Each weight has a
// learned offset to its rounding, and each group two learned factors that clip its range.
#pragma once

#include "compile/region.h"

namespace switchyard::quantize {

using at::Tensor;
using compile::Tensors;

struct QuantizedWeight {
  Tensor codes;   // uint8, shaped like the weight, around the zero point 2^(bits - 1).
  Tensor scales;  // float16, with one entry per group in the last dimension. They are signed.
  int64_t bits;
  int64_t group_width;

  Tensor dequantize() const;
};

// One weight, cut into C groups of G consecutive inputs, and what is learned for it.
class Rounding {
 public:
  // Starts at round-to-nearest. A row that G does not divide is padded with zeros.
  Rounding(const Tensor& weight, int64_t group_size);

  int64_t group_width() const { return weight_CG_.size(1); }
  // p <- p - step_size * sign(gradient), and the gradients are dropped.
  void step(double step_size);
  Tensors snapshot() const;
  void restore(const Tensors& snapshot);

 private:
  friend class Quantizer;

  Tensors inputs() const {
    return {weight_CG_, low_C1_, high_C1_, offset_CG_, alpha_C1_, beta_C1_};
  }
  Tensor ungroup(const Tensor& x_CG) const;

  std::vector<int64_t> rows_shape_;  // The weight's, with -1 for its last size.
  int64_t inputs_;
  Tensor weight_CG_;
  Tensor low_C1_;
  Tensor high_C1_;
  Tensor offset_CG_;
  Tensor alpha_C1_;
  Tensor beta_C1_;
};

// Every weight is a list of groups to it, so one graph serves all shapes, stacked experts included.
class Quantizer final : public nn::Module, public nn::BuiltIn {
 public:
  // `widths_vary` says that not all weights will have groups of the same width.
  Quantizer(int64_t bits, bool widths_vary, const compile::RegionOptions& options);

  // The rounded weight, as floats, differentiable in what `rounding` learns.
  Tensor fake_quantize(const Rounding& rounding);
  QuantizedWeight quantize(const Rounding& rounding) const;
  std::vector<compile::RegionReport> reports() const { return region_.reports(); }

 private:
  std::pair<Tensor, Tensor> levels_and_scales(const Tensors& inputs) const;
  Tensors forward(const Tensors& inputs) const;

  nn::Attr<int64_t>& bits_;
  bool widths_vary_;
  compile::Region region_;
};

}  // namespace switchyard::quantize
