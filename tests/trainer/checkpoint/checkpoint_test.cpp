// Checkpoints within one process: their files, and what a run does with them.
#include <ATen/CPUGeneratorImpl.h>
#include <sys/resource.h>

#include <csignal>
#include <random>

#include "formats/npy.h"
#include "formats/safetensors.h"
#include "kernels/cpu/simd.h"
#include "models/loaded_model.h"
#include "tests/gpu/simulator.h"
#include "tests/trainer/checkpoints.h"
#include "trainer/checkpoint/export.h"
#include "trainer/checkpoint/run_folder.h"
#include "trainer/job/job_changes.h"
#include "trainer/metrics/step_log.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using nlohmann::json;
using ::testing::Not;
using trainer::CheckpointReader;
using trainer::Slice;

void flip_a_bit(const fs::path& path, size_t offset) {
  std::string bytes = bytes_of(path);
  bytes.at(offset) ^= 1;
  write_file(path, bytes);
}

// Up to three parts, each in up to three slices.
std::vector<Slice> cut_at_random(const std::vector<int64_t>& shape, std::mt19937& random) {
  const auto bounds = [&](int64_t size) {
    std::set<int64_t> cuts{0, size};
    for (auto more = random() % 3; more > 0; --more) cuts.insert(random() % size);
    return std::vector(cuts.begin(), cuts.end());
  };
  const int64_t dim = random() % shape.size();
  const int64_t per_index = c10::multiply_integers(shape) / shape[dim];
  std::vector<Slice> slices;
  const std::vector<int64_t> parts = bounds(shape[dim]);
  for (size_t p = 1; p < parts.size(); ++p) {
    const int64_t length = parts[p] - parts[p - 1];
    const std::vector<int64_t> runs = bounds(length * per_index);
    for (size_t r = 1; r < runs.size(); ++r)
      slices.push_back({"x", shape, dim, parts[p - 1], length, runs[r - 1], runs[r] - runs[r - 1]});
  }
  return slices;
}

// The plain reference for what a slice means.
Tensor elements(const Tensor& whole, const Slice& slice) {
  return whole.narrow(slice.dim, slice.first, slice.length)
      .flatten()
      .narrow(0, slice.begin, slice.count)
      .contiguous();
}

// With a file for each slice.
trainer::Manifest write_slices(const fs::path& folder, const Tensor& whole,
                               const std::vector<Slice>& slices) {
  trainer::Manifest manifest{.progress = {1, 8}};
  for (const Slice& slice : slices) {
    trainer::ShardWriter writer(folder / std::to_string(manifest.files.size()), {&slice, 1});
    trainer::HostCopy().take({{slice, elements(whole, slice), true}},
                             std::bind_front(&trainer::ShardWriter::write, &writer));
    manifest.files.push_back(writer.finish());
  }
  write_file(folder / "manifest.json", to_text(manifest));
  return manifest;
}

Tensor read_slice(CheckpointReader& reader, const Slice& slice) {
  const Tensor values = at::full({slice.count}, NAN);
  trainer::read_state(reader, {{slice, values, true}});
  return values;
}

TEST(CheckpointFiles, ATensorSavedInAnySlicesIsReadInAnyOthers) {
  const Scratch scratch;
  std::mt19937 random(1);
  for (int trial = 0; trial < 25; ++trial) {
    std::vector<int64_t> shape(1 + random() % 3);
    for (int64_t& size : shape) size = 1 + random() % 6;
    const Tensor whole = at::randn(shape);
    write_slices(scratch / "", whole, cut_at_random(shape, random));
    CheckpointReader reader(scratch / "");
    for (const Slice& slice : cut_at_random(shape, random))
      ASSERT_TRUE(read_slice(reader, slice).equal(elements(whole, slice))) << trial;
  }
}

