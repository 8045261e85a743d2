#include "trainer/plan/memory_check.h"

#include "base/error.h"
#include "base/log.h"
#include "kernels/gpu/gpu.h"
#include "parallel/backends/device_fabric.h"
#include "trainer/plan/estimate.h"

namespace switchyard::trainer {
namespace {

// A save in the background `copies` all but the gradients.
double state_bytes(const Inputs& inputs, bool copies) {
  const OptimizerSettings::ParameterCounts& counts = inputs.parameter_counts;
  return 4 * static_cast<double>(counts.saved() * (copies ? 2 : 1) + counts.muon + counts.adamw) +
         static_cast<double>(counts.base) *
             static_cast<double>(at::elementSize(inputs.compute_dtype));
}

}  // namespace

// A system would grant the memory, and kill the process once it was used.
void check_memory(const Inputs& inputs, int64_t ranks, int64_t ranks_here) {
  const SavingSettings& saving = inputs.job.checkpoint;
  const bool copies = saving.enable && saving.is_async() && inputs.device.is_cpu();
  const int64_t parameters = inputs.config.num_parameters();
  const int64_t ranks_per_copy = ranks / inputs.job.parallelism.replicate;
  const double needed = state_bytes(inputs, copies) / static_cast<double>(ranks_per_copy);
  const kernels::Gpu* gpu = kernels::find_gpu(inputs.device);
  const int64_t present = kernels::memory_per_rank(inputs.device, ranks_here);
  require(needed <= static_cast<double>(present),
          "training this model of {} parameters takes {:.1f} GiB per rank, but the {} has {:.1f} "
          "for each; {}",
          log::with_commas(parameters), needed / 0x1p30, gpu ? gpu->info.name : "machine",
          static_cast<double>(present) / 0x1p30, state_advice(inputs));

  const Job& job = inputs.job;
  const double peak =
      Estimator(job, inputs.config, ranks, gpu != nullptr, inputs.compute_dtype, ranks_here)
          .memory({job.parallelism, job.activation_checkpoint, inputs.local_batch_size})
          .total();
  if (peak <= static_cast<double>(present)) return;
  log::warn(
      "a step will probably not fit: it takes about {:.1f} GiB per rank, of {:.1f}. `switchyard "
      "plan` lists the layouts that do; or {}",
      peak / 0x1p30, static_cast<double>(present) / 0x1p30, step_advice(inputs));
}

// A block's floats, offsets and rounded weights, their best so far, and two gradients.
bool can_quantize_on(at::Device device, const models::ModelConfig& config) {
  constexpr int64_t kBytesPerParameter = 6 * sizeof(float);
  const kernels::Gpu* gpu = kernels::find_gpu(device);
  return gpu == nullptr || kBytesPerParameter * (config.num_parameters() / config.num_layers) <
                               gpu->info.memory_bytes / 10 * 9;
}

std::string state_advice(const Inputs& inputs) {
  const bool copies = inputs.job.checkpoint.is_async() && inputs.device.is_cpu();
  return fmt::format("{}{}shard the model over more ranks, or shrink model.config",
                     copies ? "set checkpoint.async_mode to disabled, " : "",
                     inputs.job.parallelism.replicate > 1
                         ? "lower parallelism.data_parallel_replicate_degree, "
                         : "");
}

std::string step_advice(const Inputs& inputs) {
  const Job& job = inputs.job;
  const parallel::Degrees& layout = job.parallelism;
  std::vector<std::string> remedies;
  const auto offer = [&](bool helps, std::string remedy) {
    if (helps) remedies.push_back(std::move(remedy));
  };
  offer(inputs.microbatch_size > 1,
        fmt::format("lower {} from {} at training.global_batch_size = {}",
                    layout.pipeline > 1 ? "parallelism.pipeline_parallel_microbatch_size"
                                        : "training.local_batch_size",
                    inputs.microbatch_size, job.training.global_batch_size));
  offer(job.activation_checkpoint.mode != CheckpointingSettings::Mode::kFull,
        "set activation_checkpoint.mode to full");
  offer(layout.pipeline > 1 && layout.pipeline_schedule != parallel::Degrees::Schedule::k1F1B,
        "set parallelism.pipeline_parallel_schedule to 1F1B");
  offer(!layout.reshards(), "set parallelism.fsdp_reshard_after_forward to always");
  offer(layout.expert > 1,
        job.moe.max_rows_per_round ? "lower moe.max_rows_per_round" : "set moe.max_rows_per_round");
  offer(!inputs.device.is_cpu() && inputs.compute_dtype == at::kFloat,
        "set training.mixed_precision_param to bfloat16");
  remedies.emplace_back("split sequences with parallelism.context_parallel_degree");
  return fmt::format("{}, {}", fmt::join(remedies, ", "), state_advice(inputs));
}

std::string quantization_advice(const std::string& prefix) {
  return fmt::format("lower {0}batch_size, {0}nsamples or {0}seqlen, or quantize with --device cpu",
                     prefix);
}

void with_memory_advice(const std::string& advice, const std::function<void()>& task) {
  try {
    task();
  } catch (const c10::Error& error) {
    std::string cause = parallel::cause_of(error);
    const bool is_an_allocators = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
    if (!is_an_allocators && cause.find("out of memory") == std::string::npos) throw;
    // CUDA's allocator goes on for a paragraph after the sizes.
    cause.resize(std::min({cause.size(), cause.find(". Including"), cause.find(". Of the")}));
    throw std::runtime_error(fmt::format("{}. To fit: {}", cause, advice));
  }
}

}  // namespace switchyard::trainer
