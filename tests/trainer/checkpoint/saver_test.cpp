#include "trainer/checkpoint/saver.h"

#include "tests/compile/compare.h"
#include "tests/gpu/simulator.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

TEST(HostCopy, PinsWholeSlabsAndAPowerOfTwoForTheRest) {
  constexpr int64_t kSlab = 4 << 20;
  EXPECT_EQ(trainer::HostCopy::pinned_bytes(0), 0);
  EXPECT_EQ(trainer::HostCopy::pinned_bytes(1000), 4096);
  EXPECT_EQ(trainer::HostCopy::pinned_bytes(5 * kSlab), 80 << 20);
  EXPECT_EQ(trainer::HostCopy::pinned_bytes(5 * kSlab + 1025), (80 << 20) + 8192);
}

TEST(Saver, SavesInTheForegroundIfAHostHasNoRoomForACopy) {
  for (const int64_t host_bytes : {1 << 30, 1 << 10}) {
    const Scratch scratch;
    Training training(Training::kAlone,
                      {"--checkpoint.async_mode=async", "--job.dump_folder", scratch / "out"},
                      simulated_gpu());
    training.trainer.go_on_from({.step = 1});
    const bool has_room = host_bytes == 1 << 30;
    const std::string log = log_of([&] {
      trainer::Saver saver(training.inputs, training.trainer, world(), "token", host_bytes);
      saver.save();
      EXPECT_EQ(fs::exists(scratch / "out/checkpoint/step-1"), !has_room);
      saver.finish();
    });
    EXPECT_TRUE(fs::exists(scratch / "out/checkpoint/step-1/manifest.json"));
    EXPECT_EQ(log.starts_with("warning: checkpoint.async_mode would pin"), !has_room) << log;
  }
}

}  // namespace
}  // namespace switchyard::test
