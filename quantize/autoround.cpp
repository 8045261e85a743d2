#include "quantize/autoround.h"

#include <ATen/Parallel.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/process.h"
#include "kernels/gpu/gpu.h"
#include "models/family.h"
#include "parallel/comm/texts.h"
#include "quantize/budget.h"
#include "quantize/preflight.h"
#include "quantize/result.h"
#include "quantize/tuning/tuning.h"

namespace switchyard::quantize {
namespace {

// The first ranks that see the folder, as many as divide the batch. Empty for the others.
std::optional<parallel::Group> choose_ranks(const parallel::World& world, bool sees_folder,
                                            int64_t batch_size) {
  if (world.size() == 1) return parallel::Group();
  const Tensor sees_R = world.all().all_gather(at::full({1}, sees_folder, at::kLong));
  auto count = sees_R.sum().item<int64_t>();
  while (batch_size % count != 0) --count;
  if (count < world.size()) {
    log::info("{} of {} ranks quantize: they must share the folder, and divide the batch of {}",
              count, world.size(), batch_size);
  }
  const bool works = sees_folder && sees_R.slice(0, 0, world.rank()).sum().item<int64_t>() < count;
  const parallel::Group own = world.split(works ? 1 : 0);
  return works ? std::optional(count == 1 ? parallel::Group() : own) : std::nullopt;
}

// What the finished blocks depend on.
Json store_key(Json settings, const models::ModelConfig& config, uint64_t weights_hash) {
  settings["recipe"] = settings["model_iters"] > 0 ? Store::kWithState : "blocks";
  for (const char* key : {"model_iters", "routing_weight", "eval_nsamples", "eval_hash"})
    settings.erase(key);
  settings["config.json"] = fmt::format("{:016x}", hash_bytes(config.json.dump()));
  settings["model_hash"] = fmt::format("{:016x}", weights_hash);
  return settings;
}

void spend_budget(Steps& steps, const Task* task, const Plan& plan, Layout& layout,
                  const std::optional<FloatModel>& float_model, const parallel::World& world) {
  std::optional<Json> choices = steps.find("options");
  if (!choices) {
    choices = steps.run("options", [&] {
      return Outcome{.report = world.rank() == 0 ? choose_options(*task) : Json()};
    });
  }
  world.together([&] {
    if (!float_model) return;
    take_options(plan, *choices, layout);
    for (const FormatId& id : plan.all_formats())
      make_format(id, plan.prefix)->check(layout, float_model->tokenizer_files);
  });
}

}  // namespace

FloatModel FloatModel::from_folder(const fs::path& folder, std::string_view key) {
  models::ModelConfig config = models::read_model_config(folder, key);
  const nlohmann::json stored = config.json.value("quantization_config", nlohmann::json());
  const nlohmann::json method =
      stored.is_object() ? stored.value("quant_method", nlohmann::json()) : stored;
  // DeepSeek-V3, GPT-OSS and Kimi K2.5 are published in no other form.
  const bool is_published_packed = models::family_named(config.family).serving.is_published_packed;
  require(stored.is_null() || method == "fp8" || method == "mxfp4" ||
              (is_published_packed && method == "compressed-tensors"),
          "{} {} is quantized already; start from the float model", key, folder.string());
  const auto files = std::make_shared<models::WeightFiles>(folder, config);
  const auto read = [files](const FileTensor& tensor) { return files->read(tensor); };
  models::Carried carried(folder, config);
  return {std::move(config), models::TokenizerFiles(folder), read,
          files->dtype(),    files->fingerprint(),           std::move(carried)};
}

Json describe(uint64_t model_fingerprint, const Plan& plan) {
  Json settings = plan.to_json();
  settings["model_hash"] = fmt::format("{:016x}", model_fingerprint);
  return settings;
}

Json describe(uint64_t model_fingerprint, const Plan& plan, const Calibration& calibration) {
  Json settings = describe(model_fingerprint, plan);
  settings.update({{"model_iters", calibration.model_iters},
                   {"nsamples", calibration.nsamples},
                   {"batch_size", calibration.batch_size},
                   {"dataset_hash", fmt::format("{:016x}", calibration.tuning.fingerprint())},
                   {"eval_nsamples", calibration.measuring_windows.size()},
                   {"eval_hash", fmt::format("{:016x}", calibration.measuring.fingerprint())}});
  return settings;
}

Json run_autoround(const std::function<FloatModel()>& open, const Calibration& calibration,
                   const Plan& plan, const Destination& destination, at::Device device,
                   const parallel::World& world) {
  const log::Stopwatch watch;
  const fs::path unfinished = Store::within(destination.folder);
  std::optional<FolderLock> lock;
  bool was_interrupted = false;
  world.together([&] {
    if (world.rank() != 0) return;
    was_interrupted = fs::exists(unfinished);
    lock.emplace(unfinished, destination.key);
  });
  const std::string token = parallel::broadcast_text(world.all(), lock ? lock->token() : "");
  const auto ranks =
      choose_ranks(world, lock || FolderLock::is_on(unfinished, token), calibration.batch_size);
  if (ranks && !ranks->communicates() && !environment("OMP_NUM_THREADS"))
    at::set_num_threads(available_cores());

  std::optional<FloatModel> float_model;
  Layout layout;
  std::unique_ptr<Task> task;
  std::vector<PendingOutput> outputs;
  Json report = {{"seconds", 0}, {"kl", 0}};
  world.together([&] {
    if (!ranks) return;
    float_model = open();
    layout = float_model->layout
                 ? *float_model->layout
                 : choose_layout(plan, float_model->config, float_model->tokenizer_files);
    task = std::make_unique<Task>(
        Task{plan, layout, calibration, float_model->floats, device, *ranks});
    report["settings"] = describe(float_model->fingerprint, plan, calibration);
    if (!lock) return;
    require_one_layout(plan, layout, *float_model);
    outputs = claim_outputs(plan, destination, report["settings"], was_interrupted);
    require_memory_to_tune_model(*task, kernels::memory_per_rank(device, world.local_size()));
    const uint64_t weights_hash = check_weights(plan, layout, *float_model);
    Store::prepare(unfinished, store_key(report["settings"], float_model->config, weights_hash),
                   plan.prefix, destination.overwrites);
  });

  Steps steps(world, unfinished, task.get());
  const auto is_unwritten = [](const PendingOutput& each) { return !each.report; };
  if (steps.from_first_rank(std::ranges::any_of(outputs, is_unwritten)) != 0) {
    if (plan.budget) spend_budget(steps, task.get(), plan, layout, float_model, world);
    if (task) warn_of_layout(plan, layout);
    report.update(tune_in_steps(steps, task.get(), calibration, plan));
    report["seconds"] = watch.seconds();
  }
  world.together([&] {
    if (!lock || !float_model) return;
    for (auto& [output, own_report] : outputs) {
      if (!own_report)
        own_report = publish_best(*task, *float_model, steps.store(), output, report);
      log::info("saved {} in {}: {} bytes, with a KL of {:.3g}", output.destination.folder.string(),
                log::as_clock(watch.seconds()), log::with_commas(own_report->at("file_bytes")),
                own_report->at("kl").get<double>());
    }
    report = outputs[0].report.value_or(report);
    lock->adopt_folder();  // It then goes with the lock, once it is empty.
    Store::clear(unfinished);
    lock.reset();
  });
  return report;
}

}  // namespace switchyard::quantize
