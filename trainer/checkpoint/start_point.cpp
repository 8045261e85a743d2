#include "trainer/checkpoint/start_point.h"

#include <set>

#include "base/log.h"
#include "trainer/checkpoint/adapter_base.h"
#include "trainer/checkpoint/state.h"
#include "trainer/job/job_changes.h"
#include "trainer/job/job_model.h"

namespace switchyard::trainer {
namespace {

[[noreturn]] void reject_damaged(const char* key, const std::string& damage) {
  reject("the checkpoint of {} is damaged: {}; choose another", key, damage);
}

void require_same_tensors(const CheckpointReader& checkpoint, const Inputs& inputs) {
  using enum OptimizerSettings::Method;
  const auto shapes = build_job_model(inputs.job, inputs.config);
  const nlohmann::json& record = checkpoint.manifest().job;
  OptimizerSettings then;  // It says which of the optimiser's tensors there are.
  if (recorded_value(record, "optimizer.name") == "Muon") then.name = kMuon;
  for (const nlohmann::json& pattern : recorded_value(record, "optimizer.freeze")) {
    if (pattern.is_string()) then.freeze.push_back(pattern);
  }
  std::set<std::string> known{kExpertBias};
  for (const auto& [name, slot] : shapes->named_parameters()) {
    if (inputs.job.lora.is_on() && models::is_of_base(*slot)) continue;
    std::vector<std::string> kinds{kWeights};
    if (then.method({name, slot}) == kAdamW) kinds = {kWeights, kMeans, kVariances};
    if (then.method({name, slot}) == kMuon) kinds = {kWeights, kMomenta};
    for (const std::string& kind : kinds) {
      const std::string tensor = kind + name;
      checkpoint.require_tensor(Slice::whole(tensor, slot->whole_sizes()));
      known.insert(tensor);
    }
  }
  for (const SavedFile& file : checkpoint.manifest().files) {
    for (const Slice& slice : file.slices) {
      if (known.contains(slice.tensor)) continue;
      reject("{} has the tensor {}, for which the model's config has no place",
             checkpoint.folder().string(), slice.tensor);
    }
  }
}

}  // namespace

StartPoint::StartPoint(const Inputs& inputs, Unchecked)
    : inputs_(inputs), checkpoints_(inputs.job.job.dump_folder), steps_(checkpoints_.steps()) {
  choose();
}

StartPoint::StartPoint(const Inputs& inputs) : StartPoint(inputs, Unchecked()) { check(); }

std::optional<Manifest> StartPoint::peek(const Inputs& inputs) {
  try {
    const StartPoint start_point(inputs, Unchecked());
    if (start_point.exists()) return start_point.checkpoint_->manifest();
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the constructor reports it.
  }
  return std::nullopt;
}

void StartPoint::pass_over(const std::string& damage) {
  if (!is_own()) reject_damaged(kBranchKey, damage);
  if (is_rollback_) reject_damaged("checkpoint.load_step", damage);
  damaged_[step()] = damage;
  choose();
  check();
}

void StartPoint::choose() {
  const SavingSettings& settings = inputs_.job.checkpoint;
  require(is_own() || settings.load_step == -1,
          "checkpoint.load_step = {0} rolls back the job's own run, but {1} has no checkpoint; set "
          "it to -1. To branch from another run's step, set {2} to its checkpoint/step-{0}",
          settings.load_step, inputs_.job.job.dump_folder, kBranchKey);
  try {
    if (is_own()) {
      choose_own();
    } else if (settings.initial_load_path) {
      open(find_checkpoint(*settings.initial_load_path, kBranchKey));
    }
  } catch (const Damaged& error) {
    reject_damaged(is_own() ? "checkpoint.load_step" : kBranchKey, error.what());
  }
}

void StartPoint::choose_own() {
  checkpoint_.reset();
  for (auto step = steps_.rbegin(); step != steps_.rend() && !exists(); ++step) {
    try {
      if (!damaged_.contains(*step)) open_own(*step);
    } catch (const Damaged& error) {
      damaged_[*step] = error.what();
      checkpoint_.reset();
    }
  }
  if (!exists()) {
    reject("every checkpoint in {0} is damaged: {1}; restore one, or move {0} away to start again",
           checkpoints_.root().string(), damaged_.rbegin()->second);
  }
  is_rollback_ = wants_rollback(checkpoint_->manifest().job, inputs_, batches());
  if (!is_rollback_) return;
  const int64_t wanted = inputs_.job.checkpoint.load_step;
  require(std::ranges::count(steps_, wanted) > 0,
          "checkpoint.load_step = {}, but {} has only {}; -1 takes the newest", wanted,
          checkpoints_.root().string(), log::numbered("step", steps_));
  open_own(wanted);
}

// A job takes the carried tensors from model.path. Checkpoints share their file, and its damage.
void StartPoint::open(const fs::path& folder) {
  checkpoint_.emplace(folder).check_files(models::Carried::kCheckpointFile);
}

void StartPoint::open_own(int64_t number) {
  open(checkpoints_.path(number));
  if (step() != number) throw Damaged(fmt::format("{} holds step {}", path().string(), step()));
}

int64_t StartPoint::batches() const {
  if (!exists()) return 0;
  return starting_progress(checkpoint_->manifest(), inputs_)
      .batches(inputs_.job.training.global_batch_size);
}

void StartPoint::check() const {
  if (!exists()) return;
  const Job& job = inputs_.job;
  const nlohmann::json& record = checkpoint_->manifest().job;
  const bool had_layer =
      checkpoint_->holds(fmt::format("{}{}", kWeights, models::PredictionLayer::kProjection));
  require(
      had_layer == inputs_.config.has_prediction_layer(),
      "mtp.loss_coeff cannot go {} 0 after {}; export that checkpoint, and give the result to a "
      "new job as model.path",
      had_layer ? "to" : "above", path().string());
  require_same_base(*checkpoint_, inputs_);
  // A branch is made to differ, and harms nothing.
  if (const auto changes = forbidden(find_changes(record, inputs_, batches()), job);
      is_own() && !changes.empty()) {
    reject(
        "{} is a checkpoint of another job: {}; choose another job.dump_folder, or to go on from "
        "it all the same, list the keys in checkpoint.allow_changes",
        path().string(), describe(changes));
  }
  require_same_tensors(*checkpoint_, inputs_);
  const char* chooser = is_own() ? "checkpoint.load_step" : kBranchKey;
  require(step() <= job.training.steps,
          "{} is beyond training.steps = {}; raise that, or choose an earlier checkpoint with {}",
          path().string(), job.training.steps, chooser);
  if (const auto batch = late_skip(record, job, batches())) {
    reject(
        "checkpoint.skip_batches: {} has trained on batch {} already; choose an earlier checkpoint "
        "with {}",
        path().string(), *batch, chooser);
  }
}

void StartPoint::announce() const {
  if (!exists()) return;
  const Job& job = inputs_.job;
  log::info("{} from {}", is_own() ? "resuming" : "branching", path().string());
  if (is_own() && !is_rollback_ && job.checkpoint.load_step != -1)
    log::info("this job has rolled back to step {} already", job.checkpoint.load_step);

  const nlohmann::json& record = checkpoint_->manifest().job;
  std::vector<Difference> changes = find_changes(record, inputs_, batches());
  std::erase_if(changes, [](const Difference& change) { return change.key == kBranchKey; });
  if (!changes.empty()) log::warn("from here on the job differs: {}", describe(changes));
  if (const auto batch = forgotten_skip(record, job, batches()))
    log::warn("the run was to skip batch {}, which checkpoint.skip_batches no longer lists",
              *batch);

  const nlohmann::json steps = recorded_value(record, "training.steps");
  if (job.lr_scheduler.total_steps || !steps.is_number_unsigned() || steps == job.training.steps)
    return;
  const auto rate = [&](int64_t at, int64_t length) {
    return job.optimizer.lr.value_or(0) * job.lr_scheduler.factor(at, length);
  };
  log::warn(
      "training.steps was {} and is {}, and the schedule follows it: the rate goes from {:.2e} to "
      "{:.2e} at step {}. lr_scheduler.total_steps would hold the schedule's length",
      steps.dump(), job.training.steps, rate(step(), steps), rate(step() + 1, job.training.steps),
      step() + 1);
}

}  // namespace switchyard::trainer
