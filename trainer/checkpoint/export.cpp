#include "trainer/checkpoint/export.h"

#include <c10/util/accumulate.h>

#include "base/hash.h"
#include "base/log.h"
#include "base/storage/mappings.h"
#include "base/storage/staged_folder.h"
#include "base/text.h"
#include "models/hf/folder.h"
#include "models/hf/weight_writer.h"
#include "trainer/checkpoint/adapter_base.h"
#include "trainer/checkpoint/checkpoint_directory.h"
#include "trainer/checkpoint/state.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;
using models::FileTensor;

constexpr Named<at::ScalarType> kDtypeFlags[] = {{"auto", parallel::kAutoDtype},
                                                 {"float32", at::kFloat},
                                                 {"bfloat16", at::kBFloat16},
                                                 {"float16", at::kHalf},
                                                 {"fp32", at::kFloat},
                                                 {"bf16", at::kBFloat16},
                                                 {"fp16", at::kHalf}};

// As transformers spells it.
double parse_size(const std::string& text) {
  const std::map<std::string, double> units = {{"", 1},        {"kb", 1e3},     {"mb", 1e6},
                                               {"gb", 1e9},    {"kib", 0x1p10}, {"mib", 0x1p20},
                                               {"gib", 0x1p30}};
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  std::string unit = lower_case(end);
  std::erase(unit, ' ');
  require(number > 0 && units.contains(unit),
          "--max_shard_size must be a size such as 5GB or 200MiB, not {}", text);
  return number * units.at(unit);
}

constexpr const char* kWiderFlag = "use --dtype float32";

Tensor read_tensor(CheckpointReader& checkpoint, const FileTensor& tensor) {
  Slice wanted = Slice::whole(kWeights + tensor.parameter, tensor.slot->whole_sizes());
  checkpoint.require_tensor(wanted);
  wanted.count = c10::multiply_integers(tensor.sizes);
  wanted.begin = tensor.expert.value_or(0) * wanted.count;
  Tensor values = at::empty(tensor.sizes, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  checkpoint.read(wanted, values.mutable_data_ptr<float>());
  return values;
}

Tensor fitting(Tensor values, const FileTensor& tensor, at::ScalarType dtype, const char* remedy) {
  const at::ScalarType saved = models::saved_type(tensor, dtype);
  const auto [lowest, highest] = values.aminmax();
  require(at::maximum(-lowest, highest).to(saved).isfinite().item<bool>(),
          "{} has weights that {} cannot hold; {}", tensor.name, c10::getDtypeNames(saved).first,
          remedy);
  return values;
}

// The checkpoint's model, with any adapter merged into its base.
WeightSource weights_of(const std::shared_ptr<CheckpointReader>& checkpoint,
                        const models::ModelConfig& config, const std::string& base_path) {
  const models::LoraConfig lora = recorded_lora(checkpoint->manifest());
  if (!lora.is_on())
    return [checkpoint](const FileTensor& tensor) { return read_tensor(*checkpoint, tensor); };
  const auto shapes = models::build_model(config);
  models::add_lora(*shapes, lora);
  std::map<std::string, Tensor> trained;
  for (const FileTensor& tensor : models::file_tensors(*shapes)) {
    if (!models::is_of_base(*tensor.slot)) trained[tensor.name] = read_tensor(*checkpoint, tensor);
  }
  return [adapter = models::Adapter::of_trained(trained, lora.scale()),
          base = open_base(*checkpoint, config, base_path)](const FileTensor& tensor) {
    return adapter.merged(tensor, base);
  };
}

// The job's checkpoint.export_dtype, which a checkpoint keeps in its config.
at::ScalarType export_type(const models::ModelConfig& config) {
  const nlohmann::json name = config.json.value("dtype", nlohmann::json());
  if (!name.is_string() || name == "auto") return at::kFloat;
  return value_named(name.get<std::string>(), kDtypeFlags).value_or(at::kFloat);
}

// A prediction layer that the job trained goes on as any other that a folder has.
models::Carried carried_by(const std::shared_ptr<CheckpointReader>& checkpoint,
                           const models::ModelConfig& config, at::ScalarType dtype) {
  auto carried = models::Carried::from_checkpoint(checkpoint->folder(), config);
  if (checkpoint->holds(fmt::format("{}{}", kWeights, models::PredictionLayer::kProjection))) {
    carried.add_prediction_layer(config, dtype, [checkpoint, dtype](const FileTensor& tensor) {
      return fitting(read_tensor(*checkpoint, tensor), tensor, dtype, kWiderFlag);
    });
  }
  return carried;
}

void warn_of_lost_bias(const CheckpointReader& checkpoint) {
  if (!checkpoint.holds(kExpertBias)) return;
  log::warn(
      "this family's folders have no place for the expert bias, so the model will route without "
      "it");
}

void write_model(const fs::path& folder, const ExportSettings& settings, double shard_bytes,
                 StagedFolder& staged) {
  const fs::path output = settings.output_dir;
  const auto checkpoint = std::make_shared<CheckpointReader>(folder);
  checkpoint->check_files();
  const models::ModelConfig config =
      models::parse_model_config(models::read_config_json(folder, "export"));
  const at::ScalarType dtype =
      settings.dtype == parallel::kAutoDtype ? export_type(config) : settings.dtype;
  warn_of_lost_bias(*checkpoint);

  const models::Carried carried = carried_by(checkpoint, config, dtype);
  write_weights(weights_of(checkpoint, config, settings.base), config, carried, dtype,
                staged.path(), kWiderFlag, shard_bytes);
  models::TokenizerFiles(folder).write(staged.path());
  models::write_config_json(staged.path(), config, dtype, carried);
  if (settings.overwrite) {
    staged.publish_over("config.json", models::model_files(output));
  } else {
    staged.publish("config.json");
  }
  log::info("saved step {} as {}", checkpoint->manifest().progress.step, output.string());
}

}  // namespace