TEST(CheckpointFiles, LargeOnesAreSafetensorsAndOnlyTheBlocksThatAreNeededAreRead) {
  const Scratch scratch;
  const Tensor whole = at::randn({5, 1'000'003});  // Over a slab, and five blocks.
  const Slice all = Slice::whole("x", whole.sizes().vec());
  write_slices(scratch / "", whole, {all});
  EXPECT_TRUE(formats::read_safetensors(scratch / "0").at("x").equal(whole.flatten()));
  CheckpointReader reader(scratch / "");
  EXPECT_TRUE(read_slice(reader, all).equal(whole.flatten()));

  trainer::HostCopy copy;
  std::string kept;
  copy.take({{all, whole.flatten(), true}});
  copy.show([&](std::string_view bytes) { kept += bytes; });
  EXPECT_TRUE(bytes_of(scratch / "0").ends_with(kept) && kept.size() == whole.nbytes());

  flip_a_bit(scratch / "0", 100'000);
  const Slice last_row{"x", all.shape, 0, 4, 1, 0, whole.size(1)};
  EXPECT_TRUE(read_slice(reader, last_row).equal(whole[4]));
  EXPECT_THAT([&] { read_slice(reader, all); },
              ::testing::ThrowsMessage<trainer::Damaged>(HasSubstr("in bytes 0 to 4194304")));
}

TEST(CheckpointFiles, AManifestIsCheckedInEverySizeOffsetAndName) {
  const Scratch scratch;
  const json good = json::parse(
      to_text(write_slices(scratch / "", at::ones({4, 6}),
                           {{"x", {4, 6}, 1, 0, 2, 0, 8}, {"x", {4, 6}, 1, 2, 4, 0, 16}})));
  const std::tuple<const char*, json, const char*> cases[] = {
      {"/step", 7, "(accepted)"},
      {"/version", 2, "format version 2"},
      {"/format", "other", "its format"},
      {"/step", -1, "its step"},
      {"/samples", UINT64_MAX, "its samples"},
      {"/job", "none", "its job"},
      {"/files/0", 3, "its name"},
      {"/files/0/name", "../0", "not a file of its own folder"},
      {"/files/0/name", "/0", "not a file of its own folder"},
      {"/files/0/name", "..", "not a file of its own folder"},
      {"/files/0/name", "1", "lists 1 twice"},
      {"/files/0/bytes", 10, "its offset"},
      {"/files/0/bytes", 1 << 30, "one checksum for each block"},
      {"/files/0/checksums", "0123456789abcdeg", "not hexadecimal"},
      {"/files/0/slices/0/shape", {int64_t{1} << 32, int64_t{1} << 32}, "its shape"},
      {"/files/0/slices/0/shape", {4, 7}, "disagree"},
      {"/files/0/slices/0/dim", 2, "its dim"},
      {"/files/0/slices/0/count", 9, "its count"},
      {"/files/0/slices/0/count", 7, "leave a gap"},
      {"/files/0/slices/0/offset", INT64_MAX, "its offset"},
      {"/files/0/slices/0/offset", 2, "alignment"},
      {"/files/1/slices/0/first", 1, "overlap"},
      {"/files/1/slices", json::array(), "leave out its end"}};
  for (const auto& [pointer, value, message] : cases) {
    json changed = good;
    changed[json::json_pointer(pointer)] = value;
    EXPECT_THAT(rejection([&] { trainer::parse_manifest(changed.dump(), "m"); }),
                HasSubstr(message))
        << pointer;
  }
}

TEST(StepLog, KeepsItsRowsUpToAStepHoweverTheFileEnds) {
  const Scratch scratch;
  const std::string two = "{\"step\":1}\n{\"step\":2}\n";
  const std::pair<std::string, std::string> cases[] = {
      {two + "{\"step\":3}\n", two},
      {two + "{\"step\":1", two},
      {two + std::string(9, '\0'), two},
      {two.substr(0, two.size() - 1), two},
      {"{\"step\":1}\r{\"step\":2}\r{\"step\":3}\r", "{\"step\":1}\r{\"step\":2}\r"},
      {"{\"step\":1}\r{\"step\":2}\n{\"step\":3}\n", "{\"step\":1}\r{\"step\":2}\n"},
      {"{\"step\": \"2\"}\n{\"step\": \"3\"}\n", "{\"step\": \"2\"}\n"},
      {"{\"step\" : 2.0}\n{\"step\" : 1e1}\n", "{\"step\" : 2.0}\n"},
      {"\xEF\xBB\xBF{\"step\": 2}\r\n\r\n{\"step\": 3}\r\n", "\xEF\xBB\xBF{\"step\": 2}\r\n"}};
  for (const auto& [before, after] : cases) {
    trainer::StepLog::keep_until(scratch.write("log", before), 2);
    EXPECT_EQ(bytes_of(scratch / "log"), after);
  }
}

TEST_F(Checkpoints, StoppingAfterEveryStepRepeatsTheLossesRoutingAndWeightsBitForBit) {
  for (const char* type : {"float32", "bfloat16"}) {
    const Words flags{"--training.mixed_precision_param", type};
    for (int step = 1; step <= 6; ++step) {
      const std::string rows = step > 1 ? bytes_of(scratch / "out/metrics.jsonl") : "";
      ASSERT_THAT(run(flags + Words{fmt::format("--training.steps={}", step), "--validation.freq=1",
                                    "--checkpoint.async_mode", step % 2 ? "async" : "disabled"}),
                  saves_a_model());
      EXPECT_THAT(bytes_of(scratch / "out/metrics.jsonl"), ::testing::StartsWith(rows));
    }
    expect_the_same_as_uninterrupted(flags + Words{"--validation.freq=1"});
    EXPECT_THAT(names("out/checkpoint"), ElementsAre("step-4", "step-5", "step-6"));
    for (const char* folder : {"out", "whole"}) fs::remove_all(scratch / folder);
  }
}

TEST_F(Checkpoints, AutoFollowsTheProcessorButARunGoesOnInItsOwnDtype) {
  const Words automatic{"--training.mixed_precision_param=auto"};
  const auto said = [](const std::string& dtype) {
    return AllOf(HasSubstr("  " + dtype + "  "), saves_a_model());
  };
  const std::string usual = kernels::simd::has_bfloat16_instructions() ? "bfloat16" : "float32";
  EXPECT_THAT(run(automatic, "new"), said(usual));
  for (const std::string dtype : {"float32", "bfloat16"}) {
    run({"--training.mixed_precision_param", dtype, "--training.steps=2"}, dtype);
    EXPECT_THAT(run(automatic + Words{"--training.steps=4"}, dtype), said(dtype));
    fs::copy(scratch / dtype, scratch / (dtype + "-done"), fs::copy_options::recursive);
    fs::remove_all(scratch / (dtype + "-done/checkpoint"));
    EXPECT_THAT(run(automatic + Words{"--training.steps=4"}, dtype + "-done"),
                HasSubstr("holds this run, finished"));
    EXPECT_THAT(run(automatic + Words{"--checkpoint.allow_changes=training"}, dtype), said(dtype));
  }
}

TEST_F(Checkpoints, ARunThatHasRolledBackKeepsItsDtypeOnceThatStepIsGone) {
  for (const std::string dtype : {"float32", "bfloat16"}) {
    const Words named{"--training.mixed_precision_param", dtype, "--checkpoint.interval=1"};
    const Words back{"--checkpoint={load_step: 1, keep_latest_k: 2}"};
    run(named + Words{"--training.steps=2"}, dtype);
    run(named + back + Words{"--training.steps=4"}, dtype);
    ASSERT_FALSE(fs::exists(scratch / dtype / "checkpoint/step-1"));
    EXPECT_THAT(
        run(back + Words{"--training={steps: 5, mixed_precision_param: auto}"}, dtype),
        AllOf(HasSubstr("  " + dtype + "  "), HasSubstr("has rolled back to step 1 already")));
  }
}

TEST_F(Checkpoints, EachHoldsItsOwnStepsBiasAndNoStepDrawsARandomNumber) {
  run({"--checkpoint={interval: 1, keep_latest_k: 0, async_mode: async}"});
  const trainer::Inputs inputs(job({}), 1);
  trainer::Trainer live(inputs, {});
  const Tensor random_state = at::detail::getDefaultCPUGenerator().get_state();
  for (int step = 1; step <= 6; ++step) {
    live.step();
    CheckpointReader reader(scratch / fmt::format("out/checkpoint/step-{}", step));
    const Tensor bias = read_slice(reader, Slice::whole("expert_bias", {2, 8}));
    EXPECT_TRUE(bias.equal(live.expert_bias().flatten()) && bias.any().item<bool>()) << step;
  }
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(random_state));
}

