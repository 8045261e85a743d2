// The program as users start it.
#include "base/process.h"
#include "base/text.h"
#include "formats/safetensors.h"
#include "tests/launch/jobs.h"

namespace switchyard::test {
namespace {

using nlohmann::json;

ProcessResult switchyard(const Words& arguments) {
  return run_process(Words{program()} + arguments);
}

class Command : public ::testing::Test {
 protected:
  ProcessResult train(int ranks, const Words& flags = {}) const {
    const Words launch =
        ranks == 1 ? Words{} : Words{"launch", "--nproc-per-node", std::to_string(ranks)};
    return switchyard(launch + Words{"train", job} + flags);
  }

  std::string folder_flag(const std::string& name) const {
    return "--job.dump_folder=" + (scratch / name).string();
  }

  json region(const std::string& folder, const std::string& name) const {
    for (const json& entry :
         json(read_json_object(scratch / folder / "compile.json").at("regions"))) {
      if (entry["name"] == name) return entry;
    }
    return {};
  }

  // Every file under `folder`, with its bytes.
  std::map<fs::path, std::string> contents(const std::string& folder) const {
    std::map<fs::path, std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(scratch / folder)) {
      files[entry] = entry.is_directory() ? "" : std::string(MappedFile(entry).bytes());
    }
    return files;
  }

