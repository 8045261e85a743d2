#pragma once

#include "base/storage/staged_folder.h"
#include "trainer/checkpoint/start_point.h"
#include "trainer/job/same_job.h"

namespace switchyard::trainer {

// A job's dump_folder: what is there already, and where each output goes.
class RunFolder {
 public:
  // Locks it, and changes nothing else. Rejects a folder in which this job would replace a result
  // of another, or go on from another's checkpoint.
  explicit RunFolder(const Inputs& inputs);

  // The job of the run in that folder, as its newest checkpoint or else its results record it.
  // Null if there is neither, or if the record cannot be read, which the constructor then reports.
  static nlohmann::json peek(const Inputs& inputs);

  const std::string& token() const { return lock_.token(); }
  bool is_trained() const { return !start_point_; }
  StartPoint& start_point() { return *start_point_; }  // Unless it is trained.

  // Once the start point is loaded: sets aside what is damaged or rolled back, drops the rows
  // logged after it, and records the job.
  void begin();
  // In place of any that this run left before. `staged` is for model().
  void publish_model(StagedFolder& staged);
  void publish_adapter(StagedFolder& staged) const;  // Likewise, and before the model.
  // Whether the job's quantised model is missing. Rejects another in its place.
  bool needs_quantizing() const;
  void finish_quantizing() const;
  // For a finished run.
  void tidy() const;

  fs::path metrics() const { return root_ / "metrics.jsonl"; }
  fs::path validation() const { return root_ / "validation.jsonl"; }
  fs::path compile_report() const { return root_ / "compile.json"; }
  fs::path model() const { return root_ / "model"; }
  fs::path adapter() const { return root_ / "adapter"; }
  fs::path quantized() const { return root_ / "quantized"; }

 private:
  static constexpr const char* kRecordFile = "run.json";

  fs::path record_file() const { return root_ / kRecordFile; }
  fs::path replaced() const { return root_ / "replaced"; }
  fs::path job_file() const { return root_ / "config.yaml"; }

  void read_record();
  void write_record();
  void write_job() const;
  int64_t recorded_steps() const;
  int64_t final_batches() const;
  std::vector<Difference> changes_of_length_or_type() const;
  bool is_finished() const;
  void require_same_job() const;
  void require_no_foreign_files() const;
  uint64_t model_fingerprint() const;
  void roll_back();
  void keep_edited_files(const fs::path& folder, const fs::path& successor) const;
  void check_space() const;

  const Inputs& inputs_;
  fs::path root_;
  FolderLock lock_;
  CheckpointDirectory checkpoints_;
  nlohmann::json record_;  // The job of model/ and quantized/, or without them the last to start.
  int64_t recorded_batches_ = 0;  // Behind the data cursor once that job has taken its steps.
  std::optional<StartPoint> start_point_;
};

}  // namespace switchyard::trainer