TEST_F(Checkpoints, AChangedJobIsRefusedWithEveryDifferenceUnlessItIsAllowed) {
  run({"--training.steps=2"});
  const Words changed{"--optimizer.lr=0.01", "--data.train", scratch / "valid.npy"};
  EXPECT_THAT(run(changed),
              AllOf(refused("optimizer.lr was 0.0008 and is 0.01"), HasSubstr("data.train was")));
  EXPECT_THAT(run(changed + Words{"--checkpoint.allow_changes=data"}),
              AllOf(refused("optimizer.lr"), Not(HasSubstr("data.train"))));
  EXPECT_THAT(run({"--checkpoint.allow_changes=optimiser.lr"}), refused("is 'optimizer.lr'"));
  EXPECT_THAT(run({"--checkpoint.allow_changes=model", "--model.config.num_hidden_layers=1"}),
              refused("has no place"));
  EXPECT_THAT(run({"--checkpoint.allow_changes=model", "--model.config.hidden_size=16"}),
              refused("has shape [300, 32]"));
  EXPECT_THAT(run({"--training.steps=1"}), refused("beyond training.steps = 1"));
  EXPECT_THAT(names("out/checkpoint"), ElementsAre("step-2"));

  fs::rename(scratch / "train.npy", scratch / "moved.npy");
  EXPECT_THAT(run({"--data.train", scratch / "moved.npy", "--training.local_batch_size=2",
                   "--training.steps=3", "--activation_checkpoint.mode=full", "--validation.freq=5",
                   "--metrics.log_freq=3", "--checkpoint.export_dtype=bfloat16"}),
              AllOf(HasSubstr("resuming from"), Not(HasSubstr("differs")), saves_a_model()));
  EXPECT_THAT(run(changed + Words{"--checkpoint.allow_changes=[data, optimizer.lr]"}),
              AllOf(HasSubstr("from here on the job differs"), saves_a_model()));
  EXPECT_THAT(run(changed), HasSubstr("holds this run, finished"));
}

