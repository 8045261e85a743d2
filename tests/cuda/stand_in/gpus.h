// The GPUs' properties, and which of them each thread is using.
#pragma once

#include <cuda_runtime_api.h>

namespace switchyard::stand_in {

cudaDeviceProp properties_of(int gpu);
int attribute_of(int gpu, int attribute);  // The runtime and the driver number them alike.

// A thread has no context until the runtime needs one for it, or it asks the driver for one.
inline constexpr int kNoContext = -1;
int context_of_thread();
void open_gpu(int gpu);
bool is_open(int gpu);
void enter_context(int gpu);

// The GPU that this thread's calls go to. The runtime opens the first if there is no context, where
// the driver refuses.
int runtime_gpu();
int driver_gpu();

}  // namespace switchyard::stand_in
