#include "models/layers/rope.h"

#include "kernels/unrecorded.h"

namespace switchyard::models {
namespace {

Tensor frequencies(const RopeConfig& rope, const at::TensorOptions& options) {
  using enum RopeConfig::Scaling;
  const Tensor index = at::arange(rope.dim / 2, options);
  Tensor plain = at::pow(rope.theta, index * 2 / rope.dim).reciprocal();
  if (rope.scaling == kNone) return plain;
  if (rope.scaling == kLinear) return plain / rope.factor;
  const Tensor& place = rope.scaling == kYarn ? index : plain;
  const Tensor kept = ((place - rope.divided) / (rope.kept - rope.divided)).clamp(0, 1);
  return plain * kept + plain / rope.factor * (1 - kept);
}

// (a, b) becomes (a cos - b sin, b cos + a sin). Written with a flip, it is one fused kernel.
Tensor turn(const Tensor& halves, const Tensor& cos, const Tensor& sin) {
  return (halves * cos + halves.flip(-2) * sin).to(halves.scalar_type()).flatten(-2);
}

}  // namespace

Rope::Rope(const ModelConfig& config, const Tensor& positions) {
  const Tensor angles = positions.unflatten(-1, {-1, 1, 1, 1}) *
                        frequencies(config.rope, positions.options().dtype(at::kFloat));
  cos = angles.cos() * config.rope.amplitude;
  sin = at::cat({-angles.sin(), angles.sin()}, -2) * config.rope.amplitude;
}

Tensor rotate(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin) {
  if (x_BSHd.dim() == 4 && kernels::unrecorded::suits({x_BSHd, cos, sin}))
    return kernels::unrecorded::rotate(x_BSHd, cos, sin);
  return turn(x_BSHd.unflatten(-1, {2, -1}), cos, sin);
}

Tensor rotate_interleaved(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin) {
  return turn(x_BSHd.unflatten(-1, {-1, 2}).mT(), cos, sin);
}

}  // namespace switchyard::models