TEST_F(Checkpoints, AKeyThatTheSavedJobLacksHadItsDefault) {
  json record = trainer::recorded_job({job({}), 1});
  record["optimizer"].erase("beta1");
  record["model"]["config"].erase("rms_norm_eps");
  EXPECT_EQ(describe(trainer::find_changes(record, {job({}), 1}, 0)), "");
  EXPECT_EQ(describe(trainer::find_changes(record, {job({"--optimizer.beta1=0.5"}), 1}, 0)),
            "optimizer.beta1 was 0.9 and is 0.5");
}

TEST_F(Checkpoints, ADamagedOneIsNamedAndSetAsideAndTheOneBeforeIsUsed) {
  ASSERT_THAT(run({}, "whole"), saves_a_model());
  const fs::path newest = scratch / "out/checkpoint/step-6";
  const fs::path shard = newest / "rank-00000.safetensors";
  const std::pair<std::function<void()>, const char*> harms[] = {
      {[&] { flip_a_bit(shard, fs::file_size(shard) - 200); }, "safetensors does not match"},
      {[&] { fs::resize_file(shard, 5000); }, "has 5000 bytes"},
      {[&] { fs::remove(shard); }, "safetensors is missing"},
      {[&] { flip_a_bit(newest / "config.json", 30); }, "config.json does not match"},
      {[&] { fs::remove(newest / "manifest.json"); }, "manifest.json is missing"},
      {[&] { fs::resize_file(newest / "manifest.json", 900); }, "not valid JSON"},
      {[&] {
         flip_a_bit(newest / "manifest.json",
                    bytes_of(newest / "manifest.json").find("\"samples\": ") + 11);
       },
       "manifest.json does not match"}};
  fs::copy(scratch / "whole", scratch / "out", fs::copy_options::recursive);
  for (const auto& [harm, message] : harms) {
    harm();
    fs::remove_all(scratch / "out/model");
    EXPECT_THAT(run(), AllOf(HasSubstr("step-6 is damaged"), HasSubstr(message),
                             HasSubstr("step-4\n"), saves_a_model()));
    expect_the_same_run(scratch / "out", scratch / "whole");
  }
  EXPECT_EQ(names("out/checkpoint").size(), 3 + std::size(harms));
  EXPECT_TRUE(fs::exists(scratch / "out/checkpoint/damaged-step-6/manifest.json"));
}

