#include "quantize/tuning/quantizer.h"

#include <ATen/Parallel.h>

#include "kernels/rounding.h"

namespace switchyard::quantize {
namespace {

using formats::Grid;

// What a search multiplies a range by.
std::vector<float> trial_factors(const formats::Encoding& encoding) {
  if (encoding.grid == Grid::kMx) return {0.5, 2};
  std::vector<float> factors;
  if (encoding.grid == Grid::kSymmetric || encoding.grid == Grid::kQ6K) {
    // The extreme weight lands up to this share of the way off its usual level.
    const double reach = encoding.bits == 2 ? 0.45 : (encoding.bits <= 4 ? 0.75 : 0.25);
    for (int i = -90; i <= 90; ++i) factors.push_back(static_cast<float>(1 / (1 - reach * i / 90)));
  } else {
    for (int i = 50; i <= 150; ++i) factors.push_back(static_cast<float>(i / 100.0));
  }
  return factors;
}

// None for the grids of small floats.
std::optional<kernels::IntegerGrid> integer_grid(const formats::Encoding& encoding) {
  using Zero = kernels::IntegerGrid::Zero;
  const Grid grid = encoding.grid;
  if (grid == Grid::kSymmetric || grid == Grid::kQ6K)
    return kernels::IntegerGrid{encoding.bits, Zero::kMiddle, grid == Grid::kQ6K};
  if (grid == Grid::kQ41 || grid == Grid::kQ4K)
    return kernels::IntegerGrid{encoding.bits, Zero::kFloor, grid == Grid::kQ4K};
  if (grid == Grid::kAsymmetric) return kernels::IntegerGrid{encoding.bits, Zero::kCode, false};
  return std::nullopt;
}

formats::QuantizedWeight join_rows(const std::vector<formats::QuantizedWeight>& bands) {
  formats::QuantizedWeight whole = bands[0];
  for (const auto& [name, part] : formats::QuantizedWeight::kParts) {
    if (!(whole.*part).defined()) continue;
    Tensors each;
    for (const formats::QuantizedWeight& band : bands) each.push_back(band.*part);
    whole.*part = at::cat(each, -2);
  }
  return whole;
}

}  // namespace

Rounding::Rounding(const Tensor& weight_ENK, const formats::Encoding& encoding, Tensor largest_E)
    : encoding_(encoding),
      matrices_(weight_ENK.size(0)),
      rows_(weight_ENK.size(1)),
      inputs_(weight_ENK.size(2)),
      height_(encoding.height(rows_)),
      width_(encoding.width(inputs_)),
      down_(at::divup(rows_, height_)),
      across_(at::divup(inputs_, width_)),
      weight_CJG_(group(weight_ENK.detach().to(at::kFloat))),
      offset_CJG_(at::zeros_like(weight_CJG_).requires_grad_()) {
  std::tie(low_CJ1_, high_CJ1_) = kernels::find_ranges(weight_CJG_);
  alpha_CJ1_ = at::ones_like(low_CJ1_).requires_grad_();
  beta_CJ1_ = at::ones_like(low_CJ1_).requires_grad_();
  if (!largest_E.defined())
    largest_E = at::maximum(-low_CJ1_, high_CJ1_).view({matrices_, -1}).amax(1);
  largest_C11_ = largest_E.repeat_interleave(weight_CJG_.size(0) / matrices_).view({-1, 1, 1});
}

void Rounding::keep_in_bounds() const {
  const at::NoGradGuard no_grad;
  alpha_CJ1_.clamp_(0, largest_factor_);
  beta_CJ1_.clamp_(0, largest_factor_);
}

Tensor Rounding::group(const Tensor& x_ENK) const {
  const int64_t right = across_ * width_ - inputs_;
  const int64_t below = down_ * height_ - rows_;
  const bool has_runs = encoding_.grid == Grid::kQ4K || encoding_.grid == Grid::kQ6K;
  return (right + below == 0 ? x_ENK : at::constant_pad_nd(x_ENK, {0, right, 0, below}))
      .reshape({-1, height_, across_, width_})
      .transpose(1, 2)
      .contiguous()
      .view({-1, has_runs ? formats::kSuperBlock / width_ : 1, height_ * width_});
}

Tensor Rounding::ungroup(const Tensor& x_CJG) const {
  const Tensor tiles =
      height_ == 1 ? x_CJG : x_CJG.view({-1, across_, height_, width_}).transpose(1, 2);
  Tensor padded = tiles.reshape({matrices_, down_ * height_, across_ * width_});
  if (padded.size(1) == rows_ && padded.size(2) == inputs_) return padded;
  return padded.narrow(1, 0, rows_).narrow(2, 0, inputs_).contiguous();
}

Quantizer::Quantizer(const formats::Encoding& encoding, Options options)
    : encoding_(encoding),
      options_(std::move(options)),
      forward_(options_.name, &Quantizer::forward, options_.region),
      error_(options_.name + ".search", &Quantizer::error, options_.region) {}

Scales Quantizer::scales_of(const Tensors& inputs) const {
  const auto& [alpha_CJ1, beta_CJ1, low_CJ1, high_CJ1, largest_C11] =
      std::tie(inputs[2], inputs[3], inputs[4], inputs[5], inputs[6]);
  return find_scales(encoding_, beta_CJ1 * low_CJ1, alpha_CJ1 * high_CJ1, largest_C11);
}

Tensors Quantizer::forward(const Tensors& inputs) const {
  const Scales scales = scales_of(inputs);
  const Tensor level_CJG =
      find_levels(encoding_, scales, inputs[0], inputs[1], options_.ends_learn);
  const Tensor scaled_CJG = level_CJG * scales.step;
  return {scales.floor.defined() ? scaled_CJG + scales.floor : scaled_CJG};
}

Tensors Quantizer::error(const Tensors& inputs_and_importance) const {
  const Tensor miss_CJG = forward(inputs_and_importance)[0] - inputs_and_importance[0];
  return {(miss_CJG * miss_CJG * inputs_and_importance.back()).sum(2, true)};
}

Tensor Quantizer::run(compile::Region& region, const Tensors& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    compile::mark_dynamic(inputs[i], 0);
    const bool is_per_weight = i < 2 || i > 6;
    if (options_.groups_vary && is_per_weight) compile::mark_dynamic(inputs[i], 2);
  }
  return region(*this, inputs)[0];
}

