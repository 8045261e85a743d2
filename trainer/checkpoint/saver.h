#pragma once

#include <future>

#include "base/log.h"
#include "parallel/world.h"
#include "trainer/checkpoint/checkpoint_directory.h"
#include "trainer/trainer.h"

namespace switchyard::trainer {

// Saves checkpoints. Each rank writes its own file, and then the first publishes the folder. Either
// part may run on a thread, which never communicates. Every rank makes the same calls, and a
// failure to write is a JobError on all.
class Saver {
 public:
  // `token` is that of the folder's lock, and `host_bytes` is this rank's share of its machine's
  // memory. The other arguments must outlive this.
  Saver(const Inputs& inputs, const Trainer& trainer, const parallel::World& world,
        std::string token, int64_t host_bytes);

  struct Verdict {
    bool save = false;
    bool stop = false;  // A rank has been signalled.
    bool is_provisional = false;
  };
  // What the step just started calls for. It also moves a save in the background on. The hosts
  // agree in one small sum, without waiting for their devices.
  Verdict poll();
  // That step must have finished. In the background, this returns once the state is copied.
  void save(bool is_provisional = false);
  void finish();  // Waits for the background.

 private:
  enum class Phase : uint8_t { kIdle, kWriting, kPublishing };

  struct CarriedFile {
    int64_t step = 0;  // Of the last checkpoint that was given it.
    SavedFile entry;
  };

  std::string write();
  SavedFile save_carried(const fs::path& folder);
  void publish(const std::vector<std::string>& written);
  void advance();

  const Inputs& inputs_;
  const SavingSettings& settings_;
  const Trainer& trainer_;
  const parallel::World& world_;
  CheckpointDirectory checkpoints_;
  std::string token_;
  bool in_background_;
  State state_;  // What this rank saves.
  HostCopy copy_;
  std::optional<CarriedFile> carried_;

  Phase phase_ = Phase::kIdle;               // The same on every rank.
  Manifest manifest_;                        // Without its files.
  bool is_provisional_ = false;              // Of the checkpoint being saved.
  std::optional<int64_t> provisional_step_;  // The one that it will supersede.
  log::Stopwatch since_save_;
  double stalled_seconds_ = 0;
  std::future<std::string> work_;  // Last, since it waits for a thread that uses the others.
};

}  // namespace switchyard::trainer
