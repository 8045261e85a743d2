#include "trainer/checkpoint/run_folder.h"

#include <set>

#include "base/log.h"
#include "base/storage/disk.h"
#include "base/storage/places.h"
#include "models/adapters/peft_folder.h"
#include "quantize/step_store.h"
#include "trainer/job/job_changes.h"
#include "trainer/metrics/step_log.h"

namespace switchyard::trainer {
namespace {

constexpr int kRecordVersion = 1;
constexpr const char* kKey = "job.dump_folder";

fs::path checked_root(const Job& job) {
  check_allowed_changes(job);
  require_writable_folder(job.job.dump_folder, kKey);
  return job.job.dump_folder;
}

// Of two files of a model's folder. Their configs may differ in the type of the weights.
bool says_the_same(const fs::path& file, const fs::path& other) {
  if (!fs::exists(other)) return false;
  const MappedFile first(file);
  const MappedFile second(other);
  if (file.filename() != "config.json") return first.bytes() == second.bytes();
  const auto without_type = [](const MappedFile& config) {
    auto json = nlohmann::json::parse(config.bytes(), nullptr, /*allow_exceptions=*/false);
    if (!json.is_object()) return nlohmann::json();
    for (const char* key : {"dtype", "torch_dtype"}) json.erase(key);
    return json;
  };
  return without_type(first) == without_type(second);
}

// Whether a job file has comments or a layout that a run would not have given it.
bool is_edited(const fs::path& job_file) {
  try {
    return to_yaml(read_yaml(job_file).to_json()) != MappedFile(job_file).bytes();
  } catch (const InputError&) {
    return true;
  }
}

}  // namespace

RunFolder::RunFolder(const Inputs& inputs)
    : inputs_(inputs), root_(checked_root(inputs.job)), lock_(root_, kKey), checkpoints_(root_) {
  for (const fs::path& result : {model(), adapter(), quantized()})
    StagedFolder::discard_unfinished(result);
  read_record();
  const bool has_model = models::holds_model(model());
  const bool has_checkpoints = !checkpoints_.steps().empty();
  require(!has_model || !record_.is_null(), "{} holds a model already; choose another {}",
          root_.string(), kKey);
  if (record_.is_null() && !has_checkpoints) require_no_foreign_files();
  if (fs::exists(adapter() / models::kPeftWeights) &&
      (inputs.job.lora.is_on() || record_.contains("lora"))) {
    // With a model or a checkpoint, the checks below compare the jobs.
    require(
        record_.contains("lora") && (has_model || has_checkpoints ||
                                     (find_changes(record_, inputs, recorded_batches_).empty() &&
                                      changes_of_length_or_type().empty())),
        "{} holds an adapter already; choose another {}", root_.string(), kKey);
  }
  if (inputs.job.lora.is_on()) require_writable_folder(adapter(), "job.dump_folder's adapter/");
  if (inputs.quantization) require_writable_folder(quantized(), "job.dump_folder's quantized/");

  const bool finished = is_finished();
  if (finished || (has_model && !has_checkpoints)) require_same_job();
  if (finished) {
    model_fingerprint();
    needs_quantizing();
    return;
  }
  start_point_.emplace(inputs);
  require(
      !has_model || start_point_->is_rollback() || recorded_steps() <= inputs.job.training.steps,
      "{} is from step {}, beyond training.steps = {}; raise that, or set checkpoint.load_step",
      model().string(), recorded_steps(), inputs.job.training.steps);
  require(!inputs.quantization || has_checkpoints || inputs.job.quantize.overwrite ||
              !models::holds_model(quantized()),
          "{} holds another result; set quantize.overwrite to replace it", quantized().string());
  require_writable_folder(model(), "job.dump_folder's model/");
  if (inputs.job.checkpoint.enable)
    require_writable_folder(checkpoints_.root(), "job.dump_folder's checkpoint/");
}

nlohmann::json RunFolder::peek(const Inputs& inputs) {
  const fs::path root = inputs.job.job.dump_folder;
  try {
    const CheckpointDirectory checkpoints(root);
    for (auto steps = checkpoints.steps(); !steps.empty(); steps.pop_back()) {
      try {
        return CheckpointReader(checkpoints.path(steps.back())).manifest().job;
      } catch (const Damaged&) {  // NOLINT(bugprone-empty-catch): an earlier one will do.
      }
    }
    if (models::holds_model(root / "model"))
      return read_json_object(root / kRecordFile).value("job", nlohmann::json());
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): see the declaration.
  }
  return {};
}

