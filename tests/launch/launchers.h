// The fixture of the tests that start a small job on two ranks.
#pragma once

#include "tests/launch/jobs.h"

namespace switchyard::test {

inline constexpr const char* kFirstStep = " 1/100000 ";
inline const Words kForLong{"--training.steps=100000", "--checkpoint.enable=false"};

class Launchers : public ::testing::Test {
 protected:
  Words arguments(const std::string& folder = "out") const {
    return {"train", job, "--compile.enable=false", "--parallelism.expert_parallel_degree=2",
            "--job.dump_folder=" + (scratch / folder).string()};
  }
  Words train(const std::string& folder = "out") const {
    return Words{program()} + arguments(folder);
  }
  // Without checkpoints, so that each starts from the first step.
  Words train_for_long() const { return train() + kForLong; }

  Words node(int rank, const Words& flags = {}, const Words& settings = {}) const {
    return Words{program(), "launch", "--nnodes=2", fmt::format("--node-rank={}", rank),
                 fmt::format("--master-port={}", port)} +
           flags + arguments() + settings;
  }

  void expect_the_same_losses(const std::string& folder, const std::string& other) const {
    const auto want = read_json_lines(scratch / folder / "metrics.jsonl");
    const auto got = read_json_lines(scratch / other / "metrics.jsonl");
    ASSERT_EQ(got.size(), 4);
    for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i]["loss"], want.at(i)["loss"], 1e-6);
  }

  Scratch scratch;
  std::string job = write_tiny_job(scratch);
  int port = free_port();
};

}  // namespace switchyard::test
