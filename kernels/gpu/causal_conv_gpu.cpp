#include "kernels/gpu/on_gpu.h"
#include "kernels/recurrent/causal_conv.h"

namespace switchyard::kernels {
namespace {

static_assert(kMostConvTaps == 8, "the kernels' source has the same limit");

// Neighbouring threads take neighbouring channels.
constexpr const char* kConvSource = R"cpp(
  constexpr int kMostTaps = 8;

  // `x` and `w` point to one channel of the token and of the last tap.
  INLINE float sum_taps(const Stored* x, i64 stride, const float* w, i64 channels, i64 seen) {
    float sum = 0;
    for (i64 back = 0; back <= seen; ++back) sum += w[-back * channels] * load(x[-back * stride]);
    return sum;
  }

  KERNEL convolve(Stored* y, const Stored* x, const float* w, const i64* seen, i64 stride, i64 taps,
                  i64 channels, i64 tokens) {
    const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
    const i64 t = index / channels, c = index % channels;
    if (t >= tokens) return;
    const float sum =
        sum_taps(x + t * stride + c, stride, w + (taps - 1) * channels + c, channels, seen[t]);
    store(y[index], sum / (1 + expf(-sum)));
  }

  // A thread walks one channel of one run backwards, with the later tokens' gradients in registers.
  KERNEL differentiate(Stored* dx, float* dw, const Stored* dy, const Stored* x, const float* w,
                       const i64* seen, i64 stride, i64 taps, i64 channels, i64 tokens, i64 run) {
    const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
    const i64 first = index / channels * run, c = index % channels;
    if (first >= tokens) return;
    const float* last_tap = w + (taps - 1) * channels + c;
    const i64 beyond = first + run + taps - 1;
    float later[kMostTaps] = {}, sums[kMostTaps] = {};
    for (i64 t = (beyond < tokens ? beyond : tokens) - 1; t >= first; --t) {
      const float sum = sum_taps(x + t * stride + c, stride, last_tap, channels, seen[t]);
      const float share = 1 / (1 + expf(-sum));
      for (int back = kMostTaps - 1; back > 0; --back) later[back] = later[back - 1];
      later[0] = load(dy[t * channels + c]) * share * (1 + sum * (1 - share));
      if (t >= first + run) continue;
      const float value = load(x[t * stride + c]);
      float gradient = 0;
      for (int back = 0; back < kMostTaps; ++back) {
        if (back >= taps || t + back >= tokens || seen[t + back] < back) continue;
        gradient += last_tap[-back * channels] * later[back];
        sums[back] += value * later[back];
      }
      store(dx[t * channels + c], gradient);
    }
    for (int back = 0; back < kMostTaps; ++back) {
      if (back < taps) dw[(first / run * taps + taps - 1 - back) * channels + c] = sums[back];
    }
  }
)cpp";

int64_t blocks_for_threads(int64_t count) { return (count + kBlockThreads - 1) / kBlockThreads; }

}  // namespace

void on_gpu::convolve(const Tensor& y, const Tensor& x_TC, const Tensor& w_KC,
                      const Tensor& seen_T) {
  static GpuKernel kernel("convolve", kConvSource);
  kernel(y, blocks_for_threads(y.numel()), y, x_TC, w_KC, seen_T, x_TC.stride(0), w_KC.size(0),
         w_KC.size(1), x_TC.size(0));
}

void on_gpu::differentiate_convolution(const Tensor& dx, const Tensor& dw_NKC, const Tensor& dy,
                                       const Tensor& x_TC, const Tensor& w_KC, const Tensor& seen_T,
                                       int64_t run) {
  static GpuKernel kernel("differentiate", kConvSource);
  kernel(dx, blocks_for_threads(dw_NKC.size(0) * w_KC.size(1)), dx, dw_NKC, dy, x_TC, w_KC, seen_T,
         x_TC.stride(0), w_KC.size(0), w_KC.size(1), x_TC.size(0), run);
}

}  // namespace switchyard::kernels