void RunFolder::read_record() {
  if (!fs::exists(record_file())) return;
  const nlohmann::json saved = read_json_object(record_file());
  record_ = saved.value("job", nlohmann::json());
  require(saved.value("version", nlohmann::json()) == kRecordVersion && record_.is_object() &&
              recorded_value(record_, "training.steps").is_number_integer(),
          "{} was written by another version; choose another {}", record_file().string(), kKey);
  const nlohmann::json batches = saved.value("batches", nlohmann::json());
  recorded_batches_ = batches.is_number_integer() ? batches.get<int64_t>() : recorded_steps();
}

void RunFolder::write_record() {
  record_ = recorded_job(inputs_);
  recorded_batches_ = final_batches();
  write_json(record_file(),
             {{"version", kRecordVersion}, {"job", record_}, {"batches", recorded_batches_}});
}

void RunFolder::write_job() const {
  Json values = inputs_.job.values();
  // Steps would not say that a branch reads other data from its start.
  if (inputs_.epochs && inputs_.job.checkpoint.initial_load_path) {
    values["training"].erase("steps");
    values["training"]["epochs"] = *inputs_.epochs;
  }
  if (fs::exists(job_file()) && is_edited(job_file()))
    log::info("{} is now {}", job_file().string(), move_aside(job_file(), replaced()).string());
  write_file(job_file(), to_yaml(values));
}

int64_t RunFolder::recorded_steps() const { return recorded_value(record_, "training.steps"); }

// Where this job's last step will leave the data cursor.
int64_t RunFolder::final_batches() const {
  int64_t passed = start_point_->batches();
  int64_t end = passed + inputs_.job.training.steps - start_point_->step();
  for (const auto& [first, last] : inputs_.job.checkpoint.skipped()) {
    const int64_t begin = std::max(first, passed + 1);
    if (begin > std::min(last, end)) continue;
    end += last - begin + 1;
    passed = last;
  }
  return end;
}

// These leave the run the same, but not its model/.
std::vector<Difference> RunFolder::changes_of_length_or_type() const {
  const nlohmann::json job = recorded_job(inputs_);
  std::vector<Difference> changes;
  for (const char* key : {"training.steps", "checkpoint.export_dtype"}) {
    const nlohmann::json was = recorded_value(record_, key);
    const nlohmann::json is = recorded_value(job, key);
    if (was != is) changes.push_back({key, was.dump(), is.dump()});
  }
  return changes;
}

bool RunFolder::is_finished() const {
  const std::vector<int64_t> steps = checkpoints_.steps();
  const bool can_restore_adapter =
      inputs_.job.lora.is_on() && !steps.empty() && !fs::exists(adapter() / models::kPeftConfig);
  return fs::exists(model() / "config.json") && !can_restore_adapter &&
         changes_of_length_or_type().empty() &&
         (steps.empty() || steps.back() <= recorded_steps()) &&
         !wants_rollback(record_, inputs_, recorded_batches_);
}

