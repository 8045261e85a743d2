#include "base/stop_signals.h"
#include "launch/model_flags.h"
#include "quantize/autoround.h"
#include "quantize/store.h"
#include "trainer/agreement.h"
#include "trainer/device.h"
#include "trainer/export.h"
#include "trainer/memory.h"
#include "trainer/run.h"
#include "trainer/stop_quantizing.h"

namespace switchyard::launch {
namespace {

struct QuantizeFlags {
  std::string model;
  std::string output_dir;
  std::string device = "auto";
  std::string text_field = "text";
  quantize::Settings settings;

  Options options() {
    Options options;
    options.add("model", model, "A Hugging Face folder or hub id, or a training checkpoint.");
    options.add("output_dir", output_dir, "The folder that the files go into.");
    add_device(options, device);
    add_text_field(options, text_field);
    settings.declare(options);
    return options;
  }
};

quantize::Subject open_subject(const QuantizeFlags& flags) {
  const fs::path folder = find_model(flags.model, "--model");
  require_writable_folder(flags.output_dir, "--output_dir");
  std::error_code ignored;
  require(!fs::equivalent(folder, flags.output_dir, ignored),
          "--output_dir is the model's own folder; choose another");
  require(!trainer::holds_checkpoint(flags.output_dir),
          "--output_dir {} holds a checkpoint; choose another", flags.output_dir);
  // A kill may have come while the files were being moved in, before the last of them.
  const fs::path output = flags.output_dir;
  const bool is_unfinished = fs::exists(quantize::Store::within(output), ignored) &&
                             !fs::exists(output / "config.json", ignored) &&
                             !fs::exists(output / "model.gguf", ignored);
  require(flags.settings.overwrite || is_unfinished || !models::holds_model(output),
          "--output_dir {} holds another result; add --overwrite to replace it", flags.output_dir);
  return trainer::holds_checkpoint(folder) ? trainer::open_checkpoint(folder, "--model")
                                           : quantize::Subject::from_folder(folder, "--model");
}

// All that is checked before any tuning.
struct Inputs {
  Inputs(const QuantizeFlags& flags, at::Device device)
      : subject(open_subject(flags)),
        plan(flags.settings, subject.config.max_positions, "--",
             trainer::choose_dtype("auto", device) == at::kBFloat16) {
    require(trainer::can_quantize_on(device, subject.config),
            "a block of --model {} is too large to quantize on this GPU; use --device cpu",
            flags.model);
    subject.layout = quantize::choose_layout(plan, subject.config, subject.companions);
    require(!flags.settings.dataset.empty(),
            "--dataset is missing; give some text to calibrate on and to measure the result with");
    calibration = std::make_unique<quantize::Calibration>(
        plan, data::Corpus(flags.settings.dataset, subject.companions.vocabulary(subject.config),
                           plan.seqlen, "--dataset", {.text_field = flags.text_field}));
  }

  quantize::Subject subject;
  quantize::Plan plan;
  std::unique_ptr<quantize::Calibration> calibration;
};

}  // namespace

void quantize(Arguments arguments, parallel::World& world) {
  QuantizeFlags flags;
  world.together([&] { flags = read_flags<QuantizeFlags>(arguments); });
  trainer::use_threads(world.threads());
  const at::Device device = trainer::open_device(flags.device, world, "--device");
  std::unique_ptr<Inputs> inputs;
  world.together([&] { inputs = std::make_unique<Inputs>(flags, device); });
  trainer::require_agreement(
      quantize::describe(inputs->subject.fingerprint, inputs->plan, *inputs->calibration), world);
  const StopSignals signals;
  const std::jthread watcher = trainer::stop_at_a_signal(world);
  trainer::advising(trainer::quantization_advice("--"), [&] {
    const Json report = quantize::run_autoround(
        [&] { return inputs->subject; }, *inputs->calibration, inputs->plan,
        {flags.output_dir, "--output_dir", flags.settings.overwrite}, device, world);
    if (world.rank() == 0) fmt::print("{}", quantize::summarize(report));
  });
}

std::string quantize_options() { return QuantizeFlags().options().help(); }

}  // namespace switchyard::launch
