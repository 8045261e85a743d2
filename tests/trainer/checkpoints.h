// A small job that saves every other step, run within the tests' own process.
#pragma once

#include "base/error.h"
#include "tests/trainer/runs.h"
#include "trainer/run.h"

namespace switchyard::test {

class Checkpoints : public ::testing::Test {
 protected:
  // What it logs, and then the error that it ends with, if any.
  std::string run(const Words& flags = {}, const std::string& folder = "out") const {
    std::string error;
    ::testing::internal::CaptureStderr();
    try {
      trainer::run_job(job(flags, folder), world());
    } catch (const JobError& failure) {
      error = fmt::format("status {}: {}", failure.status(), failure.what());
    }
    return ::testing::internal::GetCapturedStderr() + error;
  }

  trainer::Job job(const Words& flags, const std::string& folder = "out") const {
    return trainer::read_job(
        file,
        Words{"--compile.enable=false", "--moe.load_balance_coeff=0.02", "--training.steps=6",
              "--lr_scheduler.total_steps=6", "--checkpoint.interval=2", "--validation.freq=2",
              "--validation.steps=1", "--job.dump_folder", scratch / folder} +
            flags);
  }

  static auto refused(const std::string& message) {
    return AllOf(HasSubstr("status 2: "), HasSubstr(message));
  }
  static auto saves_a_model() { return ::testing::EndsWith("model\n"); }

  Words names(const std::string& folder) const { return names_in(scratch / folder); }
  void expect_the_same_as_uninterrupted(const Words& flags = {}) const {
    ASSERT_THAT(run(flags, "whole"), saves_a_model());
    expect_the_same_run(scratch / "out", scratch / "whole");
  }

  Scratch scratch;
  fs::path file = write_tiny_job(scratch);
};

}  // namespace switchyard::test
