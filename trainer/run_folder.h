#pragma once

#include "trainer/inputs.h"

namespace switchyard::trainer {

// A job's dump_folder: what is there already, and where each output goes.
class RunFolder {
 public:
  // Writes nothing. Rejects a folder in which this job would replace a result of another.
  explicit RunFolder(const Inputs& inputs);

  bool is_trained() const { return trained_; }
  bool is_quantized() const { return quantized_; }

  // Records the job, and clears away the logs of an earlier start that did not finish.
  void begin() const;
  void write_job() const;

  fs::path metrics() const { return root_ / "metrics.jsonl"; }
  fs::path validation() const { return root_ / "validation.jsonl"; }
  fs::path compile_report() const { return root_ / "compile.json"; }
  fs::path model() const { return root_ / "model"; }
  fs::path quantized() const { return root_ / "quantized"; }

 private:
  fs::path record() const { return root_ / "run.json"; }
  fs::path job_file() const { return root_ / "config.yaml"; }
  void require_same_job() const;
  void require_no_foreign_files() const;
  bool holds_this_quantization(uint64_t model_fingerprint) const;

  const Inputs& inputs_;
  fs::path root_;
  bool trained_;
  bool quantized_ = false;
};

}  // namespace switchyard::trainer
