#include "trainer/run_folder.h"

#include "base/error.h"
#include "base/log.h"

namespace switchyard::trainer {
namespace {

constexpr int kRecordVersion = 1;

// What decides the trained weights. Layout, compilation, logging and the like do not.
nlohmann::json identity(const Inputs& inputs) {
  const Json all = inputs.job.values();
  nlohmann::json kept;
  for (const char* section : {"training", "optimizer", "lr_scheduler", "debug"})
    kept[section] = all[section];
  kept["training"].erase("local_batch_size");
  kept["training"].erase("mixed_precision_param");
  kept["moe"] = {{"aux_loss_coeff", all["moe"]["aux_loss_coeff"]}};
  kept["checkpoint"] = {{"export_dtype", c10::getDtypeNames(inputs.export_dtype).first}};
  kept["model"] = {{"config", inputs.config.json}, {"path", nullptr}};
  if (inputs.weights)
    kept["model"]["path"] = fmt::format("weights with hash {:016x}", inputs.weights->fingerprint());
  kept["data"] = {{"shuffle", inputs.job.data.shuffle},
                  {"train", fmt::format("{} tokens with hash {:016x}", inputs.train.num_tokens(),
                                        inputs.train.fingerprint())}};
  return kept;
}

// "optimizer.lr was 0.001 and is 0.002", for the first key of `now` that differs; empty if none.
std::string difference(const nlohmann::json& before, const nlohmann::json& now,
                       const std::string& key) {
  if (!before.is_object() || !now.is_object()) {
    return before == now ? "" : fmt::format("{} was {} and is {}", key, before.dump(), now.dump());
  }
  for (const auto& [name, value] : now.items()) {
    std::string found = difference(before.value(name, nlohmann::json()), value,
                                   key.empty() ? name : fmt::format("{}.{}", key, name));
    if (!found.empty()) return found;
  }
  return "";
}

}  // namespace

RunFolder::RunFolder(const Inputs& inputs)
    : inputs_(inputs),
      root_(inputs.job.job.dump_folder),
      trained_(fs::exists(model() / "config.json")) {
  require_writable_folder(root_, "job.dump_folder");
  if (models::holds_model(model())) require_same_job();
  if (!fs::exists(record())) require_no_foreign_files();
  std::optional<models::WeightFiles> weights;
  try {
    if (trained_) weights.emplace(model(), inputs.config);
  } catch (const InputError& error) {
    reject("{}; remove {} to train it again", error.what(), model().string());
  }
  if (!trained_) require_writable_folder(model(), "job.dump_folder's model/");
  if (!inputs.quantization) return;
  require_writable_folder(quantized(), "job.dump_folder's quantized/");
  if (inputs.job.quantize.overwrite || !models::holds_model(quantized())) return;
  quantized_ = weights && holds_this_quantization(weights->fingerprint());
  require(quantized_, "{} holds another result; set quantize.overwrite to replace it",
          quantized().string());
}

void RunFolder::require_same_job() const {
  require(fs::exists(record()), "{} holds a model already; choose another job.dump_folder",
          root_.string());
  const nlohmann::json saved = read_json_object(record());
  require(saved.value("version", nlohmann::json()) == kRecordVersion,
          "{} was written by another version; choose another job.dump_folder", record().string());
  const std::string change =
      difference(saved.value("job", nlohmann::json()), identity(inputs_), "");
  require(change.empty(),
          "{} holds a finished run of another job: {}; choose another job.dump_folder",
          root_.string(), change);
}

void RunFolder::require_no_foreign_files() const {
  for (const fs::path& file : {job_file(), metrics(), validation(), compile_report()}) {
    require(!fs::exists(file),
            "{} is not from a run of switchyard, and this one would replace it; choose another "
            "job.dump_folder",
            file.string());
  }
}

bool RunFolder::holds_this_quantization(uint64_t model_fingerprint) const {
  const fs::path report = quantized() / "quantize.json";
  return inputs_.quantization && fs::exists(report) && fs::exists(quantized() / "config.json") &&
         read_json_object(report).value("settings", nlohmann::json()) ==
             nlohmann::json(quantize::describe(model_fingerprint, inputs_.quantization->plan,
                                               inputs_.quantization->calibration));
}

void RunFolder::begin() const {
  if (fs::exists(metrics()))
    log::info("{} holds an unfinished run; starting it again", root_.string());
  fs::create_directories(root_);
  for (const fs::path& stale : {metrics(), validation(), compile_report()}) fs::remove(stale);
  write_json(record(), {{"version", kRecordVersion}, {"job", identity(inputs_)}});
  write_job();
}

void RunFolder::write_job() const { write_file(job_file(), to_yaml(inputs_.job.values())); }

}  // namespace switchyard::trainer
