#include "trainer/plan/plan.h"

#include "base/error.h"
#include "base/log.h"
#include "base/memory_limit.h"
#include "base/text.h"
#include "kernels/cpu/simd.h"
#include "kernels/gpu/cuda_driver.h"
#include "parallel/device.h"
#include "parallel/gpu_models.h"
#include "trainer/checkpoint/state.h"
#include "trainer/inputs.h"
#include "trainer/job/torchtitan_defaults.h"
#include "trainer/plan/estimate.h"

namespace switchyard::trainer {
namespace {

constexpr double kMebibyte = 0x1p20;
// Routing is uneven, and memory fragments.
constexpr double kUsableShare = 0.9;

// The shares of a data sheet's figures that a job sustains.
constexpr double kShareOfPeakFlops = 0.4;
constexpr double kShareOfLink = 2.0 / 3;

// Null for a job on CPUs.
const parallel::GpuModel* choose_gpu(const Job& job, const Cluster& cluster) {
  using enum parallel::DeviceChoice;
  const bool on_gpus = cluster.gpu || job.job.device == kCuda ||
                       (job.job.device == kAuto && kernels::why_no_cuda().empty());
  if (!on_gpus) return nullptr;
  const std::string name = cluster.gpu.value_or("h100");
  const parallel::GpuModel* gpu = parallel::find_gpu_model(name);
  // A near name, such as a100-40gb, would be given another GPU's memory.
  require(gpu != nullptr && gpu->name == lower_case(name),
          "--gpu {} is not known; choose the nearest of {}, and correct it with --memory-gib and "
          "--tflops",
          name, fmt::join(parallel::gpu_model_names(), ", "));
  return gpu;
}

void fill_in(Cluster& cluster, const parallel::GpuModel* gpu, at::ScalarType dtype) {
  cluster.ranks_per_node = std::min(*cluster.world_size, cluster.ranks_per_node);
  const auto ranks_here = static_cast<double>(cluster.ranks_per_node);
  cluster.memory_gib = cluster.memory_gib.value_or(
      gpu ? gpu->memory_gib : static_cast<double>(memory_limit()) / 0x1p30 / ranks_here);
  cluster.tflops =
      cluster.tflops.value_or(gpu ? kShareOfPeakFlops * gpu->peak_flops(dtype) / 1e12 : 0.05);
  cluster.node_link = cluster.node_link.value_or(gpu ? kShareOfLink * gpu->link_gbps : 4);
  cluster.network = cluster.network.value_or(gpu ? 40 : 1);
}

struct Planner {
  // No credit is taken for overlap.
  double seconds(const Arrangement& arrangement) const {
    double all = estimator.flops_per_step() * estimator.slowdown(arrangement) /
                 (1e12 * *cluster.tflops * static_cast<double>(*cluster.world_size));
    for (const auto& [kind, bytes, span] : estimator.traffic(arrangement))
      all += bytes / 1e9 / (span <= cluster.ranks_per_node ? *cluster.node_link : *cluster.network);
    return all;
  }

  bool fits(const Arrangement& arrangement) const {
    return estimator.memory(arrangement).total() <= kUsableShare * *cluster.memory_gib * 0x1p30;
  }

  // For one layout: each kind of checkpointing, with the largest pass that then fits.
  std::optional<std::pair<double, Arrangement>> fastest(const parallel::Degrees& layout) const {
    const int64_t share = job.training.global_batch_size / layout.data(*cluster.world_size);
    const int64_t unit = layout.microbatch_size(1);
    if (!rounds_have_room(job, layout, config)) return std::nullopt;
    std::optional<std::pair<double, Arrangement>> best;
    using Mode = CheckpointingSettings::Mode;
    for (const Mode mode : {Mode::kNone, Mode::kSelective, Mode::kFull}) {
      const int64_t most = std::max(job.training.local_batch_size.value_or(8), unit);
      for (int64_t size = std::min(share, most); size > 0; --size) {
        if (share % size != 0 || size % unit != 0) continue;
        const Arrangement candidate{layout, {.mode = mode}, size};
        if (!fits(candidate)) continue;
        if (const double time = seconds(candidate); !best || time < best->first)
          best = {time, candidate};
        break;
      }
    }
    return best;
  }

