// A LibTorch device in host memory. It has tensors and views, and its user brings the operators.
#pragma once

#include <ATen/core/stack.h>

#include <functional>

#include "kernels/gpu/gpu.h"

namespace switchyard::test {

// A process installs one, once. All three must outlive it.
void install_host_device(c10::Allocator& memory, c10::Allocator& pinned_memory, kernels::Gpu& gpu);
at::Device host_device();

// A CPU tensor over the same memory. This is not a synchronisation.
at::Tensor on_host(const at::Tensor& tensor);
// The value with each tensor in it changed, in lists too.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

// Runs an operator's CPU kernel on the device's tensors. Like CUDA, it refuses two devices.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// The same for a copy, which is the one operator that may go between devices.
void copy_on_host(const at::Tensor& from, const at::Tensor& to, bool non_blocking);

// How often the host would have waited for a real GPU.
int64_t host_syncs();

}  // namespace switchyard::test
