#include "launch/commands.h"

#include "base/error.h"
#include "launch/model_flags.h"
#include "quantize/autoround.h"
#include "trainer/device.h"
#include "trainer/memory.h"
#include "trainer/run.h"
#include "trainer/verify.h"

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
    options.add("model", model, "A Hugging Face folder or hub id.");
    options.add("output_dir", output_dir, "The folder that the files go into.");
    add_device(options, device);
    add_text_field(options, text_field);
    settings.declare(options);
    return options;
  }
};

trainer::Job read_job(const char* command, Arguments arguments, const parallel::World& world) {
  trainer::Job job;
  world.together([&] {
    require(!arguments.empty() && !arguments[0].starts_with("--"),
            "{0} needs a job first: switchyard {0} JOB.yaml [--section.key VALUE]...", command);
    job = trainer::read_job(arguments[0], arguments.subspan(1));
  });
  return job;
}

}  // namespace

void train(Arguments arguments, parallel::World& world) {
  trainer::run_job(read_job("train", arguments, world), world);
}

void verify(Arguments arguments, parallel::World& world) {
  trainer::verify_job(read_job("verify", arguments, world), world);
}

void quantize(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, trainer::quantization_advice("--"), [&] {
    const auto [name, output_dir, device_name, text_field, settings] =
        read_flags<QuantizeFlags>(arguments);
    const at::Device device = trainer::choose_device(device_name, "--device");
    const fs::path model = find_model(name, "--model");
    require(device.is_cpu() ||
                trainer::can_quantize_on(device, models::read_model_config(model, "--model")),
            "--model {} is too large to quantize on this GPU, at 10 bytes a parameter; use "
            "--device cpu",
            name);
    models::LoadedModel loaded(model, "--model", device);
    const models::ModelConfig& config = loaded.model.config();
    require(config.json.value("quantization_config", nlohmann::json()).is_null(),
            "--model {} is quantized already; start from the float model", name);
    require_writable_folder(output_dir, "--output_dir");
    std::error_code ignored;
    require(!fs::equivalent(model, output_dir, ignored),
            "--output_dir is the model's own folder; choose another");
    require(settings.overwrite || !models::holds_model(output_dir),
            "--output_dir {} holds another result; add --overwrite to replace it", output_dir);
    const quantize::Plan plan(settings, config.max_positions, "--",
                              trainer::choose_dtype("auto", device) == at::kBFloat16);
    quantize::check_plan(plan, config);
    const quantize::Calibration calibration(
        plan, read_dataset(loaded, settings.dataset, text_field, plan.seqlen));
    fmt::print("{}",
               quantize::summarize(quantize::run_autoround(loaded, calibration, plan, output_dir)));
  });
}

std::string train_options() { return trainer::Job().options().help(); }
std::string quantize_options() { return QuantizeFlags().options().help(); }

}  // namespace switchyard::launch
