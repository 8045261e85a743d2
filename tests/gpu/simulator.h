// A GPU made of host memory, for machines without one. It runs our CUDA C++, thread by thread, and
// compiles it for sm_90 too if NVRTC is there. LibTorch's operators run on the CPU, but as on a
// card they refuse tensors of two devices, and new memory holds garbage. It has no streams.
#pragma once

#include "tests/gpu/host_device.h"

namespace switchyard::test {

// Before any backward pass. LibTorch serves one kind of accelerator, so a process that is to use a
// card leaves this out.
void install_simulated_gpu();
inline at::Device simulated_gpu() { return host_device(); }

}  // namespace switchyard::test
