#include "kernels/peak_flops.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <vector>

#include "base/log.h"
#include "base/process.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_dtypes.h"

namespace switchyard::kernels {
namespace {

// Each burst is far shorter than a time slice, so the median one has had a core to itself however
// busy the machine is. The best one might have run while the core's other hardware thread idled.
double measure_vector_units(c10::ScalarType dtype) {
  constexpr int kBursts = 400;
  constexpr int64_t kIterationsPerBurst = 20'000;
  std::atomic<double> total = 0;
  at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t, int64_t) {
    std::vector<double> rates(kBursts);
    for (double& rate : rates) {
      const log::Stopwatch watch;
      rate = simd::burn_flops(kIterationsPerBurst, dtype == at::kBFloat16);
      rate /= watch.seconds();
    }
    std::ranges::nth_element(rates, rates.begin() + kBursts / 2);
    total += rates[kBursts / 2];
  });
  // Threads beyond the cores only take turns.
  return total * std::min(1.0, static_cast<double>(available_cores()) / at::get_num_threads());
}

// Only LibTorch reaches the matrix units, so their peak is taken from its best large matmul.
double measure_matrix_units() {
  constexpr int64_t kSize = 2048;
  const at::Tensor x = at::ones({kSize, kSize}, at::kBFloat16);
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const log::Stopwatch watch;
    at::mm(x, x);
    best = std::max(best, 2.0 * kSize * kSize * kSize / watch.seconds());
  }
  return best;
}

}  // namespace

double cpu_peak_flops(c10::ScalarType dtype) {
  static std::map<std::pair<c10::ScalarType, int>, double> measured;
  double& peak = measured[{dtype, at::get_num_threads()}];
  if (peak != 0) return peak;
  peak = measure_vector_units(dtype);
  if (dtype == at::kBFloat16 && has_matrix_units()) peak = std::max(peak, measure_matrix_units());
  return peak;
}

}  // namespace switchyard::kernels
