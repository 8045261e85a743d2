// `switchyard plan`: what a job would need, and the layouts that fit.
#pragma once

#include "trainer/job/job.h"

namespace switchyard::trainer {

// What is unset is this machine's for a job on CPUs, and that of `gpu` for one on GPUs.
struct Cluster {
  std::optional<int64_t> world_size;  // If unset, the fewest that the layout needs.
  std::optional<std::string> gpu;     // If unset, an H100 for a job that would run on GPUs.
  std::optional<double> memory_gib;
  std::optional<double> host_memory_gib;
  int64_t ranks_per_node = 8;
  std::optional<double> tflops;
  std::optional<double> node_link;
  std::optional<double> network;
  int64_t top = 5;

  void declare(Options& options);
};

Json plan_job(const Job& given, Cluster cluster);
std::string describe_plan(const Json& plan);

}  // namespace switchyard::trainer
