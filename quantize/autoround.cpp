#include "quantize/autoround.h"

#include <ATen/Parallel.h>

#include "base/disk.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/process.h"
#include "base/staged_folder.h"
#include "kernels/gpu.h"
#include "parallel/texts.h"
#include "quantize/block_tuner.h"
#include "quantize/budget.h"
#include "quantize/measure.h"
#include "quantize/model_tuner.h"
#include "quantize/steps.h"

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
Json store_key(Json settings, const models::ModelConfig& config) {
  settings["recipe"] = settings["model_iters"] > 0 ? Store::kWithState : "blocks";
  for (const char* key : {"model_iters", "routing_weight", "eval_nsamples", "eval_hash"})
    settings.erase(key);
  settings["config.json"] = fmt::format("{:016x}", hash_bytes(config.json.dump()));
  return settings;
}

// It reads the whole model, so that nothing is found only after hours.
void require_storable_weights(const Task& task, const Subject& subject) {
  const std::unique_ptr<Format> format = find_format(task.plan.format, task.plan.prefix);
  const Rounded model{task.layout, subject.companions, subject.dtype};
  for (const FileTensor& tensor : task.layout.tensors) {
    const auto [lowest, highest] = subject.floats(tensor).to(at::kFloat).aminmax();
    const Tensor largest = at::maximum(-lowest, highest);
    require(largest.isfinite().item<bool>(), "the model's {} holds a NaN or an infinity",
            tensor.name);
    const at::ScalarType type = format->stored_type(model, tensor);
    require(largest.to(type).isfinite().item<bool>(),
            "{}format {} stores {} as {}, which cannot hold {}", task.plan.prefix, task.plan.format,
            tensor.name, c10::getDtypeNames(type).first, largest.item<double>());
  }
}

void announce_block(const Json& report, int64_t layer, int64_t layers, double seconds_left) {
  log::info("block: {}/{}  rtn_loss: {:.3e}  tuned_loss: {:.3e}  left: {}", layer + 1, layers,
            report.value("rtn_loss", 0.0), report.value("loss", 0.0), log::as_clock(seconds_left));
  std::vector<int64_t> unreached;
  for (int64_t e = 0; const Json& count : report["tokens_per_expert"]) {
    if (count == 0) unreached.push_back(e);
    ++e;
  }
  if (!unreached.empty()) {
    log::warn("in layer {}, no calibration token reaches {}", layer,
              log::numbered("expert", unreached));
  }
  if (const auto lacking = report.value("short_experts", std::vector<int64_t>());
      !lacking.empty()) {
    log::warn("in layer {}, {} fell short of {} tokens, even with borrowed ones", layer,
              log::numbered("expert", lacking), report["min_expert_tokens"].dump());
  }
}

void tune_parts(Steps& steps, const Task* task, Json& report,
                std::vector<compile::RegionReport>& regions) {
  std::optional<BlockTuner> tuner;
  if (task != nullptr) tuner.emplace(*task);
  const int64_t layers = steps.from_first_rank(task ? task->layout.config.num_layers : 0);
  const bool has_head =
      steps.from_first_rank(task && task->layout.schemes.contains("lm_head.weight")) != 0;
  std::vector<Json> reports;
  const auto name_of = [](int64_t part) { return fmt::format("part-{}", part - kEmbeddingPart); };
  const int64_t end = layers + (has_head ? 1 : 0);
  int64_t next = kEmbeddingPart;
  for (; next < end; ++next) {
    std::optional<Json> earlier = steps.find(name_of(next));
    if (!earlier) break;
    reports.push_back(std::move(*earlier));
  }
  if (next > 0) log::info("resuming after block {}/{}", std::min(next, layers), layers);
  for (int64_t part = kEmbeddingPart; tuner && part < next && next < end; ++part)
    tuner->pass(part, steps.rounded(), steps.store().input_ranges(task->layout));

  const log::Stopwatch watch;
  for (int64_t part = next; part < end; ++part) {
    reports.push_back(steps.run(name_of(part), [&] { return tuner->tune(part); }));
    if (!tuner || part == kEmbeddingPart || part == layers) continue;
    // An iteration on the whole model costs about a third more than one on each block.
    const auto model_iters = static_cast<double>(task->calibration.model_iters * layers);
    const double blocks_left = static_cast<double>(layers - 1 - part) +
                               1.3 * model_iters / static_cast<double>(task->plan.iters + 20);
    const auto blocks_done = static_cast<double>(part + 1 - std::max<int64_t>(next, 0));
    announce_block(reports.back(), part, layers, watch.seconds() / blocks_done * blocks_left);
  }
  report["blocks"] = std::vector(reports.begin() + 1, reports.begin() + 1 + layers);
  if (has_head) report["head"] = reports.back();
  if (tuner) regions = tuner->reports();
}