void RunFolder::require_same_job() const {
  std::vector<Difference> changes = find_changes(record_, inputs_, recorded_batches_);
  if (is_finished()) changes = forbidden(changes, inputs_.job);
  require(changes.empty(), "{} holds a finished run of another job: {}; choose another {}",
          root_.string(), describe(changes), kKey);
  changes = changes_of_length_or_type();
  require(changes.empty(),
          "{} holds a finished run with no checkpoint to go on from, and {}; choose another {}",
          root_.string(), describe(changes), kKey);
  if (const auto batch = late_skip(record_, inputs_.job, recorded_batches_)) {
    reject(
        "checkpoint.skip_batches: {} holds a finished run that has trained on batch {}; roll back "
        "with checkpoint.load_step",
        root_.string(), *batch);
  }
}

void RunFolder::require_no_foreign_files() const {
  for (const fs::path& file : {job_file(), metrics(), validation(), compile_report()}) {
    require(!fs::exists(file),
            "{} is not from a run of switchyard, and this one would replace it; choose another {}",
            file.string(), kKey);
  }
}

uint64_t RunFolder::model_fingerprint() const {
  try {
    return models::WeightFiles(model(), inputs_.config).fingerprint();
  } catch (const InputError& error) {
    reject("{}; remove {} to have it made again", error.what(), model().string());
  }
}

bool RunFolder::needs_quantizing() const {
  const auto& stage = inputs_.quantization;
  if (!stage) return false;
  if (inputs_.job.quantize.overwrite || !models::holds_model(quantized())) return true;
  const fs::path report = quantized() / "quantize.json";
  nlohmann::json wanted = quantize::describe(model_fingerprint(), stage->plan, stage->calibration);
  const nlohmann::json found =
      fs::exists(report) ? read_json_object(report)["settings"] : nlohmann::json();
  // Where tuning starts is the quantiser's own choice, and no setting of the job.
  if (stage->plan.iters > 0) wanted["searches_scales"] = member(found, "searches_scales");
  const bool is_ours = found == wanted;
  require(is_ours, "{} holds another result; set quantize.overwrite to replace it",
          quantized().string());
  // After a kill between publishing and tidying, only the tidying is left to do.
  return fs::exists(quantize::Store::within(quantized())) ||
         (!fs::exists(quantized() / "config.json") && !fs::exists(quantized() / "model.gguf"));
}

void RunFolder::finish_quantizing() const {
  write_job();  // The run may have been trained without this stage.
}

void RunFolder::tidy() const {
  for (const fs::path& folder : {root_, checkpoints_.root(), model(), adapter(), quantized()})
    remove_partials(folder);
  if (!fs::exists(job_file()) && !record_.is_null()) write_job();
}

void RunFolder::begin() {
  tidy();
  check_space();
  for (const auto& [step, cause] : start_point_->damaged()) {
    const fs::path aside = checkpoints_.set_aside_as_damaged(step);
    log::warn("{} is damaged, and is now {}: {}", checkpoints_.path(step).string(), aside.string(),
              cause);
  }
  if (start_point_->is_rollback()) roll_back();
  if (start_point_->is_own()) {
    for (const fs::path& log : {metrics(), validation()})
      StepLog::keep_until(log, start_point_->step());
  } else {
    if (fs::exists(metrics()))
      log::info("{} holds an unfinished run with no checkpoint; starting it again", root_.string());
    for (const fs::path& stale : {metrics(), validation(), compile_report()}) fs::remove(stale);
  }
  if (record_.is_null() || !(models::holds_model(model()) || models::holds_model(quantized())))
    write_record();
  write_job();
  start_point_->announce();
}

// The checkpoints go last: while one is left, a job that was killed in here comes here again.
void RunFolder::roll_back() {
  const int64_t step = start_point_->step();
  std::vector<fs::path> later;
  for (const fs::path& result : {quantized(), adapter(), model()}) {
    if (fs::exists(result) && recorded_steps() > step) later.push_back(result);
  }
  for (const int64_t other : checkpoints_.steps()) {
    if (other > step) later.push_back(checkpoints_.path(other));
  }
  if (later.empty()) return;

  const fs::path aside = unused_path(root_ / fmt::format("rolled-back-to-{}", step));
  fs::create_directories(CheckpointDirectory(aside).root());
  for (const fs::path& file : {metrics(), validation(), job_file(), record_file()}) {
    if (fs::exists(file)) fs::copy_file(file, aside / file.filename());
  }
  for (const fs::path& path : later) fs::rename(path, aside / path.lexically_relative(root_));
  log::info("rolling back to step {}; what came after it is now in {}", step, aside.string());
}