void write_weights(const WeightSource& source, const models::ModelConfig& config,
                   const models::Carried& carried, at::ScalarType dtype, const fs::path& folder,
                   const char* remedy, double shard_bytes) {
  const auto shapes = models::build_model(config);
  models::WeightWriter writer(*shapes, folder / "model.safetensors", dtype, shard_bytes, carried);
  for (const FileTensor& tensor : models::file_tensors(*shapes)) {
    writer.write(tensor, fitting(source(tensor), tensor, dtype, remedy));
    release_mapped_pages();
  }
  writer.finish();
}

Options ExportSettings::options() {
  Options options;
  options.add("output_dir", output_dir, "The folder that the files go into.");
  options.add("dtype", dtype, kDtypeFlags,
              "The type of the weights; auto is the job's checkpoint.export_dtype.");
  options.add("max_shard_size", max_shard_size, "The size at which another file is begun.");
  options.add("base", base,
              "For a checkpoint of adapters, where model.path is now, if it has moved.");
  options.add("overwrite", overwrite, "Replace a model that is in output_dir.");
  return options;
}

bool holds_checkpoint(const fs::path& folder) {
  std::error_code ignored;
  return (fs::exists(folder / Manifest::kName, ignored) &&
          fs::exists(folder / "rank-00000.safetensors", ignored)) ||
         (!models::holds_model(folder) &&
          fs::is_directory(CheckpointDirectory(folder).root(), ignored));
}

quantize::FloatModel open_checkpoint(const fs::path& source, const char* key) {
  const fs::path folder = find_checkpoint(source, key);
  const auto checkpoint = std::make_shared<CheckpointReader>(folder);
  checkpoint->check_files();
  warn_of_lost_bias(*checkpoint);
  models::ModelConfig config = models::read_model_config(folder, key);
  const at::ScalarType dtype = export_type(config);
  const auto read = [source = weights_of(checkpoint, config, "")](const FileTensor& tensor) {
    return fitting(source(tensor), tensor, at::kFloat, "name an earlier checkpoint");
  };
  models::Carried carried = carried_by(checkpoint, config, dtype);
  // The manifest has a checksum of every weight.
  return {std::move(config),
          models::TokenizerFiles(folder),
          read,
          dtype,
          hash_bytes(MappedFile(folder / Manifest::kName).bytes()),
          std::move(carried)};
}

void export_checkpoint(const fs::path& source, const ExportSettings& settings) {
  const fs::path output = settings.output_dir;
  const double shard_bytes = parse_size(settings.max_shard_size);
  require_writable_folder(output, "--output_dir");
  require(!fs::exists(output / Manifest::kName), "--output_dir {} is a checkpoint; choose another",
          output.string());
  StagedFolder staged(output, "--output_dir");
  require(settings.overwrite || !models::holds_model(output),
          "--output_dir {} holds another result; add --overwrite to replace it", output.string());

  const fs::path folder = find_checkpoint(source, "export");
  try {
    write_model(folder, settings, shard_bytes, staged);
  } catch (const Damaged& error) {
    if (folder == source) throw;
    reject("the newest checkpoint of {} is damaged: {}; name an earlier checkpoint/step-N",
           source.string(), error.what());
  }
}

}  // namespace switchyard::trainer