  Scratch scratch;
  std::string job = write_tiny_job(scratch);
};

#define ASSERT_SUCCEEDS(command)              \
  {                                           \
    const ProcessResult done = command;       \
    ASSERT_EQ(done.status, 0) << done.output; \
  }

// Status 2, and one line that has `message` in it.
void expect_refusal(const ProcessResult& result, const std::string& message) {
  EXPECT_EQ(result.status, 2) << result.output;
  EXPECT_THAT(result.output, AllOf(::testing::StartsWith("error: "), HasSubstr(message)));
  EXPECT_EQ(std::ranges::count(result.output, '\n'), 1) << result.output;
}

const Words kExpertParallel{"--parallelism.expert_parallel_degree=2",
                            "--activation_checkpoint.mode=full"};

TEST_F(Command, EveryLauncherAndLayoutGivesTheSameRun) {
  ASSERT_SUCCEEDS(train(1, {folder_flag("one"), "--compile.enable=false"}));
  ASSERT_SUCCEEDS(train(4, kExpertParallel + Words{folder_flag("four")}));
  const Words two = has_mpi() ? mpirun() + Words{"-n", "2", program()}
                              : Words{program(), "launch", "--nproc-per-node=2"};
  ASSERT_SUCCEEDS(run_process(two + Words{"train", job, folder_flag("two")} + kExpertParallel));

  const auto want = read_json_lines(scratch / "one/metrics.jsonl");
  const auto weights = formats::read_safetensors(scratch / "one/model/model.safetensors");
  for (const char* other : {"two", "four"}) {
    const auto got = read_json_lines(scratch / other / "metrics.jsonl");
    ASSERT_EQ(got.size(), 4);
    for (size_t i = 0; i < got.size(); ++i) {
      EXPECT_EQ(got[i]["step"], i + 1);
      EXPECT_NEAR(got[i]["loss"], want[i]["loss"], 1e-5);
      for (const char* key : {"grad_norm", "lr", "step_seconds", "tokens_per_second", "mfu",
                              "peak_rss_mb", "aux_loss"}) {
        EXPECT_GT(got[i].at(key), 0) << key;
      }
    }
    EXPECT_EQ(read_json_lines(scratch / other / "validation.jsonl").at(0)["step"], 4);
    for (const auto& [name, tensor] :
         formats::read_safetensors(scratch / other / "model/model.safetensors")) {
      EXPECT_TRUE(close(tensor, weights.at(name), 1e-3)) << name;
    }
  }
}

TEST_F(Command, RoutedTokensRecompileOnlyWithoutTheMark) {
  ASSERT_SUCCEEDS(train(2, kExpertParallel + Words{folder_flag("marked")}));
  for (const char* name :
       {"block.before", "block.experts", "block.after", "loss", "block.experts/eval"}) {
    EXPECT_EQ(region("marked", name)["traces"], 1) << name;
    EXPECT_EQ(region("marked", name)["fallbacks"], 0) << name;
  }
  EXPECT_LT(region("marked", "block.experts")["rows_min"],
            region("marked", "block.experts")["rows_max"]);

  ASSERT_SUCCEEDS(train(
      2, kExpertParallel + Words{folder_flag("unmarked"), "--compile.mark_routed_tokens=false",
                                 "--compile.shapes=static", "--compile.recompile_limit=2"}));
  const json experts = region("unmarked", "block.experts");
  EXPECT_EQ(experts["traces"], 3);
  EXPECT_GT(experts["fallbacks"], 0);
  EXPECT_THAT(experts["recompiles"][0]["reason"].get<std::string>(),
              HasSubstr("dimension 0 of argument"));
  EXPECT_NEAR(read_json_lines(scratch / "unmarked/metrics.jsonl").back()["loss"],
              read_json_lines(scratch / "marked/metrics.jsonl").back()["loss"], 1e-5);

  ASSERT_SUCCEEDS(train(
      2, kExpertParallel + Words{folder_flag("automatic"), "--compile.mark_routed_tokens=false"}));
  EXPECT_THAT(region("automatic", "block.experts")["recompiles"].size(), ::testing::AnyOf(1, 2));
  EXPECT_EQ(region("automatic", "block.experts")["fallbacks"], 0);
}

TEST_F(Command, BadInputIsOneLineOnAnyNumberOfRanksAndLeavesOutputWhole) {
  ASSERT_SUCCEEDS(train(1, {"--compile.enable=false"}));
  fs::copy(scratch / "out/model", scratch / "cut");
  fs::resize_file(scratch / "cut/model.safetensors", 100'000);
  const auto before = contents("out");
  const std::string text = scratch.write("text.txt", std::string(200, 'a'));
  const std::string model = "--model.path=" + (scratch / "out/model").string();
  const std::pair<Words, const char*> cases[] = {
      {{"--training.step=3"}, "the nearest is 'training.steps'"},
      {{"--nproc-per-node=2"}, "before the command"},
      {{"--optimizer.lr=fast"}, "optimizer.lr"},
      {{"--data.train=absent.txt"}, "absent.txt"},
      {{"--data.train", scratch.write("empty.txt", "")}, "is empty"},
      {{"--parallelism.expert_parallel_degree=2", "--model.config.num_experts=7"},
       "num_experts = 7"},
      {{"--model.config.vocab_size=100"}, "vocab_size = 100"},
      {{"--model.path", scratch / "cut", "--optimizer.lr=1e-4"}, "truncated"},
      {{model}, "optimizer.lr must be set"},
      {{model, "--data.train", text}, "data.tokenizer"},
      {{"--optimizer.lr=0.5"}, "optimizer.lr was 0.0008 and is 0.5"},
      {{"--data.train", scratch / "valid.npy"}, "data.train was"},
      {{"--job.dump_folder", text}, "is a file"},
      {{"--job.dump_folder=/proc/run"}, "cannot be written"},
      {{"--job.dump_folder", scratch.write("mine/config.yaml", "a: 1").parent_path()},
       "would replace it"}};
  for (const auto& [flags, message] : cases) expect_refusal(train(2, flags), message);
  expect_refusal(train(1, {"--training.step=3"}), "training.step");
  const std::pair<fs::path, const char*> no_models[] = {
      {scratch / "out", "its final model is"},
      {fs::directory_iterator(scratch / "out/checkpoint")->path(), "switchyard export"},
      {scratch.write("gguf/model.gguf", "GGUF"), "llama-cli"},
      {scratch / "gguf", "llama-cli"}};
  for (const auto& [path, message] : no_models)
    expect_refusal(switchyard({"generate", "--model", path, "--prompt=a"}), message);
  expect_refusal(switchyard({"trian"}), "the nearest is 'train'");
  expect_refusal(switchyard({"launch", "--node-rank", "2", "train", job}), "--nnodes");
  EXPECT_EQ(contents("out"), before);
}

TEST_F(Command, TheSavedJobRunsAgainAndAFinishedRunIsOnlyCompleted) {
  ASSERT_SUCCEEDS(train(1));
  const auto model = contents("out/model");
  const std::string saved = scratch / "out/config.yaml";
  ASSERT_SUCCEEDS(switchyard({"train", saved, folder_flag("again")}));
  EXPECT_EQ(MappedFile(scratch / "again/model/model.safetensors").bytes(),
            model.at(scratch / "out/model/model.safetensors"));

  const Words quantize{"--quantize.enable", "--quantize.iters=2", "--quantize.nsamples=8",
                       "--quantize.group_size=32"};
  const ProcessResult completed = train(2, quantize);
  EXPECT_THAT(completed.output, AllOf(HasSubstr("finished"), HasSubstr("round-to-nearest")));
  EXPECT_EQ(contents("out/model"), model);
  const auto everything = contents("out");
  ASSERT_SUCCEEDS(train(1, quantize));
  expect_refusal(train(1, quantize + Words{"--quantize.bits=2"}), "quantize.overwrite");
  EXPECT_EQ(contents("out"), everything);
  EXPECT_TRUE(trainer::read_job(saved, {}).quantize_enable);

  fs::resize_file(scratch / "out/model/model.safetensors", 100'000);
  expect_refusal(train(1), "truncated");
}

TEST_F(Command, ADivergingRunFailsOnceAndSavesNoModel) {
  for (const char* steps : {"--training.steps=4", "--training.steps=1"}) {
    const ProcessResult result = train(2, {steps, "--optimizer.lr=1e39", "--compile.enable=false"});
    EXPECT_EQ(result.status, 1);
    EXPECT_EQ(result.output.find("error: the"), result.output.rfind("error")) << result.output;
    EXPECT_FALSE(fs::exists(scratch / "out/model"));
  }
}

TEST_F(Command, LearnsTextThenQuantizesEvaluatesAndContinuesIt) {
  std::string text;
  for (int i = 0; i < 150; ++i) text += "the quick brown fox jumps. ";
  const std::string file = scratch.write("fox.txt", text);
  ASSERT_SUCCEEDS(train(1, {"--data.train", file, "--data.validation", file, "--training.steps=80",
                            "--optimizer.lr=1e-2"}));

  const std::string model = scratch / "out/model";
  const std::string small = scratch / "small";
  const Words quantize{"quantize", "--model",    model, "--dataset",    file, "--iters",
                       "5",        "--nsamples", "8",   "--group_size", "32", "--output_dir"};
  ASSERT_SUCCEEDS(switchyard(quantize + Words{small}));
  expect_refusal(switchyard(quantize + Words{small}), "--overwrite");
  expect_refusal(switchyard(quantize + Words{model, "--overwrite"}), "the model's own folder");
  ASSERT_SUCCEEDS(switchyard(quantize + Words{small, "--overwrite", "--bits", "8"}));

  const auto score = [&](const Words& flags) {
    return json::parse(
        switchyard(Words{"eval", "--dataset", file, "--seqlen", "16", "--json"} + flags).output);
  };
  EXPECT_NEAR(score({"--model", model})["loss"],
              read_json_lines(scratch / "out/validation.jsonl").back()["loss"], 1e-6);
  const json compared = score({"--model", small, "--reference", model});
  EXPECT_EQ(compared["tokens"], text.size() / 16 * 16);
  EXPECT_GT(compared["kl"], 0);
  EXPECT_LT(compared["kl"], 1e-3);
  const Words generate{"generate", "--model", small, "--prompt", "the q", "--max-new-tokens", "10"};
  EXPECT_EQ(switchyard(generate).output, "uick brown\n");
  EXPECT_THAT(switchyard(generate + Words{"--timings"}).output,
              AllOf(HasSubstr("prompt: 5 tokens"), HasSubstr("decoding: 9 tokens")));
}

TEST_F(Command, QuantizingOnSeveralRanksGivesWhatOneRankGets) {
  ASSERT_SUCCEEDS(train(1, {"--compile.enable=false"}));
  const auto quantize = [&](const std::string& ranks) {
    const ProcessResult result =
        switchyard({"launch", "--nproc-per-node", ranks, "quantize", "--model",
                    scratch / "out/checkpoint/step-4", "--dataset", scratch / "train.npy",
                    "--output_dir", scratch / ranks, "--format=fake", "--seqlen=16",
                    "--nsamples=16", "--iters=10", "--model_iters=10", "--min_expert_tokens=0",
                    "--layer_config={'0.mlp.experts.[4-7].': BF16}", "--enable_alg_ext",
                    "--disable_torch_compile"});
    EXPECT_EQ(result.status, 0) << result.output;
    return read_json_object(scratch / ranks / "quantize.json");
  };
  const json alone = quantize("1");
  const json together = quantize("3");  // Two divide the batch and the experts, and one idles.
  for (const char* key : {"/blocks/0/loss", "/blocks/1/loss", "/model/kl", "/kl"}) {
    const json::json_pointer at(key);
    EXPECT_NEAR(together[at].get<double>() / alone[at].get<double>(), 1, 0.02) << key;
  }
}

TEST_F(Command, VerifyStartsTheLayoutsRanksComparesEachTensorAndWritesNothing) {
  const ProcessResult result = switchyard(
      {"verify", job, "--parallelism={tensor_parallel_degree: 2, expert_parallel_degree: 2}"});
  ASSERT_EQ(result.status, 0) << result.output;
  EXPECT_THAT(result.output,
              AllOf(HasSubstr("ranks: 2 (expert 2, tensor 2)"), HasSubstr("They agree"),
                    HasSubstr("after step 3"),
                    ::testing::ContainsRegex(
                        "model.layers.1.mlp.experts.up_proj.weight +[1-9].[0-9]e-0[678] ")));
  EXPECT_FALSE(fs::exists(scratch / "out"));
}

// In a deep model with large weights, one rounding flips a choice and that flips many more.
TEST_F(Command, VerifyFailsWhereTheTwoRunsPart) {
  const ProcessResult result = switchyard(
      {"verify", job, "--parallelism.tensor_parallel_degree=2", "--compile.enable=false",
       "--training.mixed_precision_param=bfloat16",
       "--model.config={initializer_range: 1, num_hidden_layers: 16}", "--debug.verify_steps=1"});
  EXPECT_EQ(result.status, 1) << result.output;
  EXPECT_THAT(result.output, AllOf(HasSubstr("They DIFFER"), HasSubstr("went to another expert")));
}

TEST_F(Command, HelpListsOptionsWithTheirDefaults) {
  EXPECT_THAT(switchyard({"train", "--help"}).output,
              HasSubstr("--training.seq_len  (default 2048)"));
  EXPECT_THAT(switchyard({"launch", "--standalone", "train", "--help"}).output,
              HasSubstr("--training.seq_len"));
  EXPECT_THAT(switchyard({"--help"}).output, HasSubstr("switchyard generate"));
}

TEST(Version, NamesWhatABugReportNeeds) {
  EXPECT_THAT(run_process({program(), "--version"}).output,
              AllOf(HasSubstr("commit"), HasSubstr("LibTorch 2."), HasSubstr("back ends: Gloo"),
                    HasSubstr("instruction set")));
}

}  // namespace
}  // namespace switchyard::test