  void add_layouts(Json& plan) const {
    std::vector<std::pair<double, Arrangement>> found;
    for (const auto& layout :
         job.parallelism.alternatives(*cluster.world_size, extents_of(job, config))) {
      if (auto best = fastest(layout)) found.push_back(std::move(*best));
    }
    std::ranges::stable_sort(found, {}, [](const auto& each) { return each.first; });
    plan["layouts_that_fit"] = found.size();
    Json& list = plan["layouts"] = Json::array();
    for (int64_t i = 0; i < std::min(cluster.top, std::ssize(found)); ++i) {
      const Arrangement& each = found[i].second;
      std::string flags = each.layout.as_flags(job.parallelism);
      flags += fmt::format(
          "{}--activation_checkpoint.mode={} --training.global_batch_size={} "
          "--training.local_batch_size={}",
          flags.empty() ? "" : " ", each.checkpointing.mode_name(), job.training.global_batch_size,
          each.local_batch_size);
      if (each.checkpointing.mode == CheckpointingSettings::Mode::kSelective &&
          job.activation_checkpoint.selective_ac_option != "op")
        flags += " --activation_checkpoint.selective_ac_option=op";
      list.push_back(summary(each));
      list.back()["flags"] = flags;
    }
  }

  void add_host_memory(Json& plan, const Arrangement& arrangement) const {
    const int64_t pinned = estimator.pinned_bytes(arrangement);
    plan["pinned_mb"] = static_cast<double>(pinned) / kMebibyte;
    plan["ranks_per_node"] = cluster.ranks_per_node;
    plan["pinned_fits"] = nullptr;
    if (!cluster.host_memory_gib) return;
    plan["pinned_fits"] = HostCopy::has_room(
        pinned, std::llround(*cluster.host_memory_gib * 0x1p30) / cluster.ranks_per_node);
  }

  Json summary(const Arrangement& arrangement) const {
    const std::string layout = arrangement.layout.describe(*cluster.world_size);
    return {{"layout", layout.empty() ? "one rank" : layout},
            {"checkpointing", arrangement.checkpointing.mode_name()},
            {"microbatch_size", arrangement.microbatch_size()},
            {"peak_memory_mb", estimator.memory(arrangement).total() / kMebibyte},
            {"step_seconds", seconds(arrangement)}};
  }

