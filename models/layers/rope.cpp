#include "models/layers/rope.h"

#include "kernels/unrecorded.h"

namespace switchyard::models {
namespace {

Tensor frequencies(const RopeConfig& rope, const at::TensorOptions& options) {
  using enum RopeConfig::Scaling;
  const Tensor index = at::arange(rope.dim / 2, options);
  Tensor plain = at::pow(rope.theta, index * 2 / rope.dim).reciprocal();
  if (rope.unrotated_pairs > 0) plain.slice(0, -rope.unrotated_pairs).zero_();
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
  const at::TensorOptions floats = positions.options().dtype(at::kFloat);
  Tensor all = frequencies(config.rope, floats);
  if (config.window_rope) all = at::cat({all, frequencies(*config.window_rope, floats)});
  const Tensor angles = positions.unflatten(-1, {-1, 1, 1, 1}) * all;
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

Tensor rotate_first(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin,
                    bool is_interleaved) {
  const auto turned = is_interleaved ? rotate_interleaved : rotate;
  const int64_t dim = 2 * cos.size(-1);
  if (dim == x_BSHd.size(-1)) return turned(x_BSHd, cos, sin);
  const auto parts = x_BSHd.split_with_sizes({dim, x_BSHd.size(-1) - dim}, -1);
  return at::cat({turned(parts[0], cos, sin), parts[1]}, -1);
}

}  // namespace switchyard::models
