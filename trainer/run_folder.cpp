#include "trainer/run_folder.h"

#include "base/error.h"
#include "base/log.h"
#include "trainer/agreement.h"

namespace switchyard::trainer {
namespace {

constexpr int kRecordVersion = 1;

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
  if (const auto change =
          find_difference(saved.value("job", nlohmann::json()), identity(inputs_))) {
    reject(
        "{} holds a finished run of another job: {} was {} and is {}; choose another "
        "job.dump_folder",
        root_.string(), change->key, change->first, change->second);
  }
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
