// Whole commands, on small models. What they write and print is meaningless, but each call counts.
#include "launch/commands.h"

#include <c10/util/ScopeExit.h>

#include "tests/cuda/steps.h"

namespace switchyard::test {
namespace {

const std::string kText = "build/corpus/validation.txt";

Journal train_briefly(const fs::path& job, const fs::path& folder, const Words& flags = {}) {
  return journal_of([&] {
    launch::train(Words{job, "--job.device=cuda", "--job.dump_folder=" + folder.string(),
                        "--data.train=" + kText, "--training.steps=2", "--validation.steps=1",
                        "--lr_scheduler.warmup_steps=1"} +
                      flags,
                  world());
  });
}

TEST(OverTheStandIn, EveryFamilyTrainsAndGenerates) {
  for (const fs::path& job : fs::directory_iterator("configs/small")) {
    SCOPED_TRACE(job);
    const Scratch scratch;
    EXPECT_FALSE(launches_of(train_briefly(job, scratch / "out"), "adamw").empty());
    const Journal generation = journal_of([&] {
      launch::generate(Words{"--model", scratch / "out/model", "--device=cuda", "--prompt=Hello",
                             "--max-new-tokens=3"},
                       world());
    });
    EXPECT_FALSE(launches_of(generation, "flash_fwd").empty());
  }
}

TEST(OverTheStandIn, IsolatedDocumentsGetFlashAttentionOfVariableLengths) {
  const Scratch scratch;
  const Journal run = train_briefly("configs/small/qwen3_moe.yaml", scratch / "out",
                                    {"--data.isolate_documents=true"});
  EXPECT_FALSE(launches_of(run, "flash_bwd_dq_dk_dv").empty());
}

TEST(OverTheStandIn, ABlockIsQuantizedAndTheResultIsScored) {
  const Scratch scratch;
  train_briefly("configs/small/mixtral.yaml", scratch / "out",
                {"--model.config.num_hidden_layers=1", "--job.device=cpu"});
  // The scores are means over the tokens, which the GPU counts.
  stand_in::answer_reads_with([](std::span<std::byte> read) {
    if (read.size() == sizeof(int32_t)) read[0] = std::byte{1};
  });
  const auto restore = c10::make_scope_exit([] { stand_in::answer_reads_with({}); });
  const Journal tuning = journal_of([&] {
    launch::quantize(Words{"--model", scratch / "out/model", "--output_dir", scratch / "quantized",
                           "--dataset", kText, "--device=cuda", "--iters=2", "--nsamples=8",
                           "--eval_nsamples=2", "--seqlen=128"},
                     world());
  });
  EXPECT_FALSE(launches_of(tuning, kGroupedMatmul).empty());
  EXPECT_FALSE(launches_of(tuning, "flash_bwd_dq_dk_dv").empty());
  const Journal scoring = journal_of([&] {
    launch::eval(Words{"--model", scratch / "quantized", "--dataset", kText, "--device=cuda"},
                 world());
  });
  EXPECT_FALSE(scoring.matmuls.empty());
}

TEST(OverTheStandIn, AJobThatFillsTheGpuNamesTheSettingsThatWouldHelp) {
  const Scratch scratch;
  EXPECT_THAT(
      [&] {
        train_briefly("configs/small/qwen3_moe.yaml", scratch / "out",
                      {"--model.config={num_hidden_layers: 1, intermediate_size: 32768}",
                       "--training={global_batch_size: 4096, local_batch_size: 4096}"});
      },
      ::testing::ThrowsMessage<std::exception>(HasSubstr("lower training.local_batch_size")));
}

}  // namespace
}  // namespace switchyard::test
