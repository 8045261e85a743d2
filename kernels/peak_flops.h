#pragma once

#include <c10/core/ScalarType.h>

namespace switchyard::kernels {

// The floating-point operations per second that this process's threads can do on the CPU, in
// matmuls of this dtype. It is measured once for each dtype and number of threads.
double cpu_peak_flops(c10::ScalarType dtype);

}  // namespace switchyard::kernels
