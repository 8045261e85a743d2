#include "parallel/device.h"

#include <c10/core/AllocatorConfig.h>

#include "kernels/gpu/cuda_driver.h"
#include "tests/gpu/simulator.h"
#include "tests/launch/jobs.h"
#include "trainer/plan/memory_check.h"

namespace switchyard::test {
namespace {

using ::testing::Not;

TEST(Device, PeaksAreKnownByWholeWordsOfTheDriversName) {
  const auto teraflops = [](const char* card, at::ScalarType dtype = at::kBFloat16) {
    return parallel::known_peak_flops(card, dtype).value_or(0) / 1e12;
  };
  EXPECT_EQ(teraflops("NVIDIA H100 80GB HBM3"), 989);
  EXPECT_EQ(teraflops("NVIDIA H100 80GB HBM3", at::kFloat), 67);
  EXPECT_EQ(teraflops("NVIDIA H100 PCIe"), 756);
  EXPECT_EQ(teraflops("NVIDIA A100-SXM4-80GB"), 312);
  for (const char* unknown : {"NVIDIA H20", "NVIDIA A10G", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"})
    EXPECT_EQ(teraflops(unknown), 0) << unknown;
}

TEST(Device, SegmentsExpandUnlessTheUserSaysOtherwise) {
  using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
  const std::string before = c10::CachingAllocator::getAllocatorSettings();
  const auto expands_after = [](const char* given) {
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
    c10::CachingAllocator::setAllocatorSettings(given);  // As the environment's value is.
    parallel::prefer_expandable_segments();
    return Config::use_expandable_segments();
  };
  EXPECT_TRUE(expands_after(""));
  EXPECT_TRUE(expands_after("garbage_collection_threshold:0.5"));
  EXPECT_EQ(Config::garbage_collection_threshold(), 0.5);
  EXPECT_FALSE(expands_after("max_split_size_mb:64, expandable_segments:False"));
  c10::CachingAllocator::setAllocatorSettings(before);
}

TEST(Device, CardsThatCannotBeUsedDrawAWarningOrAnError) {
  const Scratch scratch;
  const fs::path driver = scratch.write("driver.cpp", R"(
      extern "C" char* getenv(const char*);
      extern "C" int cuInit(unsigned) { return getenv("BROKEN") ? 802 : 0; }
      extern "C" int cuDeviceGetCount(int* count) { return *count = 2, 0; })");
  ASSERT_EQ(
      run_process({SWITCHYARD_HOST_CXX, "-shared", "-fPIC", driver, "-o", scratch / "libcuda.so.1"})
          .status,
      0);
  const auto train = [&](const char* device, const char* state = "WORKING=1") {
    return run_process({"env", state, "LD_LIBRARY_PATH=" + (scratch / "").string(), program(),
                        "train", write_tiny_job(scratch), "--compile.enable=false", "--job.device",
                        device});
  };
  const ProcessResult insisting = train("cuda");
  EXPECT_EQ(insisting.status, 2);
  EXPECT_THAT(insisting.output, HasSubstr(kernels::built_with_cuda() ? "job.device is cuda, but"
                                                                     : "./run build --cuda"));
  const ProcessResult automatic = train("auto");
  EXPECT_EQ(automatic.status, 0) << automatic.output;
  EXPECT_THAT(automatic.output, HasSubstr("COMPUTING ON THE CPU: this machine has 2 GPUs"));
  EXPECT_THAT(train("auto", "BROKEN=1").output, HasSubstr("driver does not start (error 802"));
  EXPECT_THAT(train("cpu").output, Not(HasSubstr("warning")));
}

TEST(Memory, AModelIsHeldToTheCardsSize) {
  const Scratch scratch;
  const trainer::Job job =
      tiny_job(scratch, {"--model.config={vocab_size: 16000000, hidden_size: 64}"});
  EXPECT_THAT(rejection([&] { trainer::Inputs(job, 1, 1, simulated_gpu()); }),
              HasSubstr("30.5 GiB per rank, but the simulated GPU has 16.0"));
  EXPECT_EQ(rejection([&] { trainer::Inputs(job, 2, 2, simulated_gpu()); }), "(accepted)");
}

TEST(Memory, AModelTooLargeToQuantizeOnACardIsLeftToTheCpu) {
  const Scratch scratch;
  const auto tunes_in_bfloat16 = [&](const char* size) {
    const trainer::Job job = tiny_job(scratch, {size, "--quantize={enable: true, group_size: 32}"});
    return trainer::Inputs(job, 2, 2, simulated_gpu()).quantization->plan.amp;
  };
  EXPECT_TRUE(tunes_in_bfloat16("--model.config={vocab_size: 8000000, hidden_size: 64}"));
  EXPECT_FALSE(tunes_in_bfloat16("--model.config={vocab_size: 16000000, hidden_size: 64}"));
}

TEST(Memory, NcclsOwnWordsReachTheUser) {
  const auto fail = [](const char* words) {
    return [words] {
      trainer::with_memory_advice("shrink", [&] {
        C10_THROW_ERROR(DistBackendError, std::string("NCCL error\nmore\nLast error:\n") + words);
      });
    };
  };
  EXPECT_THAT(fail("Cuda failure 2 'out of memory'"),
              ::testing::ThrowsMessage<std::runtime_error>(
                  "NCCL error: Cuda failure 2 'out of memory'. To fit: shrink"));
  EXPECT_THROW(fail("No socket interface")(), c10::DistBackendError);
}

TEST(Memory, RunningOutNamesOnlySettingsThatWouldHelp) {
  const Scratch scratch;
  const auto message = [&](const std::vector<std::string>& flags) -> std::string {
    try {
      trainer::with_memory_advice(trainer::step_advice({tiny_job(scratch, flags), 2}),
                                  [] { at::empty({int64_t{1} << 50}); });
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_THAT(message({}),
              AllOf(HasSubstr("out of memory"), HasSubstr("training.local_batch_size from 4"),
                    HasSubstr("activation_checkpoint.mode"), Not(HasSubstr("max_rows"))));
  EXPECT_THAT(message({"--training.local_batch_size=1", "--activation_checkpoint.mode=full",
                       "--parallelism.expert_parallel_degree=2"}),
              AllOf(HasSubstr("set moe.max_rows_per_round"), Not(HasSubstr("local_batch_size")),
                    Not(HasSubstr("activation_checkpoint"))));
}

}  // namespace
}  // namespace switchyard::test
