#include "trainer/checkpoint/saver.h"

#include <set>

#include "base/stop_signals.h"
#include "parallel/comm/texts.h"
#include "trainer/checkpoint/adapter_base.h"
#include "trainer/job/job_changes.h"

namespace switchyard::trainer {
namespace {

std::string shard_name(int64_t rank) { return fmt::format("rank-{:05}.safetensors", rank); }

// Whether every rank can pin a copy of its state. If not, the system would end the job at its first
// save, with all that it had learned.
bool hosts_have_room(const State& state, int64_t host_bytes, const parallel::Group& ranks) {
  const std::vector<int64_t> own{HostCopy::pinned_bytes(count_elements(state)), host_bytes};
  const at::Tensor all_R2 =
      ranks.all_gather(at::tensor(own, at::TensorOptions(at::kCPU).dtype(at::kLong)).unsqueeze(0));
  for (int64_t rank = 0; rank < ranks.size(); ++rank) {
    const auto pinned = all_R2[rank][0].item<int64_t>();
    const auto present = all_R2[rank][1].item<int64_t>();
    if (HostCopy::has_room(pinned, present)) continue;
    log::warn(
        "checkpoint.async_mode would pin {:.1f} GiB for rank {}, whose share of its machine's "
        "memory is {:.1f} GiB, so training will wait for each save instead. Give the job more "
        "memory, or set checkpoint.async_mode to disabled",
        static_cast<double>(pinned) / 0x1p30, rank, static_cast<double>(present) / 0x1p30);
    return false;
  }
  return true;
}

}  // namespace

Saver::Saver(const Inputs& inputs, const Trainer& trainer, const parallel::World& world,
             std::string token, int64_t host_bytes)
    : inputs_(inputs),
      settings_(inputs.job.checkpoint),
      trainer_(trainer),
      world_(world),
      checkpoints_(inputs.job.job.dump_folder),
      token_(std::move(token)),
      in_background_(settings_.is_async()),
      state_(trainer.state()),
      manifest_{.job = recorded_job(inputs)} {
  std::erase_if(state_, [](const HeldSlice& slice) { return !slice.is_first_copy; });
  // On a CPU, check_memory() has counted the copy with the rest of the job.
  if (settings_.enable && in_background_ && !inputs.device.is_cpu())
    in_background_ = hosts_have_room(state_, host_bytes, world.all());
}

Saver::Verdict Saver::poll() {
  if (!settings_.enable) return {};
  const bool is_time = since_save_.seconds() >=
                       60 * settings_.interval_minutes.value_or(settings_.provisional_minutes);
  const bool is_busy =
      work_.valid() && work_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  const at::Tensor votes = world_.all().all_sum(
      at::tensor(std::vector<int64_t>{StopSignals::received(), is_time, is_busy},
                 at::TensorOptions(at::kCPU).dtype(at::kLong)));
  const auto sums = votes.accessor<int64_t, 1>();
  if (phase_ != Phase::kIdle && sums[2] == 0) advance();

  const int64_t step = trainer_.progress().step;
  const bool stop = sums[0] > 0;
  const bool is_due = stop || step % settings_.interval == 0 || step == inputs_.job.training.steps;
  // A timed save does not queue up behind a slow one.
  const bool is_timed = !is_due && sums[1] > 0 && phase_ == Phase::kIdle;
  return {is_due || is_timed, stop, is_timed && !settings_.interval_minutes};
}

void Saver::save(bool is_provisional) {
  finish();
  is_provisional_ = is_provisional;
  since_save_ = {};
  trainer_.require_finite_weights();
  manifest_.progress = trainer_.progress();
  if (in_background_) world_.together([&] { copy_.take(state_); });
  stalled_seconds_ = since_save_.seconds();
  work_ =
      std::async(in_background_ ? std::launch::async : std::launch::deferred, &Saver::write, this);
  phase_ = Phase::kWriting;
  if (!in_background_) finish();
}

void Saver::finish() {
  while (phase_ != Phase::kIdle) advance();
}

// Returns the file's entry for the manifest.
std::string Saver::write() {
  const fs::path folder = checkpoints_.staging(manifest_.progress.step, token_);
  fs::create_directories(folder);
  if (state_.empty()) return "";  // A replica.
  ShardWriter writer(folder / shard_name(world_.rank()),
                     std::vector<Slice>(state_.begin(), state_.end()));
  const auto sink = std::bind_front(&ShardWriter::write, &writer);
  in_background_ ? copy_.show(sink) : copy_.take(state_, sink);
  return to_text(writer.finish());
}

// The carried tensors never change, so checkpoints share one file where the disk has hard links.
SavedFile Saver::save_carried(const fs::path& folder) {
  const fs::path file = folder / models::Carried::kCheckpointFile;
  std::error_code unlinked;
  if (carried_)
    fs::create_hard_link(checkpoints_.path(carried_->step) / file.filename(), file, unlinked);
  if (!carried_ || unlinked) {
    inputs_.carried.write_tensors(file);
    carried_ = {.entry = describe_file(file)};
  }
  carried_->step = manifest_.progress.step;
  return carried_->entry;
}

void Saver::publish(const std::vector<std::string>& written) {
  Manifest manifest = manifest_;
  const fs::path folder = checkpoints_.staging(manifest.progress.step, token_);
  for (const std::string& entry : written) {
    if (!entry.empty()) manifest.files.push_back(parse_saved_file(entry));
  }
  if (!inputs_.carried.entries().empty()) manifest.files.push_back(save_carried(folder));
  inputs_.tokenizer_files.write(folder);
  write_base_name(folder, inputs_);
  models::write_config_json(folder, inputs_.config, inputs_.export_dtype, inputs_.carried);
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (path.extension() != ".safetensors" && fs::is_regular_file(path))
      manifest.files.push_back(describe_file(path));
  }
  const std::string text = to_text(manifest);
  parse_manifest(text, "the manifest");  // Older ones must not go for one that cannot be read.
  write_file(folder / Manifest::kName, text);
  checkpoints_.publish(manifest.progress.step, token_);
  if (provisional_step_) checkpoints_.remove(*provisional_step_);
  provisional_step_ = is_provisional_ ? std::optional(manifest.progress.step) : std::nullopt;
  if (!is_provisional_ && settings_.keep_latest_k > 0)
    checkpoints_.keep_newest(settings_.keep_latest_k);
}

