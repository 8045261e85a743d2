#include "kernels/peak_flops.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <vector>

#include "base/log.h"
#include "kernels/cpu/simd.h"

namespace switchyard::kernels {
namespace {

// Each burst is far shorter than a time slice, so the median one has had a core to itself however
// busy the machine is. The best one might have run while the core's other hardware thread idled.
double measure_vector_units(c10::ScalarType /*dtype*/) {
  constexpr int kBursts = 400;
  constexpr int64_t kIterationsPerBurst = 20'000;
  std::atomic<double> total = 0;
  at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t, int64_t) {
    std::vector<double> rates(kBursts);
    for (double& rate : rates) {
      const log::Stopwatch watch;
      rate = simd::burn_flops(kIterationsPerBurst);
      rate /= watch.seconds();
    }
    std::ranges::nth_element(rates, rates.begin() + kBursts / 2);
    total += rates[kBursts / 2];
  });
  return total;
}

}  // namespace

double cpu_peak_flops(c10::ScalarType dtype) {
  static std::map<std::pair<c10::ScalarType, int>, double> measured;
  double& peak = measured[{dtype, at::get_num_threads()}];
  if (peak == 0) peak = measure_vector_units(dtype);
  return peak;
}

}  // namespace switchyard::kernels