Json tune_whole_model(Steps& steps, const Task* task, const Calibration& data, const Plan& plan,
                      double memory, std::vector<compile::RegionReport>& regions) {
  // It steps on whatever is not measured on.
  const std::string name = fmt::format("model-{}-{}-{}", data.model_iters,
                                       data.measuring_windows.size(), plan.routing_weight);
  if (const auto earlier = steps.find(name)) return *earlier;
  const double needed = task != nullptr ? bytes_to_tune_model(*task) : 0;
  if (steps.from_first_rank(needed > 0.8 * memory) != 0) {
    log::warn(
        "tuning the whole model would take {:.1f} GiB on each rank, of {:.1f}, so it is left out; "
        "more ranks would share out the experts",
        needed / 0x1p30, memory / 0x1p30);
    return {{"iters", 0}, {"kept", false}};
  }
  const Json report = steps.run(name, [&] {
    return tune_model(*task, std::bind_front(&Store::tensor, &steps.store()),
                      steps.store().input_ranges(task->layout), regions);
  });
  if (task != nullptr) {
    log::info("whole model: kl {:.3e} before, {:.3e} after{}", report.value("kl_before", 0.0),
              report.value("kl", 0.0), report["kept"] ? "" : "; keeping the blocks' own tuning");
  }
  return report;
}

// How many matrices have each scheme, and their average bits with the scales.
void describe_schemes(const Layout& layout, Json& report) {
  std::map<std::string, int64_t> counts;
  std::map<std::string, std::string> exceptions;
  double bits = 0;
  double weights = 0;
  for (const FileTensor& tensor : layout.tensors) {
    const MaybeScheme scheme = scheme_of(layout, tensor);
    if (!scheme) continue;
    ++counts[scheme->name()];
    if (scheme != layout.usual) exceptions[tensor.name] = scheme->name();
    const auto size = static_cast<double>(tensor.sizes[0] * tensor.sizes[1]);
    bits += size * bits_per_weight(scheme, tensor, true);
    weights += size;
  }
  report["bits_per_weight"] = weights > 0 ? bits / weights : 16;
  report["schemes"] = counts;
  report["exceptions"] = exceptions;
}

// Writes the files, checks them, and measures what they hold. `report` gains the figures.
void publish(const Task& task, const Subject& subject, const Steps& steps, const fs::path& folder,
             const log::Stopwatch& watch, Json& report) {
  const std::unique_ptr<Format> format = find_format(task.plan.format, task.plan.prefix);
  const Rounded model{
      task.layout, subject.companions, subject.dtype, subject.floats,
      [&](const FileTensor& tensor) { return steps.store().quantized(task.layout, tensor); }};
  StagedFolder staged(folder, "output folder");
  const fs::path last = format->write(model, staged.path());
  report["seconds"] = watch.seconds();
  {
    const WeightReader read_back = format->read_back(task.layout, staged.path());
    verify(*format, model, read_back);
    report.update(measure(task, read_back, steps.store().input_ranges(task.layout)));
  }
  report["kl"] = report["tuned"]["kl"];
  describe_schemes(task.layout, report);
  write_json(staged.path() / "quantize.json", report);
  std::vector<fs::path> outdated = models::model_files(folder);
  outdated.insert(outdated.begin(), "config.json");
  staged.publish_over(last, outdated);
  log::info("saved {} in {}", folder.string(), log::as_clock(watch.seconds()));
}

}  // namespace

Subject Subject::from_folder(const fs::path& folder, std::string_view key) {
  models::ModelConfig config = models::read_model_config(folder, key);
  const nlohmann::json stored = config.json.value("quantization_config", nlohmann::json());
  const nlohmann::json method =
      stored.is_object() ? stored.value("quant_method", nlohmann::json()) : stored;
  // DeepSeek-V3 and GPT-OSS are published in no other form.
  require(stored.is_null() || method == "fp8" || method == "mxfp4",
          "{} {} is quantized already; start from the float model", key, folder.string());
  const auto files = std::make_shared<models::WeightFiles>(folder, config);
  const auto read = [files](const FileTensor& tensor) { return files->read(tensor); };
  return {std::move(config), models::Companions(folder), read, files->dtype(),
          files->fingerprint()};
}

