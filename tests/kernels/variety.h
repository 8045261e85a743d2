// The conditions under which a CPU kernel must give its reference's result.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <hwy/targets.h>

namespace switchyard::test {

// Each gets the same random inputs.
inline void with_every_instruction_set(const std::function<void()>& check) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    at::manual_seed(0);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

// The same, and then with numbers of threads that share work out unevenly.
inline void on_every_processor(const std::function<void()>& check) {
  with_every_instruction_set(check);
  const int usual = at::get_num_threads();
  for (const int threads : {2, 3, 5}) {
    at::set_num_threads(threads);
    at::manual_seed(0);
    check();
  }
  at::set_num_threads(usual);
}

// A document starts at each position with this chance, and the first row is left whole.
inline at::Tensor random_positions(int64_t rows, int64_t length, double chance) {
  const at::Tensor index_BS = at::arange(length).expand({rows, length});
  const at::Tensor starts_BS =
      (at::rand({rows, length}) < chance) & (at::arange(rows) > 0).unsqueeze(1);
  return index_BS - std::get<0>((index_BS * starts_BS).cummax(1));
}

// What a kernel leaves unwritten then shows up as NaN.
inline void poison_free_memory() {
  for (const int64_t size : {64, 512, 2048, 1 << 22}) at::full({size}, NAN);
}

}  // namespace switchyard::test
