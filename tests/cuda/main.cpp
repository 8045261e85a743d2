// switchyard_stand_in_tests, in which LibTorch's CUDA code runs over tests/cuda/stand_in/.
#include <ATen/Parallel.h>

#include "base/log.h"
#include "parallel/backends/device_fabric.h"
#include "tests/support.h"

// NOLINTNEXTLINE(bugprone-exception-escape): a failure may as well abort.
int main(int argc, char** argv) {
  using namespace switchyard;
  ::testing::InitGoogleMock(&argc, argv);
  test::use_test_caches();
  setenv("OMP_NUM_THREADS", "1", 1);  // The host has next to nothing to compute.
  at::set_num_threads(1);
  log::set_rank(test::world().rank());
  const int status = RUN_ALL_TESTS();
  std::fflush(stdout);
  // The other ranks may be waiting for one that has failed.
  if (status != 0 && test::world().size() > 1) test::world().abort(status);
  test::world().use_fabric(nullptr);  // The world outlives the parts of LibTorch that NCCL needs.
  return status;
}