// Waits for all ranks' work, however long it takes, and starts what follows.
void Saver::advance() {
  const Phase ended = std::exchange(phase_, Phase::kIdle);
  const int64_t step = manifest_.progress.step;
  std::string written;
  try {
    world_.together([&] {
      try {
        if (work_.valid()) written = work_.get();
      } catch (const std::system_error& error) {
        throw JobError(fmt::format(
            "cannot save {}: {}; earlier checkpoints are unharmed, so mend that and start again",
            checkpoints_.path(step).string(), error.what()));
      }
    });
  } catch (const JobError&) {
    std::error_code ignored;
    if (world_.rank() == 0) fs::remove_all(checkpoints_.staging(step, token_), ignored);
    throw;
  }
  if (ended == Phase::kPublishing) {
    return log::info(
        "saved {} in {:.2f} s{}", checkpoints_.path(step).string(), since_save_.seconds(),
        in_background_ ? fmt::format(", of which training waited {:.2f}", stalled_seconds_) : "");
  }
  phase_ = Phase::kPublishing;
  std::vector<std::string> all = parallel::gather_texts(world_.all(), written);
  if (world_.rank() != 0) return;
  work_ = std::async(in_background_ ? std::launch::async : std::launch::deferred,
                     [this, all = std::move(all)] {
                       publish(all);
                       return std::string();
                     });
}

}  // namespace switchyard::trainer