Tensor Quantizer::fake_quantize(const Rounding& rounding) {
  return rounding.ungroup(run(forward_, rounding.inputs()));
}

void Quantizer::search(Rounding& rounding, const Tensor& importance_EK) {
  search_by_weight(rounding,
                   rounding.group(importance_EK.unsqueeze(1).expand({-1, rounding.rows_, -1})));
}

void Quantizer::search_by_weight(Rounding& rounding, const Tensor& importance_CJG) {
  const at::NoGradGuard no_grad;
  const auto grid = integer_grid(encoding_);
  if (options_.uses_kernels && grid && kernels::can_search_ranges(rounding.weight_CJG_)) {
    kernels::search_ranges(*grid, rounding.weight_CJG_, importance_CJG, trial_factors(encoding_),
                           rounding.low_CJ1_, rounding.high_CJ1_);
  } else {
    search_in_region(rounding, importance_CJG);
  }
  rounding.let_ranges_grow();
}

void Quantizer::search_in_region(Rounding& rounding, const Tensor& importance_CJG) {
  Tensors inputs = rounding.inputs();
  inputs.push_back(importance_CJG);
  Tensor least_CJ1 = run(error_, inputs);
  const auto try_factors = [&](bool on_low, bool on_high) {
    const Tensor best_CJ1 = at::ones_like(least_CJ1);
    for (const float factor : trial_factors(encoding_)) {
      rounding.alpha_CJ1_.fill_(on_high ? factor : 1);
      rounding.beta_CJ1_.fill_(on_low ? factor : 1);
      const Tensor error_CJ1 = run(error_, inputs);
      best_CJ1.masked_fill_(error_CJ1 < least_CJ1, factor);
      least_CJ1 = at::fmin(least_CJ1, error_CJ1);
    }
    if (on_low) rounding.low_CJ1_.mul_(best_CJ1);
    if (on_high) rounding.high_CJ1_.mul_(best_CJ1);
  };
  try_factors(true, true);
  const Grid grid = encoding_.grid;
  if (grid == Grid::kAsymmetric || grid == Grid::kQ41 || grid == Grid::kQ4K) {
    try_factors(true, false);
    try_factors(false, true);
  }
  rounding.alpha_CJ1_.fill_(1);
  rounding.beta_CJ1_.fill_(1);
}

