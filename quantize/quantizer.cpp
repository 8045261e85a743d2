#include "quantize/quantizer.h"

#include "formats/gptq.h"

namespace switchyard::quantize {
namespace {

constexpr double kSmallestScale = 1e-5;
constexpr double kLargestHalf = 65504;

// Exactly `value`, with the gradient of `x`.
Tensor straight_through(const Tensor& x, const Tensor& value) {
  return value.detach() + (x - x.detach());
}

}  // namespace

Tensor QuantizedWeight::dequantize() const {
  const Tensor per_weight = scales.to(at::kFloat).repeat_interleave(group_width, -1);
  return (codes.to(at::kFloat) - (1 << (bits - 1))) * per_weight.narrow(-1, 0, codes.size(-1));
}

Rounding::Rounding(const Tensor& weight, int64_t group_size)
    : rows_shape_(weight.sizes().begin(), weight.sizes().end() - 1), inputs_(weight.size(-1)) {
  rows_shape_.push_back(-1);
  const int64_t width = formats::group_width(group_size, inputs_);
  const Tensor plain = weight.detach().to(at::kFloat);
  const int64_t padding = (width - inputs_ % width) % width;
  weight_CG_ =
      (padding == 0 ? plain : at::constant_pad_nd(plain, {0, padding})).reshape({-1, width});
  low_C1_ = weight_CG_.amin(1, true).clamp_max(0);
  high_C1_ = weight_CG_.amax(1, true).clamp_min(0);
  offset_CG_ = at::zeros_like(weight_CG_).requires_grad_();
  alpha_C1_ = at::ones_like(low_C1_).requires_grad_();
  beta_C1_ = at::ones_like(low_C1_).requires_grad_();
}

void Rounding::step(double step_size) {
  const at::NoGradGuard no_grad;
  for (const Tensor& learned : {offset_CG_, alpha_C1_, beta_C1_}) {
    learned.sub_(std::exchange(learned.mutable_grad(), Tensor()).sign_(), step_size);
  }
  alpha_C1_.clamp_(0, 1);
  beta_C1_.clamp_(0, 1);
}

Tensors Rounding::snapshot() const {
  const at::NoGradGuard no_grad;
  return {offset_CG_.clone(), alpha_C1_.clone(), beta_C1_.clone()};
}

void Rounding::restore(const Tensors& snapshot) {
  const at::NoGradGuard no_grad;
  offset_CG_.copy_(snapshot[0]);
  alpha_C1_.copy_(snapshot[1]);
  beta_C1_.copy_(snapshot[2]);
}

Tensor Rounding::ungroup(const Tensor& x_CG) const {
  const Tensor rows = x_CG.view(rows_shape_);
  return rows.size(-1) == inputs_ ? rows : rows.narrow(-1, 0, inputs_);
}

Quantizer::Quantizer(int64_t bits, bool widths_vary, const compile::RegionOptions& options)
    : bits_(add_attr("bits", bits)),
      widths_vary_(widths_vary),
      region_("quantizer", &Quantizer::forward, options) {}

std::pair<Tensor, Tensor> Quantizer::levels_and_scales(const Tensors& inputs) const {
  const auto& [weight_CG, low_C1, high_C1, offset_CG, alpha_C1, beta_C1] =
      std::tie(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], inputs[5]);
  const int64_t limit = int64_t{1} << (*bits_ - 1);

  // Levels run from -limit to limit - 1. The scale takes the sign that puts the extreme weight on
  // the longer side.
  const Tensor below_C1 = -(beta_C1 * low_C1);
  const Tensor above_C1 = alpha_C1 * high_C1;
  const Tensor ideal_C1 = at::where(above_C1 < below_C1, below_C1, -above_C1) / limit;
  const Tensor size_C1 = ideal_C1.detach().abs().clamp(kSmallestScale, kLargestHalf);
  const Tensor stored_C1 = at::where(ideal_C1 < 0, -size_C1, size_C1).to(at::kHalf).to(at::kFloat);
  const Tensor scale_C1 = straight_through(ideal_C1, stored_C1);

  const Tensor exact_CG = weight_CG / scale_C1 + offset_CG;
  const Tensor level_CG = exact_CG.detach().round().clamp(-limit, limit - 1);
  // A level on a bound passes no gradient, as one beyond it does not.
  const Tensor inside_CG = (level_CG > -limit) & (level_CG < limit - 1);
  return {straight_through(at::where(inside_CG, exact_CG, 0.0), level_CG), scale_C1};
}

Tensors Quantizer::forward(const Tensors& inputs) const {
  const auto [level_CG, scale_C1] = levels_and_scales(inputs);
  return {level_CG * scale_C1};
}

Tensor Quantizer::fake_quantize(const Rounding& rounding) {
  const Tensors inputs = rounding.inputs();
  for (const Tensor& input : inputs) compile::mark_dynamic(input, 0);
  if (widths_vary_) {
    compile::mark_dynamic(rounding.weight_CG_, 1);
    compile::mark_dynamic(rounding.offset_CG_, 1);
  }
  return rounding.ungroup(region_(*this, inputs)[0]);
}

QuantizedWeight Quantizer::quantize(const Rounding& rounding) const {
  const at::NoGradGuard no_grad;
  const auto [level_CG, scale_C1] = levels_and_scales(rounding.inputs());
  return {rounding.ungroup(level_CG + (1 << (*bits_ - 1))).to(at::kByte),
          scale_C1.view(rounding.rows_shape_).to(at::kHalf), *bits_, rounding.group_width()};
}

}  // namespace switchyard::quantize