TEST_F(Checkpoints, NothingMovesIfAllAreDamagedOrOneIsOfALaterVersion) {
  run({"--training.steps=2"});
  const fs::path manifest = scratch / "out/checkpoint/step-2/manifest.json";
  flip_a_bit(manifest.parent_path() / "rank-00000.safetensors", 50'000);
  EXPECT_THAT(run(), refused("every checkpoint"));
  json later = read_json_object(manifest);
  later["version"] = 2;
  write_json(manifest, later);
  EXPECT_THAT(run(), AllOf(refused("format version 2"), Not(HasSubstr("damaged"))));
  EXPECT_THAT(names("out/checkpoint"), ElementsAre("step-2"));
  EXPECT_EQ(read_json_lines(scratch / "out/metrics.jsonl").size(), 2);
}

TEST_F(Checkpoints, RollingBackToSkipBatchesKeepsWhatCameLaterAndHappensOnce) {
  run();
  const std::string rows = bytes_of(scratch / "out/metrics.jsonl");
  const Words skip{"--checkpoint.skip_batches=[4-5, 7]"};
  EXPECT_THAT(run(skip), refused("checkpoint.load_step"));
  EXPECT_THAT(run(skip + Words{"--training.steps=7"}), refused("has trained on batch 4"));
  EXPECT_THAT(rejection([&] { job({"--checkpoint.skip_batches=5-4"}); }),
              HasSubstr("'5-4' is neither"));
  EXPECT_THAT(run({"--checkpoint.load_step=3"}), refused("has only steps 2, 4 and 6"));

  const Words back = skip + Words{"--checkpoint.load_step=2"};
  EXPECT_THAT(run(back + Words{"--training.steps=4"}), HasSubstr("rolling back to step 2"));
  EXPECT_EQ(bytes_of(scratch / "out/rolled-back-to-2/metrics.jsonl"), rows);
  EXPECT_THAT(names("out/rolled-back-to-2/checkpoint"), ElementsAre("step-4", "step-6"));
  EXPECT_TRUE(fs::exists(scratch / "out/rolled-back-to-2/model/model.safetensors"));
  EXPECT_THAT(run(back), AllOf(HasSubstr("step-4\n"), HasSubstr("to step 2 already")));
  EXPECT_THAT(run(back), HasSubstr("holds this run, finished"));
  expect_the_same_as_uninterrupted(skip);

  std::vector<int> batches;
  for (const json& row : read_json_lines(scratch / "out/metrics.jsonl"))
    batches.push_back(row.value("batch", row["step"]));
  EXPECT_THAT(batches, ElementsAre(1, 2, 3, 6, 8, 9));

  EXPECT_THAT(run({"--checkpoint.load_step=2"}), HasSubstr("rolling back to step 2"));
  EXPECT_EQ(bytes_of(scratch / "out/model/model.safetensors"),
            bytes_of(scratch / "out/rolled-back-to-2/model/model.safetensors"));
}

TEST_F(Checkpoints, SkippedBatchesAreComparedUpToTheDataCursor) {
  const auto skipping = [&](const char* batches, const Words& flags = {}) {
    return run(Words{"--training.steps=2", "--checkpoint.skip_batches", batches} + flags);
  };
  ASSERT_THAT(skipping("[2-3, 3, 5]"), saves_a_model());  // It trains on batches 1 and 4.
  EXPECT_THAT(skipping("2-4"), refused("has trained on batch 4"));
  EXPECT_THAT(skipping("[2, 3, 5-9]"), HasSubstr("holds this run, finished"));
  EXPECT_THAT(skipping("2"), refused("checkpoint.skip_batches was [2-3, 3, 5] and is [2]"));

  EXPECT_THAT(skipping("5", {"--training.steps=3"}), refused("checkpoint.skip_batches was"));
  EXPECT_THAT(skipping("2-3", {"--training.steps=3"}),
              AllOf(HasSubstr("was to skip batch 5"), saves_a_model()));
  const Words allowed{"--training.steps=4", "--checkpoint.allow_changes=checkpoint.skip_batches"};
  EXPECT_THAT(skipping("[]", allowed), AllOf(HasSubstr("the job differs"), saves_a_model()));
  EXPECT_THAT(skipping("6", allowed), refused("has trained on batch 6"));
  EXPECT_THAT(skipping("7", allowed), HasSubstr("holds this run, finished"));
}

TEST_F(Checkpoints, ASkippedBatchGivesWayToTheNext) {
  run({"--optimizer.lr=0", "--moe.load_balance_coeff=0"}, "whole");
  run({"--optimizer.lr=0", "--moe.load_balance_coeff=0", "--checkpoint.skip_batches=1-2"});
  EXPECT_EQ(read_json_lines(scratch / "out/metrics.jsonl").at(0)["loss"],
            read_json_lines(scratch / "whole/metrics.jsonl").at(2)["loss"]);
}

TEST_F(Checkpoints, ABranchGoesOnFromAnotherRunAndThenFromItself) {
  run({}, "whole");
  const Words branch{"--checkpoint.initial_load_path", scratch / "whole/checkpoint/step-2"};
  EXPECT_THAT(run(branch + Words{"--training.steps=4"}), HasSubstr("branching from"));
  EXPECT_THAT(run({"--checkpoint.initial_load_path", scratch / "whole"}),
              refused("checkpoint.initial_load_path was"));
  fs::remove_all(branch[1]);
  EXPECT_THAT(run(branch), HasSubstr("resuming from"));
  EXPECT_EQ(read_json_lines(scratch / "out/metrics.jsonl").at(0)["step"], 3);
  EXPECT_EQ(bytes_of(scratch / "out/model/model.safetensors"),
            bytes_of(scratch / "whole/model/model.safetensors"));

  EXPECT_THAT(run(branch, "other"), refused("is not a folder"));
  EXPECT_FALSE(fs::exists(scratch / "other"));
  const Words newest{"--checkpoint.initial_load_path", scratch / "whole", "--training.steps=7"};
  EXPECT_THAT(run(newest + Words{"--checkpoint.load_step=4"}, "other"),
              AllOf(refused("rolls back the job's own run"), HasSubstr("checkpoint/step-4")));
  EXPECT_FALSE(fs::exists(scratch / "other"));
  EXPECT_THAT(run(newest + Words{"--optimizer.lr=0.01"}, "other"),
              AllOf(HasSubstr("step-6\n"), HasSubstr("optimizer.lr was"), saves_a_model()));
  EXPECT_THAT(run(branch + Words{"--checkpoint.load_step=4"}),
              AllOf(HasSubstr("rolling back to step 4"), HasSubstr("out/checkpoint/step-4\n")));
}

TEST_F(Checkpoints, AFinishedRunIsCompletedOrMadeLongerAndItsResultsReplaced) {
  const Words stretching{"--lr_scheduler.total_steps=null"};
  const Words flags = stretching + Words{"--quantize={enable: true, iters: 0, nsamples: 4}"};
  run(flags + Words{"--training.steps=4"});
  const std::string weights = bytes_of(scratch / "out/model/model.safetensors");
  const std::string quantized = bytes_of(scratch / "out/quantized/model.safetensors");
  fs::remove_all(scratch / "out/model");
  EXPECT_THAT(run(flags + Words{"--training.steps=4"}),
              AllOf(Not(HasSubstr("loss:")), saves_a_model()));
  EXPECT_EQ(bytes_of(scratch / "out/model/model.safetensors"), weights);

  EXPECT_THAT(run(stretching), HasSubstr("the rate goes from 2.67e-04 to 3.20e-04 at step 5"));
  EXPECT_NE(bytes_of(scratch / "out/model/model.safetensors"), weights);
  EXPECT_FALSE(fs::exists(scratch / "out/quantized"));
  EXPECT_EQ(bytes_of(scratch / "out/outdated-quantized/model.safetensors"), quantized);
  run(flags + Words{"--checkpoint.export_dtype=float16"});
  EXPECT_EQ(read_json_object(scratch / "out/model/config.json")["dtype"], "float16");
  EXPECT_THAT(names("out"),
              ElementsAre("checkpoint", "compile.json", "config.yaml", "metrics.jsonl", "model",
                          "outdated-quantized", "quantized", "run.json", "validation.jsonl"));

  run({"--checkpoint.enable=false", "--training.steps=1"}, "bare");
  EXPECT_THAT(run({}, "bare"), refused("no checkpoint to go on from"));
}

TEST_F(Checkpoints, TheStateOfAGpuIsSavedInEitherModeAndLoadedThereOrOnTheCpu) {
  const Words small{"--training={seq_len: 4, global_batch_size: 2, mixed_precision_param: float32}",
                    "--model.config={num_hidden_layers: 1, moe_intermediate_size: 8}",
                    "--data.validation=[]", "--checkpoint.async_mode"};
  for (const auto& [mode, steps] :
       {std::pair("async", "--training.steps=1"), {"disabled", "--training.steps=2"}})
    trainer::run_job({job(small + Words{mode, steps}), 1, 1, simulated_gpu()}, world());
  for (const char* folder : {"out", "whole"}) run(small + Words{"disabled"}, folder);
  expect_a_close_run(scratch / "out", scratch / "whole");
}

TEST_F(Checkpoints, TheyComeByTimeTooButNeverOfAStepThatWasNotFinite) {
  run({"--checkpoint={interval: 100, interval_minutes: 1e-9}", "--training.steps=3"});
  EXPECT_THAT(names("out/checkpoint"), ElementsAre("step-1", "step-2", "step-3"));
  // The first update leaves weights that are finite, and too large for the next loss to be.
  EXPECT_THAT(run({"--checkpoint={interval: 1, async_mode: async}", "--optimizer.lr=1e30"}, "wild"),
              HasSubstr("status 1: the"));
  EXPECT_THAT(names("wild/checkpoint"), ElementsAre("step-1"));
}

TEST_F(Checkpoints, ASlowJobSavesProvisionallyAndKeepsNoMoreForIt) {
  for (const char* keep : {"--checkpoint.keep_latest_k=2", "--checkpoint.keep_latest_k=0"}) {
    trainer::Job slow = job({"--checkpoint.interval=3", keep});
    slow.checkpoint.provisional_minutes = 1e-9;
    ::testing::internal::CaptureStderr();
    trainer::run_job(slow, world());
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("step-5 in"));
    EXPECT_THAT(names("out/checkpoint"), ElementsAre("step-3", "step-6"));
    fs::remove_all(scratch / "out");
  }
}