  const Job& job;
  const models::ModelConfig& config;
  const Cluster& cluster;
  Estimator estimator;
};

std::string as_binary_size(double mebibytes) {
  return mebibytes < 1024 ? fmt::format("{:.0f} MiB", mebibytes)
                          : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

std::string headline(const Json& summary) {
  return fmt::format("{}; checkpointing {}; {} per pass", summary["layout"].get<std::string>(),
                     summary["checkpointing"].get<std::string>(),
                     summary["microbatch_size"].dump());
}

std::string size_table(const Json& sizes) {
  std::string text;
  for (const auto& [kind, size] : sizes.items()) {
    if (size > 0) text += fmt::format("  {:<12}{:>12}\n", kind, as_binary_size(size));
  }
  return text.empty() ? "  nothing\n" : text;
}

std::string describe_host_memory(const Json& plan) {
  const double pinned = plan["pinned_mb"];
  if (pinned == 0) return "";
  return fmt::format(
      "Host memory pinned for asynchronous saves: {} a rank, {} a machine{}\n\n",
      as_binary_size(pinned), as_binary_size(pinned * plan["ranks_per_node"].get<double>()),
      plan["pinned_fits"] == false ? ", which is too much, so training will wait for each save"
                                   : "");
}

}  // namespace

void Cluster::declare(Options& options) {
  options
      .add("world_size", world_size,
           "The number of ranks; if unset, the fewest that the layout needs.")
      .at_least(1)
      .at_most(1 << 20);
  options.add("gpu", gpu,
              "Plan for this GPU, whatever this machine has: h100, h200, b200, a100, l40s and "
              "others. If unset, a job that would run on GPUs is planned for h100.");
  options
      .add("memory_gib", memory_gib,
           "A rank's memory; if unset, the GPU's, or its share of this machine's.")
      .above(0);
  options
      .add("host_memory_gib", host_memory_gib,
           "The memory of a machine with GPUs, to check that asynchronous saves fit.")
      .above(0)
      .at_most(1 << 20);
  options.add("ranks_per_node", ranks_per_node, "The ranks that node_link joins.").at_least(1);
  options
      .add("tflops", tflops,
           "What a rank sustains; if unset, 40% of the GPU's peak, or 0.05 on CPUs.")
      .above(0);
  options
      .add("node_link", node_link,
           "GB/s that a rank sends within a machine; if unset, two thirds of the GPU's link, or 4 "
           "on CPUs.")
      .above(0);
  options.add("network", network, "GB/s that a rank sends to other machines; if unset, 40 or 1.")
      .above(0);
  options.add("top", top, "How many layouts to list.").at_least(0);
}

Json plan_job(const Job& given, Cluster cluster) {
  cluster.world_size = cluster.world_size.value_or(given.parallelism.fewest_ranks());
  const Job job = with_global_batch_size(given, *cluster.world_size);
  const parallel::GpuModel* gpu = choose_gpu(job, cluster);
  const bool on_gpus = gpu != nullptr;
  const at::ScalarType dtype = parallel::choose_dtype(
      job.training.mixed_precision_param, on_gpus || kernels::simd::has_bfloat16_instructions());
  fill_in(cluster, gpu, dtype);
  const models::ModelConfig config = describe_model_alone(job);
  check_layout(job, config, *cluster.world_size);
  const Planner planner{job,
                        config,
                        cluster,
                        {job, config, *cluster.world_size, on_gpus, dtype, cluster.ranks_per_node}};
  const Arrangement own{job.parallelism, job.activation_checkpoint,
                        choose_local_batch_size(job, job.parallelism, *cluster.world_size)};

  Json plan = planner.summary(own);
  const Footprint memory = planner.estimator.memory(own);
  plan["memory_mb"] = {{"weights", memory.weights},
                       {"gradients", memory.gradients},
                       {"optimizer", memory.optimizer},
                       {"in_transit", memory.in_transit},
                       {"activations", memory.activations},
                       {"temporary", memory.temporary},
                       {"nccl", memory.nccl},
                       {"program", memory.program}};
  for (Json& size : plan["memory_mb"]) size = size.get<double>() / kMebibyte;
  plan["memory_limit_mb"] = *cluster.memory_gib * 1024;
  plan["fits"] = planner.fits(own);
  planner.add_host_memory(plan, own);
  plan["parameters"] = config.num_parameters();
  plan["world_size"] = *cluster.world_size;
  plan["device"] = on_gpus ? "cuda" : "cpu";
  plan["dtype"] = c10::getDtypeNames(dtype).first;
  plan["flops_per_step"] = planner.estimator.flops_per_step();
  for (const Transfer& transfer : planner.estimator.traffic(own))
    plan["sent_mb"][transfer.kind] = transfer.bytes / kMebibyte;
  planner.add_layouts(plan);
  return plan;
}

std::string describe_plan(const Json& plan) {
  std::string text = fmt::format(
      "A prediction for {} parameters, in {} on {} {} rank{}\nLayout: {}\n"
      "A step: {:.3g} FLOPs, about {:.3g} s\n\nMemory of the largest rank: {} of a usable "
      "{}{}\n{}\n"
      "{}Sent by a rank in a step\n{}\n",
      log::with_commas(plan["parameters"]), plan["dtype"].get<std::string>(),
      log::with_commas(plan["world_size"]), plan["device"] == "cuda" ? "GPU" : "CPU",
      plan["world_size"] == 1 ? "" : "s", headline(plan), plan["flops_per_step"].get<double>(),
      plan["step_seconds"].get<double>(), as_binary_size(plan["peak_memory_mb"]),
      as_binary_size(kUsableShare * plan["memory_limit_mb"].get<double>()),
      plan["fits"] ? "" : ", which is too much", size_table(plan["memory_mb"]),
      describe_host_memory(plan), size_table(plan["sent_mb"]));
  if (plan["layouts"].empty())
    return plan["fits"] || plan["layouts_that_fit"] > 0
               ? text
               : text + "No layout of so few ranks fits.\n";
  text += "Layouts that fit, fastest first\n";
  for (const Json& each : plan["layouts"]) {
    text += fmt::format("  {:.3g} s, {}: {}\n      {}\n", each["step_seconds"].get<double>(),
                        as_binary_size(each["peak_memory_mb"]), headline(each),
                        each["flags"].get<std::string>());
  }
  return text;
}

}  // namespace switchyard::trainer