Tensor Quantizer::codes_of(const Rounding& rounding, const Scales& scales) const {
  const Tensor& weight_CJG = rounding.weight_CJG_;
  const auto grid = integer_grid(encoding_);
  if (!options_.uses_kernels || !grid || !weight_CJG.is_cpu()) {
    return codes_of_levels(encoding_, scales,
                           find_levels(encoding_, scales, weight_CJG, rounding.offset_CJG_, false));
  }
  const auto given_or = [&](const Tensor& x_CJ1, int64_t value) {
    return x_CJ1.defined() ? x_CJ1 : at::full_like(scales.step, value);
  };
  const bool is_signed = grid->zero == kernels::IntegerGrid::Zero::kMiddle;
  return kernels::find_codes(
      weight_CJG, rounding.offset_CJG_, scales.step, given_or(scales.floor, 0),
      given_or(scales.zero, is_signed ? 1 << (grid->bits - 1) : 0), grid->bits);
}

formats::QuantizedWeight Quantizer::quantize(const Rounding& rounding) const {
  const at::NoGradGuard no_grad;
  const Scales scales = scales_of(rounding.inputs());
  formats::QuantizedWeight stack = encode(rounding.encoding_, scales, codes_of(rounding, scales));
  stack.codes = rounding.ungroup(stack.codes);
  for (Tensor* part : {&stack.scales, &stack.zeros, &stack.outer_scales, &stack.outer_zeros}) {
    if (part->defined()) *part = part->reshape({rounding.matrices_, rounding.down_, -1});
  }
  if (encoding_.grid == Grid::kNvfp4)
    stack.outer_scales = stack.outer_scales.narrow(1, 0, 1).narrow(2, 0, 1).contiguous();
  return stack;
}

formats::QuantizedWeight Quantizer::round(const Tensor& weight_NK,
                                          const formats::Encoding& encoding, bool searches,
                                          const Tensor& largest_1) {
  const int64_t inputs = weight_NK.size(1);
  const auto round_rows = [&](const Tensor& rows_NK) {
    Rounding rounding(rows_NK.unsqueeze(0), encoding, largest_1);
    // Plain squared error clips large weights, and leaves a real model worse off than no search.
    if (searches) search_by_weight(rounding, rounding.weight_CJG_.abs());
    return quantize(rounding);
  };
  // Threads can share the kernels, but not a region.
  if (!options_.uses_kernels || !integer_grid(encoding) || !weight_NK.is_cpu() ||
      encoding.height(weight_NK.size(0)) > 1 || inputs > kernels::kLongestSearchedRun)
    return round_rows(weight_NK);

  // Each thread takes bands of rows whose float32 copies stay in its cache.
  constexpr int64_t kWeightsPerBand = 1 << 18;
  const int64_t threads = at::get_num_threads();
  const Tensors bands =
      weight_NK.chunk(at::divup(weight_NK.numel(), kWeightsPerBand * threads) * threads);
  std::vector<formats::QuantizedWeight> rounded(bands.size());
  at::parallel_for(0, std::ssize(bands), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) rounded[i] = round_rows(bands[i]);
  });
  return join_rows(rounded);
}

std::vector<compile::RegionReport> Quantizer::reports() const {
  return compile::joined({forward_.reports(), error_.reports()});
}

}  // namespace switchyard::quantize