void RunFolder::publish_model(StagedFolder& staged) {
  const bool is_another = !changes_of_length_or_type().empty() ||
                          !find_changes(record_, inputs_, recorded_batches_).empty();
  if (is_another) fs::remove_all(quantize::Store::within(quantized()));
  if (is_another && models::holds_model(quantized())) {
    const fs::path aside = unused_path(root_ / "outdated-quantized");
    fs::rename(quantized(), aside);
    log::info("{} is of the earlier model, and is now {}", quantized().string(), aside.string());
  }
  keep_edited_files(model(), staged.path());
  // Without that file a model is unfinished, so the record never describes the wrong one.
  const std::vector<fs::path> outdated = models::model_files(model());
  if (fs::remove(model() / "config.json")) sync_folder(model());
  write_record();
  staged.publish_over("config.json", outdated);
}

void RunFolder::publish_adapter(StagedFolder& staged) const {
  keep_edited_files(adapter(), staged.path());
  staged.publish_over(models::kPeftConfig);
}

// Of the files that a new model replaces, all but the weights may be the user's work.
void RunFolder::keep_edited_files(const fs::path& folder, const fs::path& successor) const {
  if (!fs::exists(folder)) return;
  std::vector<fs::path> names = models::TokenizerFiles::files_in(folder);
  for (const fs::directory_entry& entry : fs::directory_iterator(successor)) {
    if (entry.is_regular_file()) names.push_back(entry.path().filename());
  }
  for (const fs::path& name : models::model_files(folder)) names.push_back(name);
  for (const fs::path& name : std::set(names.begin(), names.end())) {
    const bool is_weights = name.string().find(".safetensors") != std::string::npos;
    if (is_weights || !fs::is_regular_file(folder / name) ||
        says_the_same(folder / name, successor / name))
      continue;
    log::info("{} is now {}", (folder / name).string(),
              move_aside(folder / name, replaced() / folder.filename()).string());
  }
}

void RunFolder::check_space() const {
  const Job& job = inputs_.job;
  const int64_t more = job.checkpoint.most_new_checkpoints(start_point_->step(), job.training.steps,
                                                           std::ssize(checkpoints_.steps()));
  const double gib = static_cast<double>(inputs_.config.num_parameters()) / 0x1p30;
  const double each =
      sizeof(float) * static_cast<double>(inputs_.parameter_counts.saved()) / 0x1p30;
  const double model_size = gib * static_cast<double>(at::elementSize(inputs_.export_dtype));
  const double needed = each * static_cast<double>(more) + model_size;
  const std::optional<uintmax_t> free_space = free_bytes(root_);
  if (!free_space) return;
  const double free = static_cast<double>(*free_space) / 0x1p30;
  if (free >= needed) return;
  // Once one checkpoint is saved, a full disk costs only the steps since the last.
  const double first = more > 0 ? each : model_size;
  require(free >= first,
          "{} has {:.3g} GiB of disk space free, but {} takes {:.3g}, so this job could save "
          "nothing; make room, or choose another {}",
          root_.string(), free, more > 0 ? "a checkpoint" : "the model", first, kKey);
  log::warn(
      "{} has {:.3g} GiB of disk space free, but the model and {} more checkpoints of {:.3g} GiB "
      "need {:.3g}; make room, or lower checkpoint.keep_latest_k",
      root_.string(), free, more, each, needed);
}

}  // namespace switchyard::trainer
