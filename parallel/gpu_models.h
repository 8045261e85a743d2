// What the makers' data sheets say of the common GPUs.
#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

namespace switchyard::parallel {

struct GpuModel {
  std::string_view name;
  double bfloat16_tflops;  // Without sparsity.
  double float32_tflops;   // Without TF32.
  double memory_gib;       // What CUDA can use, rounded down. An A100 is taken to have 80 GB.
  double link_gbps;        // GB/s each way, over NVLink if all GPUs of a machine share it, or PCIe.

  double peak_flops(c10::ScalarType dtype) const {
    return 1e12 * (dtype == c10::kFloat ? float32_tflops : bfloat16_tflops);
  }
};

// By one of gpu_model_names(), or by the driver's name: "NVIDIA H100 80GB HBM3". Null if unknown.
const GpuModel* find_gpu_model(const std::string& name);
std::vector<std::string_view> gpu_model_names();

}  // namespace switchyard::parallel
