// training.epochs, in runs that go on from a checkpoint.
#include "formats/npy.h"
#include "tests/trainer/checkpoints.h"

namespace switchyard::test {
namespace {

class Epochs : public Checkpoints {
 protected:
  std::string run_epochs(const std::string& folder, const Words& flags) const {
    ::testing::internal::CaptureStderr();
    const Words common{"--compile.enable=false",  "--optimizer.lr=0",
                       "--checkpoint.interval=2", "--checkpoint.keep_latest_k=0",
                       "--job.dump_folder",       scratch / folder};
    trainer::run_job(trainer::read_job(file, common + flags), world());
    return ::testing::internal::GetCapturedStderr();
  }

  std::vector<double> losses(const std::string& folder) const {
    std::vector<double> all;
    for (const auto& row : read_json_lines(scratch / folder / "metrics.jsonl"))
      all.push_back(row.at("loss"));
    return all;
  }
};

// The weights stay as they are, so equal losses mean equal batches.
TEST_F(Epochs, ABranchOntoOtherDataMakesItsPassesFromTheStartAndResumes) {
  formats::write_npy(scratch / "new.npy", at::randint(300, {16 * 40 + 1}, at::kInt));
  const Words pass{"--data.train", scratch / "new.npy", "--training.epochs=1"};
  run_epochs("base", {"--training.steps=7"});
  run_epochs("alone", pass);
  const Words branch = pass + Words{"--checkpoint.initial_load_path", scratch / "base"};
  EXPECT_THAT(run_epochs("out", branch), HasSubstr("1.00 passes in 5 steps"));
  EXPECT_EQ(losses("out"), losses("alone"));
  EXPECT_THAT(run_epochs("out", branch), HasSubstr("holds this run, finished"));

  for (const char* later : {"out/model", "out/checkpoint/step-12"}) fs::remove_all(scratch / later);
  EXPECT_THAT(run_epochs("out", branch), HasSubstr("0.40 passes in 2 steps"));
  EXPECT_EQ(losses("out"), losses("alone"));

  file = scratch / "out/config.yaml";
  run_epochs("again", {});
  EXPECT_EQ(losses("again"), losses("alone"));
}

TEST_F(Epochs, OnTheSameDataTheyIncludeWhatTheCheckpointHasSeen) {
  run_epochs("base", {"--training.steps=5"});  // 40 of the 100 sequences.
  run_epochs("out", {"--checkpoint.initial_load_path", scratch / "base", "--training.epochs=1",
                     "--training.global_batch_size=20"});
  EXPECT_EQ(losses("out").size(), 3);
}

TEST_F(Epochs, SkippedBatchesDoNotShortenARunThatResumes) {
  const Words flags{"--training.epochs=0.48", "--checkpoint.skip_batches=[2-3, 3]"};
  run_epochs("out", flags);
  const std::vector<double> whole = losses("out");
  ASSERT_EQ(whole.size(), 6);
  for (const char* later : {"out/model", "out/checkpoint/step-6"}) fs::remove_all(scratch / later);
  run_epochs("out", flags);
  EXPECT_EQ(losses("out"), whole);
}

}  // namespace
}  // namespace switchyard::test
