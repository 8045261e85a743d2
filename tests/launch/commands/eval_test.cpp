// eval, and the flags of quantize that only the command has.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/launch/jobs.h"
#include "tests/trainer/runs.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

// The most memory that a command held, if it succeeded. The child of posix_spawn would count this
// process's peak as its own, and one of fork only what this process holds now.
std::optional<int64_t> peak_bytes_of(Words command) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  const pid_t child = fork();
  if (child == 0) _exit(execv(words[0], words.data()));
  int status = -1;
  rusage usage{};
  wait4(child, &status, 0, &usage);
  return status == 0 ? std::optional<int64_t>(usage.ru_maxrss * 1024) : std::nullopt;
}

class EvalCommand : public ::testing::Test {
 protected:
  // A model with the byte tokeniser, and a context of 32 unless the flags change it.
  std::string make_model(const std::string& name, const Words& flags = {}) {
    const Words job{"--compile.enable=false", "--training.steps=1", "--data.train=" + text,
                    "--data.validation=" + text, "--job.dump_folder=" + (scratch / name).string()};
    trainer::run_job(tiny_job(scratch, job + flags), world());
    return scratch / name / "model";
  }
  static ProcessResult run(const Words& words) { return run_process(Words{program()} + words); }
  static nlohmann::json score(const Words& flags) {
    const std::string output = run(Words{"eval", "--json"} + flags).output;
    return nlohmann::json::parse(output.substr(output.find('{')));  // After any line of the log.
  }

  Scratch scratch;
  std::string text = scratch.write("a.txt", std::string(150, 'a') + std::string(150, 'b'));
};

TEST_F(EvalCommand, TheWindowFitsBothModelsAndWhatItLeavesOutIsCounted) {
  const std::string model = make_model("long");
  const std::string brief = make_model("brief", {"--model.config.max_position_embeddings=16"});
  const nlohmann::json alone =
      score({"--model_name", model, "--dataset", text, "--device_map=cpu"});
  EXPECT_EQ(alone["seqlen"], 32);
  EXPECT_EQ(alone["tokens"], 288);
  EXPECT_EQ(alone["tokens_left_out"],
            12);  // An end token follows the text, whose first is no label.
  EXPECT_EQ(score({"--model", model, "--dataset", text, "--reference", brief})["seqlen"], 16);
  EXPECT_THAT(run({"eval", "--model", model, "--dataset", text, "--seqlen=64"}).output,
              HasSubstr("--seqlen 64 exceeds the max_position_embeddings = 32"));
}

TEST_F(EvalCommand, NoCommandHoldsTheLogitsOfAWholeWindow) {
  constexpr int64_t kVocabulary = 1 << 18;
  constexpr int64_t kWindow = 1024;
  const std::string model = make_model(
      "out", {fmt::format("--model.config={{vocab_size: {}, max_position_embeddings: {}}}",
                          kVocabulary, kWindow),
              "--checkpoint.enable=false", "--data.validation=null"});
  const std::string one = scratch.write("one.txt", std::string(kWindow, 'a'));
  const std::string two = scratch.write("two.txt", std::string(2 * kWindow, 'a'));
  for (const Words& words : {Words{"eval", "--dataset", one, "--reference", model},
                             Words{"quantize", "--dataset", two, "--recipe=rtn",
                                   "--disable_torch_compile", "--output_dir", scratch / "q"}}) {
    const std::optional<int64_t> peak =
        peak_bytes_of(Words{program()} + words + Words{"--model", model, "--device=cpu"});
    ASSERT_TRUE(peak) << words[0];
    EXPECT_LT(peak, kWindow * kVocabulary * sizeof(float)) << words[0];
  }
}

TEST_F(EvalCommand, AReferenceWhoseIdsMeanOtherTextIsRefused) {
  const std::string model = make_model("out");
  fs::copy(model, scratch / "other");
  nlohmann::json tokenizer = read_json_object(scratch / "other/tokenizer.json");
  const Words flags{"eval", "--model", model, "--dataset", text, "--reference", scratch / "other"};
  scratch.write("other/tokenizer.json", tokenizer.dump(4));
  EXPECT_THAT(run(flags).output, HasSubstr("kl: 0.000000"));
  std::swap(tokenizer["model"]["vocab"]["a"], tokenizer["model"]["vocab"]["b"]);
  scratch.write("other/tokenizer.json", tokenizer.dump());
  const ProcessResult result = run(flags);
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.output, HasSubstr(R"(its token 97 is "b", not "a")"));
}

TEST_F(EvalCommand, CommasSeparateDatasetsUnlessTheyAreInAName) {
  const std::string model = make_model("out");
  const std::string other = scratch.write("b.txt", std::string(99, 'c'));
  const auto tokens = [&](const std::string& dataset) {
    return score({"--model", model, "--dataset", dataset, "--seqlen=1"})["tokens"];
  };
  EXPECT_EQ(tokens(text + "," + other), 400);
  EXPECT_EQ(tokens(scratch.write("c,d.txt", "twelve bytes")), 12);
}

TEST_F(EvalCommand, QuantizeTakesACommandLineOfAutoRounds) {
  const Words flags{
      "quantize",          "--model_name",        make_model("out"), "--dataset",
      text + "," + text,   "--output_dir",        scratch / "q",     "--iters=0",
      "--disable_opt_rtn", "--low_gpu_mem_usage", "--data_type=int", "--fp_layers=o_proj"};
  const ProcessResult result = run(
      flags + Words{"--device=0", "--enable_torch_compile", "--format=auto_round:auto_gptq,fake"});
  EXPECT_EQ(result.status, 0) << result.output;
  EXPECT_THAT(names_in(scratch / "q"), ElementsAre("auto-round", "fake"));
  EXPECT_THAT(run(flags + Words{"--device_map=0,1"}).output, HasSubstr("switchyard launch"));
}

TEST_F(EvalCommand, QuantizeNeedsADatasetOnlyToTune) {
  const Words flags{"quantize", "--model", make_model("out"), "--output_dir", scratch / "q"};
  const ProcessResult refused = run(flags);
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.output, HasSubstr("--dataset is missing; give some text to tune on"));
  EXPECT_FALSE(fs::exists(scratch / "q"));

  const ProcessResult converted = run(flags + Words{"--format=gguf:f16"});
  EXPECT_EQ(converted.status, 0) << converted.output;
  EXPECT_THAT(converted.output, HasSubstr("KL was not measured"));
  EXPECT_THAT(names_in(scratch / "q"), ElementsAre("model.gguf", "quantize.json"));

  const ProcessResult launched = run(Words{"launch", "--nproc-per-node=2"} + flags +
                                     Words{"--format=gguf:q4_0", "--iters=0", "--overwrite"});
  EXPECT_EQ(launched.status, 0) << launched.output;
  EXPECT_EQ(read_json_object(scratch / "q/quantize.json")["format"], "gguf:q4_0");
}

}  // namespace
}  // namespace switchyard::test
