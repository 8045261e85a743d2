#include "base/stop_signals.h"
#include "launch/commands/autoround_flags.h"
#include "launch/commands/model_flags.h"
#include "parallel/device.h"
#include "quantize/data_free.h"
#include "quantize/export/output.h"
#include "quantize/model_defaults.h"
#include "trainer/checkpoint/export.h"
#include "trainer/job/same_job.h"
#include "trainer/plan/memory_check.h"
#include "trainer/run.h"
#include "trainer/stop_quantizing.h"

namespace switchyard::launch {
namespace {

struct QuantizeFlags {
  std::string model;
  std::string output_dir;
  std::string device = "auto";
  data::CorpusSettings records{.purpose = data::Purpose::kCalibration};
  bool enable_torch_compile = false;
  quantize::Settings settings;

  Options options() {
    Options options;
    add_model_name(options, model, "A Hugging Face folder or hub id, or a training checkpoint.");
    options.add("output_dir", output_dir, "The folder that the files go into.");
    add_device_map(options, device);
    data::add_record_options(options, records.text_field, records.fields, records.on_bad_record);
    settings.declare(options);
    options.add("enable_torch_compile", enable_torch_compile, "Compile, as is the default.");
    return options;
  }
  quantize::Destination destination() const {
    return {output_dir, "--output_dir", settings.overwrite};
  }
};

// What not even --overwrite allows.
void check_output_folder(const fs::path& output, const fs::path& model) {
  require_writable_folder(output, "--output_dir");
  std::error_code ignored;
  require(!fs::equivalent(model, output, ignored),
          "{} is the model's own folder; choose another --output_dir", output.string());
  require(!trainer::holds_checkpoint(output), "{} holds a checkpoint; choose another --output_dir",
          output.string());
}

// All that is checked before any tuning.
struct Inputs {
  Inputs(const QuantizeFlags& flags, at::Device device)
      : folder(find_model(flags.model, "--model")),
        float_model(trainer::holds_checkpoint(folder)
                        ? trainer::open_checkpoint(folder, "--model")
                        : quantize::FloatModel::from_folder(folder, "--model")),
        plan(flags.settings, float_model.config.max_positions, "--",
             parallel::choose_dtype(parallel::kAutoDtype, device) == at::kBFloat16) {
    require_writable_folder(flags.output_dir, "--output_dir");
    for (const quantize::Output& output : quantize::Output::all_of(plan, flags.destination()))
      check_output_folder(output.destination.folder, folder);
    plan = quantize::fit_to_model(plan, flags.settings, float_model.config,
                                  float_model.tokenizer_files);
    layout = quantize::choose_layout(plan, float_model.config, float_model.tokenizer_files);
    float_model.layout = layout;
    if (flags.settings.dataset.empty()) {
      quantize::require_data_free(plan, layout);
      return;
    }
    warn_beyond_context(plan.seqlen, float_model.config, "--model");
    require(trainer::can_quantize_on(device, float_model.config),
            "a block of --model {} is too large to quantize on this GPU; use --device cpu",
            flags.model);
    calibration = std::make_unique<quantize::Calibration>(
        plan, data::Corpus(list_datasets(flags.settings.dataset),
                           float_model.tokenizer_files.vocabulary(float_model.config), plan.seqlen,
                           "--dataset", flags.records));
  }

  fs::path folder;
  quantize::FloatModel float_model;
  quantize::Plan plan;
  quantize::Layout layout;
  std::unique_ptr<quantize::Calibration> calibration;  // Null without a dataset.
};

// The first rank gets the report.
Json run_quantizer(const Inputs& inputs, const quantize::Destination& destination,
                   at::Device device, const parallel::World& world) {
  if (inputs.calibration) {
    return quantize::run_autoround([&] { return inputs.float_model; }, *inputs.calibration,
                                   inputs.plan, destination, device, world);
  }
  Json report;
  world.together([&] {
    if (world.rank() != 0) return;
    report = quantize::quantize_without_data(inputs.float_model, inputs.plan, inputs.layout,
                                             destination, device);
  });
  return report;
}

}  // namespace

void quantize(Arguments arguments, parallel::World& world) {
  QuantizeFlags flags;
  parallel::DeviceChoice wanted{};
  world.together([&] {
    flags = read_flags<QuantizeFlags>(arguments);
    wanted = device_of_map(flags.device);
    flags.records.output_folder = flags.output_dir;
    require(
        !flags.enable_torch_compile || !flags.settings.disable_torch_compile,
        "--enable_torch_compile and --disable_torch_compile contradict each other; leave one out");
  });
  trainer::use_threads(world.threads());
  const at::Device device = parallel::open_device(wanted, world, "--device");
  std::unique_ptr<Inputs> inputs;
  world.together([&] { inputs = std::make_unique<Inputs>(flags, device); });
  const uint64_t fingerprint = inputs->float_model.fingerprint;
  trainer::require_agreement(
      inputs->calibration ? quantize::describe(fingerprint, inputs->plan, *inputs->calibration)
                          : quantize::describe(fingerprint, inputs->plan),
      world);
  const StopSignals signals;
  const std::jthread watcher = trainer::stop_at_a_signal(world);
  trainer::with_memory_advice(trainer::quantization_advice("--"), [&] {
    const Json report = run_quantizer(*inputs, flags.destination(), device, world);
    if (world.rank() == 0) fmt::print("{}", quantize::summarize(report));
  });
}

std::string quantize_options() { return QuantizeFlags().options().help(); }

}  // namespace switchyard::launch
