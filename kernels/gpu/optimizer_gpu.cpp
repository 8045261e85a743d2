#include "kernels/gpu/on_gpu.h"

namespace switchyard::kernels {
namespace {

static_assert(sizeof(simd::AdamWStep) == 8 * sizeof(float), "the kernel's Step repeats it");

constexpr const char* kOptimizerSource = R"cpp(
  struct Step {
    float decay, beta1, one_minus_beta1, beta2, one_minus_beta2, step_size, variance_unbias, eps;
  };

  KERNEL adamw(Step step, float* weight, const float* gradient, float* mean, float* variance,
               const float* gradient_scale, BFloat16* rounded, i64 count) {
    const float scale = *gradient_scale;
    if (scale != scale) return;
    const bool packs = aligned(weight, gradient, mean, variance, rounded);
    for_packs<float>(packs, count, thread_index(), thread_count(), [&](auto size, i64 at) {
      constexpr int W = decltype(size)::value;
      const auto raw = read<W>(gradient + at);
      auto w = read<W>(weight + at), m = read<W>(mean + at), v = read<W>(variance + at);
      for (int k = 0; k < W; ++k) {
        const float g = raw.at[k] * scale;
        m.at[k] = fmaf(m.at[k], step.beta1, g * step.one_minus_beta1);
        v.at[k] = fmaf(v.at[k], step.beta2, g * g * step.one_minus_beta2);
        const float spread = fmaf(sqrtf(v.at[k]), step.variance_unbias, step.eps);
        w.at[k] = fmaf(m.at[k] / spread, -step.step_size, w.at[k] * step.decay);
      }
      write<W>(weight + at, w);
      write<W>(mean + at, m);
      write<W>(variance + at, v);
      if (!rounded) return;
      Pack<BFloat16, W> narrow;
      for (int k = 0; k < W; ++k) store(narrow.at[k], w.at[k]);
      write<W>(rounded + at, narrow);
    });
  }

  KERNEL sum_squares(double* of_block, const float* x, i64 count) {
    double total = 0;
    for_packs<float>(aligned(x), count, thread_index(), thread_count(), [&](auto size, i64 at) {
      constexpr int W = decltype(size)::value;
      const auto values = read<W>(x + at);
      float sum = 0;
      for (int k = 0; k < W; ++k) sum = fmaf(values.at[k], values.at[k], sum);
      total += sum;
    });
    total = across<kThreads>(total, [](double a, double b) { return a + b; });
    if (threadIdx.x == 0) of_block[blockIdx.x] = total;
  }
)cpp";

}  // namespace

void on_gpu::adamw(const simd::AdamWStep& step, const Tensor& weight, const Tensor& gradient,
                   const Tensor& mean, const Tensor& variance, const Tensor& gradient_scale,
                   const Tensor& rounded) {
  static GpuKernel kernel("adamw", kOptimizerSource);
  kernel(weight, blocks_for_packs(weight), step, weight, gradient, mean, variance, gradient_scale,
         rounded, weight.numel());
}

Tensor on_gpu::sum_of_squares(const Tensor& x) {
  static GpuKernel kernel("sum_squares", kOptimizerSource);
  constexpr int64_t kMostBlocks = 2048;  // Enough to fill any card, and the same on all.
  const int64_t blocks = std::min(kMostBlocks, (blocks_for_packs(x) + 7) / 8);
  const Tensor sums = at::empty({blocks}, x.options().dtype(at::kDouble));
  kernel(x, blocks, sums, x, x.numel());
  return sums.sum();
}

}  // namespace switchyard::kernels
