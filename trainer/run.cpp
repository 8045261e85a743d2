#include "trainer/run.h"

#include <ATen/Parallel.h>

#include "base/error.h"
#include "base/log.h"
#include "base/memory_limit.h"
#include "base/process.h"
#include "base/stderr.h"
#include "base/stop_signals.h"
#include "base/storage/mappings.h"
#include "kernels/allocator.h"
#include "kernels/cpu/simd.h"
#include "models/adapters/peft_folder.h"
#include "parallel/communicators.h"
#include "parallel/device.h"
#include "trainer/checkpoint/adapter_base.h"
#include "trainer/checkpoint/export.h"
#include "trainer/checkpoint/resume.h"
#include "trainer/checkpoint/saver.h"
#include "trainer/job/same_job.h"
#include "trainer/metrics/metrics.h"
#include "trainer/metrics/profiler.h"
#include "trainer/plan/memory_check.h"
#include "trainer/stop_quantizing.h"

namespace switchyard::trainer {
namespace {

// A corpus may have tens of thousands of files to ask about.
constexpr double kSecondsBetweenInputChecks = 10;

// Of all that a step calls, only flash attention's backward and some scatters need telling.
void make_gpus_deterministic() {
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

void introduce(const Inputs& inputs, int64_t steps_taken, const parallel::World& world) {
  const Job& job = inputs.job;
  const models::ModelConfig& config = inputs.config;
  const std::string experts =
      config.num_experts == 0
          ? "dense"
          : fmt::format("{} of {} experts per token", config.top_k, config.num_experts);
  log::info("model: {}{}, {} parameters, {} layers, {}, {}", config.family,
            config.custom_router.empty() ? "" : " with the router " + config.custom_router,
            log::with_commas(config.num_parameters()), config.num_layers, experts,
            !inputs.weights             ? "random weights"
            : job.model.upcycle.empty() ? "weights from " + job.model.path.value_or("")
                                        : "upcycled from " + job.model.path.value_or(""));
  if (job.training.objective != kDefaultObjective)
    log::info("objective: {}", job.training.objective);
  log::info("optimizer: {}", inputs.parameter_counts.describe());
  log::write_verbatim(inputs.describe_data(steps_taken));
  const std::string layout = job.parallelism.describe(world.size());
  const kernels::Gpu* gpu = kernels::find_gpu(inputs.device);
  const std::string device = gpu ? "device: " + gpu->info.name
                                 : fmt::format("threads per rank: {} ({})", at::get_num_threads(),
                                               kernels::simd::instruction_set());
  log::info("ranks: {}{}  {}  {}  checkpointing: {}  compile: {}", world.size(),
            layout.empty() ? "" : " (" + layout + ")", device,
            c10::getDtypeNames(inputs.compute_dtype).first, job.activation_checkpoint.mode_name(),
            job.compile.enable);
}

// Throws on every rank if any has been signalled. All work must be saved.
void stop_if_signalled(const parallel::World& world, int64_t step) {
  try {
    world.together([&] {
      if (StopSignals::received() == 0) return;
      throw JobError(
          fmt::format("saved step {} and stopped; the same command resumes. The signal was {}",
                      step, signal_name(StopSignals::received())),
          kSavedStatus);
    });
  } catch (const JobError& error) {
    // This rank's signal may still be on its way. It must then count as an echo, and not kill it.
    if (error.status() == kSavedStatus && StopSignals::received() == 0) std::raise(SIGTERM);
    throw;
  }
}

// Throws on every rank if any that `looks` finds so. Unlike together(), the vote has a time limit.
void stop_if_inputs_changed(const parallel::World& world, bool looks) {
  std::exception_ptr change;
  try {
    if (looks) require_unchanged_inputs();
  } catch (const InputError&) {
    change = std::current_exception();
  }
  const at::Tensor vote =
      at::scalar_tensor(change != nullptr, at::TensorOptions(at::kCPU).dtype(at::kLong));
  if (!world.all().all_sum(vote).item<bool>()) return;
  world.together([&] {
    if (change) std::rethrow_exception(change);
  });
}

void run_steps(Trainer& trainer, Saver& saver, const Inputs& inputs, const RunFolder* folder,
               parallel::World& world) {
  const Job& job = inputs.job;
  Metrics metrics(inputs, trainer.feed(), folder, world.all());
  Profiler profiler(inputs, world.rank());
  log::Stopwatch since_check;
  for (int64_t step = trainer.progress().step + 1; step <= job.training.steps; ++step) {
    const bool validates =
        inputs.validation && (step % job.validation.freq == 0 || step == job.training.steps);
    const log::Stopwatch watch;
    profiler.run_step(step, [&] { trainer.start_step(); });
    const auto [saves, stops, is_provisional] = saver.poll();
    // Asking a GPU for its numbers would leave it idle until the next step was queued.
    const bool waits = metrics.logs(step) || validates || saves || inputs.device.is_cpu();
    const StepStats stats = waits ? trainer.finish_step() : StepStats();
    metrics.count_step(step, watch.seconds());
    if (metrics.logs(step)) metrics.record_step(stats);
    world.set_timeout(job.comm.train_timeout_seconds);
    if (validates) metrics.record_validation(step, trainer.validate());
    if (saves || metrics.logs(step)) {
      const bool looks = saves || since_check.seconds() >= kSecondsBetweenInputChecks;
      if (looks) since_check = {};
      stop_if_inputs_changed(world, looks);
    }
    if (!saves) continue;
    world.together([&] { metrics.sync(); });
    saver.save(is_provisional);
    if (!stops) continue;
    saver.finish();
    stop_if_signalled(world, step);
  }
  if (folder != nullptr) fmt::print("{}", profiler.table());
}

void run_and_save_steps(Trainer& trainer, const Inputs& inputs, const RunFolder* folder,
                        const std::string& token, parallel::World& world) {
  Saver saver(inputs, trainer, world, token, memory_limit() / world.local_size());
  const parallel::SmCarveout carveout(
      inputs.device.is_cuda() && inputs.config.num_experts > 0
          ? parallel::sms_beside_experts(inputs.job.parallelism, world.size(), world.local_size())
          : 0);
  try {
    with_memory_advice(step_advice(inputs),
                       [&] { run_steps(trainer, saver, inputs, folder, world); });
  } catch (const JobError&) {
    saver.finish();  // What is being saved is from before the failure.
    throw;
  }
  if (folder != nullptr)
    write_json(folder->compile_report(), {{"regions", compile::to_json(trainer.reports())}});
  saver.finish();
}

// Publishes adapter/, and writes the merged weights into `staged`, a tensor at a time.
void save_adapter(Trainer& trainer, const Inputs& inputs, const RunFolder* folder,
                  const fs::path& staged, parallel::World& world) {
  const models::Adapter adapter = trainer.gather_adapter();
  world.together(require_unchanged_inputs);
  world.together([&] {
    if (folder == nullptr || !inputs.weights) return;
    StagedFolder own(folder->adapter(), "job.dump_folder");
    models::write_peft_folder(own.path(), adapter, inputs.job.lora, inputs.config,
                              base_name(inputs));
    inputs.tokenizer_files.write(own.path());
    folder->publish_adapter(own);
    log::info("saved {}", folder->adapter().string());
    write_weights([&](const auto& tensor) { return adapter.merged(tensor, *inputs.weights); },
                  inputs.config, inputs.carried, inputs.export_dtype, staged,
                  "set checkpoint.export_dtype to float32");
  });
}

void save_model(Trainer& trainer, const Inputs& inputs, RunFolder* folder, parallel::World& world) {
  world.set_timeout(inputs.job.comm.init_timeout_seconds);
  std::optional<StagedFolder> staged;
  world.together([&] {
    if (folder != nullptr) staged.emplace(folder->model(), "job.dump_folder");
  });
  const fs::path path = staged ? staged->path() : "";
  at::ScalarType dtype = inputs.export_dtype;
  if (inputs.job.lora.is_on()) {
    save_adapter(trainer, inputs, folder, path, world);
  } else {
    dtype = trainer.save(path / "model.safetensors");
  }
  world.together(require_unchanged_inputs);
  world.together([&] {
    if (folder == nullptr) return;
    inputs.tokenizer_files.write(staged->path());
    models::write_config_json(staged->path(), inputs.config, dtype, inputs.carried);
    if (!fs::exists(folder->compile_report()))  // This start took no step.
      write_json(folder->compile_report(), {{"regions", Json::array()}});
    folder->publish_model(*staged);
    log::info("saved {}", folder->model().string());
  });
}

// `folder` is null on all ranks but the first.
void train(const Inputs& inputs, RunFolder* folder, parallel::World& world) {
  const auto [token, checkpoint] = agree_on_start(inputs, folder, world);
  const std::unique_ptr<Trainer> trainer = start_trainer(
      inputs, world, folder ? &folder->start_point() : nullptr, /*fills_weights=*/!checkpoint);
  if (checkpoint) resume(*trainer, inputs, *checkpoint, folder, world);
  world.together([&] {
    if (folder != nullptr) folder->begin();
  });
  if (trainer->progress().step < inputs.job.training.steps)
    run_and_save_steps(*trainer, inputs, folder, token, world);
  save_model(*trainer, inputs, folder, world);
}

// From the files, as any other user of the model would get it.
void quantize_model(const Inputs& inputs, const Inputs::Quantization& quantization,
                    const RunFolder* folder, const parallel::World& world) {
  const fs::path root = inputs.job.job.dump_folder;
  const Json report = quantize::run_autoround(
      [&] { return quantize::FloatModel::from_folder(root / "model", "the trained model"); },
      quantization.calibration, quantization.plan,
      {root / "quantized", "job.dump_folder", inputs.job.quantize.overwrite}, quantization.device,
      world);
  world.together([&] {
    if (folder == nullptr) return;
    folder->finish_quantizing();
    fmt::print("{}", quantize::summarize(report));
  });
}

}  // namespace

void use_threads(int count) {
  if (!environment("OMP_NUM_THREADS")) at::set_num_threads(count);
}

std::unique_ptr<Inputs> open_inputs(const Job& job, parallel::World& world) {
  use_threads(world.threads());
  world.set_timeout(job.comm.init_timeout_seconds);
  require_agreement(settings_without_paths(job), world);
  if (job.debug.deterministic) make_gpus_deterministic();
  const at::Device device = parallel::open_device(job.job.device, world);
  std::unique_ptr<Inputs> inputs;

  world.together(
      [&] { inputs = std::make_unique<Inputs>(job, world.size(), world.local_size(), device); });
  require_agreement(contents(*inputs), world);
  settle_compute_dtype(*inputs, world);
  return inputs;
}

std::unique_ptr<Trainer> start_trainer(const Inputs& inputs, const parallel::World& world,
                                       const StartPoint* start_point, bool fills_weights) {
  const parallel::Mesh mesh(world, inputs.job.parallelism);
  std::unique_ptr<Trainer> trainer;
  with_memory_advice(state_advice(inputs), [&] {
    parallel::connect_peers(mesh, inputs.job.parallelism, inputs.parameter_counts.muon > 0,
                            inputs.device);
    world.together([&] { trainer = std::make_unique<Trainer>(inputs, mesh, fills_weights); });
  });
  kernels::release_cached_memory();  // What initialising left would fit nothing of a step.
  introduce(inputs, start_point ? start_point->step() : 0, world);
  return trainer;
}

void run_job(const Job& job, parallel::World& world) {
  const std::unique_ptr<Inputs> inputs = open_inputs(job, world);
  count_steps_from_start_point(*inputs, world);
  run_job(*inputs, world);
}

void run_job(const Inputs& inputs, parallel::World& world) {
  std::optional<StopSignals> signals;
  if (inputs.job.checkpoint.enable) signals.emplace();
  std::unique_ptr<RunFolder> folder;
  world.together([&] {
    if (world.rank() == 0) folder = std::make_unique<RunFolder>(inputs);
    if (folder && folder->is_trained()) folder->tidy();
  });
  // Only the first rank decides: the others may be on machines that do not see the folder.
  const at::Tensor trained = at::scalar_tensor(folder && folder->is_trained(), at::kLong);
  if (world.all().all_sum(trained).item<bool>()) {
    log::info("{} holds this run, finished", inputs.job.job.dump_folder);
  } else {
    train(inputs, folder.get(), world);
  }
  kernels::release_cached_memory();  // The training state is gone by now.
  if (!inputs.quantization) return;
  const std::jthread watcher = signals ? stop_at_a_signal(world) : std::jthread();
  const at::Tensor is_needed = at::zeros({}, at::kLong);
  world.together([&] { is_needed.fill_(folder && folder->needs_quantizing()); });
  if (!world.all().all_sum(is_needed).item<bool>()) return;
  with_memory_advice(quantization_advice("quantize."),
                     [&] { quantize_model(inputs, *inputs.quantization, folder.get(), world); });
}

void run_alone(const parallel::World& world, const std::string& memory_advice,
               const std::function<void()>& task) {
  world.together([&] {
    if (world.rank() != 0) return;
    use_threads(available_cores());
    with_memory_advice(memory_advice, task);
  });
}

}  // namespace switchyard::trainer