TEST_F(Checkpoints, AFullDiskIsAClearErrorThatHarmsNothingSaved) {
  run({"--training.steps=2"});
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{200'000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  for (const char* mode : {"disabled", "async"}) {
    setrlimit(RLIMIT_FSIZE, &small);
    const std::string log = run({"--checkpoint.keep_latest_k=1", "--checkpoint.async_mode", mode});
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(log, AllOf(HasSubstr("status 1: cannot save"), HasSubstr("File too large")));
    EXPECT_THAT(names("out/checkpoint"), ElementsAre("step-2"));
  }
  run();
  expect_the_same_as_uninterrupted();
}

TEST_F(Checkpoints, TooLittleDiskDrawsAWarningAndALiveJobsFolderIsRefused) {
  const trainer::Inputs endless(
      job({"--training.steps=2e9", "--checkpoint={interval: 1, keep_latest_k: 0}"}), 1);
  trainer::RunFolder folder(endless);
  ::testing::internal::CaptureStderr();
  folder.begin();
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("GiB of disk space free"));
  EXPECT_THAT(run(), refused(fmt::format("a job that is running (process {} on", getpid())));
}

TEST_F(Checkpoints, AnExportIsTheRunsModelInShardsOfAnyType) {
  run({"--data.train", scratch.write("text.txt", std::string(999, 'a')), "--data.validation=[]"});
  fs::rename(scratch / "out/checkpoint/step-6", scratch / "alone");
  const auto want = formats::read_safetensors(scratch / "out/model/model.safetensors");
  trainer::ExportSettings settings{scratch / "hf", parallel::kAutoDtype, "100kB",
                                   /*overwrite=*/true};
  for (const auto& [name, dtype] :
       {std::pair("auto", at::kFloat), {"bf16", at::kBFloat16}, {"float16", at::kHalf}}) {
    settings.options().read_flags(Words{"--dtype", name});
    trainer::export_checkpoint(scratch / "alone", settings);
    const json index = read_json_object(scratch / "hf/model.safetensors.index.json");
    ASSERT_EQ(index["weight_map"].size(), want.size());
    std::set<std::string> shards;
    for (const auto& [tensor, shard] : index["weight_map"].items()) {
      shards.insert(shard);
      EXPECT_TRUE(close(formats::read_safetensors(scratch / "hf" / shard).at(tensor),
                        want.at(tensor).to(dtype), 0));
    }
    EXPECT_GT(shards.size(), 2);
    EXPECT_EQ(names("hf").size(), shards.size() + names("out/model").size()) << "none is stale";
    EXPECT_EQ(models::LoadedModel(scratch / "hf", "model").stored_dtype, dtype);
  }
  EXPECT_EQ(bytes_of(scratch / "hf/tokenizer.json"),
            bytes_of(scratch / "out/model/tokenizer.json"));

  const auto refusal = [&](const char* source, const trainer::ExportSettings& with) {
    return rejection([&] { trainer::export_checkpoint(scratch / source, with); });
  };
  EXPECT_THAT(refusal("out", {scratch / "hf"}), HasSubstr("--overwrite"));
  EXPECT_THAT(refusal("out", {scratch / "alone"}), HasSubstr("is a checkpoint"));
  EXPECT_THAT(refusal("hf", {scratch / "new"}), HasSubstr("is no checkpoint"));
  EXPECT_THAT(refusal("out", {scratch / "new", parallel::kAutoDtype, "big"}),
              HasSubstr("--max_shard_size"));
  flip_a_bit(scratch / "alone/rank-00000.safetensors", 50'000);
  EXPECT_THAT(refusal("alone", {scratch / "new"}), HasSubstr("does not match its checksum"));
  flip_a_bit(scratch / "out/checkpoint/step-4/rank-00000.safetensors", 50'000);
  EXPECT_THAT(refusal("out", {scratch / "new"}), HasSubstr("name an earlier checkpoint/step-N"));
  EXPECT_FALSE(fs::exists(scratch / "new"));
}

// Two tensor-parallel ranks wrote it. It must never be made again: a new format gets a new folder.
TEST_F(Checkpoints, OneOfFormatVersion1ResumesAndExports) {
  const fs::path kept = "tests/trainer/format_1";
  fs::create_directories(scratch / "out");
  fs::copy(kept / "checkpoint", scratch / "out/checkpoint", fs::copy_options::recursive);
  formats::write_npy(scratch / "ids.npy", at::arange(401, at::kInt).square().remainder(31));
  trainer::run_job(
      trainer::read_job(kept / "job.yaml", Words{"--data.train", scratch / "ids.npy",
                                                 "--job.dump_folder", scratch / "out"}),
      world());
  const std::vector<json> got = read_json_lines(scratch / "out/metrics.jsonl");
  const std::vector<json> want = read_json_lines(kept / "later_steps.jsonl");
  ASSERT_EQ(got.size(), want.size());
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_NEAR(got[i]["loss"], want[i]["loss"], 1e-5);
    for (const char* key : {"step", "expert_load"}) EXPECT_EQ(got[i][key], want[i][key]);
  }
  trainer::export_checkpoint(kept, {scratch / "hf"});
  EXPECT_EQ(models::LoadedModel(scratch / "hf", "model").model->config().hidden_size, 8);
}

}  // namespace
}  // namespace switchyard::test
