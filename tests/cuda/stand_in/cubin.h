// What a cubin, which is an ELF file, says about its kernels.
#pragma once

#include "tests/cuda/stand_in/launches.h"

namespace switchyard::stand_in {

// Refuses anything but machine code for sm_90.
std::vector<Kernel> kernels_in_cubin(const void* image);

}  // namespace switchyard::stand_in