Json describe(uint64_t model_fingerprint, const Plan& plan, const Calibration& calibration) {
  Json settings = plan.to_json();
  settings.update({{"model_hash", fmt::format("{:016x}", model_fingerprint)},
                   {"model_iters", calibration.model_iters},
                   {"nsamples", calibration.tuning_windows.size()},
                   {"batch_size", calibration.batch_size},
                   {"dataset_hash", fmt::format("{:016x}", calibration.tuning.fingerprint())},
                   {"eval_nsamples", calibration.measuring_windows.size()},
                   {"eval_hash", fmt::format("{:016x}", calibration.measuring.fingerprint())}});
  return settings;
}

Json run_autoround(const std::function<Subject()>& open, const Calibration& calibration,
                   const Plan& plan, const Destination& destination, at::Device device,
                   const parallel::World& world) {
  const log::Stopwatch watch;
  const fs::path unfinished = Store::within(destination.folder);
  std::optional<FolderLock> lock;
  world.together([&] {
    if (world.rank() == 0) lock.emplace(unfinished, destination.key);
  });
  const std::string token = parallel::broadcast_text(world.all(), lock ? lock->token() : "");
  const auto ranks =
      choose_ranks(world, lock || FolderLock::is_on(unfinished, token), calibration.batch_size);
  if (ranks && !ranks->communicates() && !environment("OMP_NUM_THREADS"))
    at::set_num_threads(available_cores());

  std::optional<Subject> subject;
  Layout layout;
  std::unique_ptr<Task> task;
  Json report = {{"seconds", 0}, {"kl", 0}};
  world.together([&] {
    if (!ranks) return;
    subject = open();
    layout = subject->layout ? *subject->layout
                             : choose_layout(plan, subject->config, subject->companions);
    task = std::make_unique<Task>(Task{plan, layout, calibration, subject->floats, device, *ranks});
    report["settings"] = describe(subject->fingerprint, plan, calibration);
    if (!lock) return;
    require_storable_weights(*task, *subject);
    Store::prepare(unfinished, store_key(report["settings"], subject->config), plan.prefix,
                   destination.overwrites);
    remove_partials(destination.folder);
  });

  Steps steps(world, unfinished, task.get());
  if (plan.budget) {
    std::optional<Json> choices = steps.find("options");
    if (!choices)
      choices = steps.run("options",
                          [&] { return Outcome{.report = lock ? choose_options(*task) : Json()}; });
    world.together([&] {
      if (!subject) return;
      take_options(plan, *choices, layout);
      find_format(plan.format, plan.prefix)->check(layout, subject->companions);
    });
  }
  if (task) warn_of_layout(plan, layout);
  log::info("quantizing to {}, as {}: {} iterations per block on {} sequences of {} tokens",
            plan.budget ? fmt::format("{} bits on average", plan.budget->bits) : plan.scheme.name(),
            plan.format, plan.iters, calibration.tuning_windows.size(), plan.seqlen);

  std::vector<compile::RegionReport> regions;
  tune_parts(steps, task.get(), report, regions);
  const auto memory = static_cast<double>(kernels::memory_per_rank(device, world.local_size()));
  if (calibration.model_iters > 0 && steps.from_first_rank(!layout.schemes.empty()) != 0)
    report["model"] = tune_whole_model(steps, task.get(), calibration, plan, memory, regions);
  report["regions"] = compile::to_json(regions);
  world.together([&] {
    if (!lock || !subject) return;
    publish(*task, *subject, steps, destination.folder, watch, report);
    lock.reset();
    fs::remove_all(unfinished);
  });
  return report;
}

std::string summarize(const Json& report) {
  std::string table =
      fmt::format("{:<26}{:>12}{:>12}\n",
                  fmt::format("{} held-out tokens", log::with_commas(report["float"]["tokens"])),
                  "perplexity", "KL");
  const auto row = [&](const std::string& label, const Json& score) {
    table += fmt::format("{:<26}{:>12.4f}{:>12.6f}\n", label, score.value("perplexity", 0.0),
                         score.value("kl", 0.0));
  };
  row("float", report["float"]);
  row("round-to-nearest", report["rtn"]);
  row(fmt::format("result, at {:.3g} bits", report.value("bits_per_weight", 0.0)), report["tuned"]);
  return table;
}

}  // namespace switchyard::quantize
