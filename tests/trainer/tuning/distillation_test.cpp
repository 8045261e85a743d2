#include "tests/trainer/tuning/trained_base.h"

namespace switchyard::test {
namespace {

class Distilling : public Checkpoints {
 protected:
  std::string teacher = train_base(scratch, "teacher", {"--debug.seed=1"});
  Words distill{"--distill.teacher", teacher};
};

TEST_F(Distilling, AModelHasNothingToLearnFromItself) {
  const Words itself{"--model.path", teacher, "--optimizer.lr=0", "--moe.load_balance_coeff=0"};
  ASSERT_THAT(run(distill + itself), AllOf(HasSubstr("objective: distill"), saves_a_model()));
  for (const nlohmann::json& row : read_json_lines(scratch / "out/metrics.jsonl")) {
    EXPECT_NEAR(row["loss"], 0, 1e-6);
    EXPECT_GT(row["cross_entropy"], 5);
  }
}

TEST_F(Distilling, ARunResumesWithTheSameTeacherWhereverItIs) {
  ASSERT_THAT(run(distill + Words{"--training.steps=2"}), saves_a_model());
  EXPECT_THAT(run({"--distill.teacher", train_base(scratch, "other")}),
              refused("distill.teacher was"));
  fs::rename(teacher, scratch / "moved");
  const Words moved{"--distill.teacher", scratch / "moved"};
  ASSERT_THAT(run(moved), AllOf(HasSubstr("resuming"), saves_a_model()));
  expect_the_same_as_uninterrupted(moved);
}

TEST_F(Distilling, APackedTeacherTeachesAdapters) {
  train_base(scratch, "packed",
             {"--quantize={enable: true, recipe: rtn, group_size: 32, disable_torch_compile: true}",
              "--debug.seed=2"});
  ASSERT_THAT(run({"--distill.teacher", scratch / "packed/quantized", "--model.path", teacher,
                   "--lora.r=4", "--optimizer.lr=0.01", "--moe.load_balance_coeff=0",
                   "--training.mixed_precision_param=bfloat16"}),
              saves_a_model());
  const auto rows = read_json_lines(scratch / "out/validation.jsonl");
  EXPECT_LT(rows.back()["kl"], rows.front()["kl"]);
}

TEST_F(Distilling, ATeacherOfOtherTokensIsRefused) {
  EXPECT_THAT(run({"--training.objective=distill"}), refused("needs a distill.teacher"));
  EXPECT_THAT(run(distill + Words{"--model.config.vocab_size=304"}),
              refused("has a vocabulary of 300 tokens"));
  const Words text{"--data.train", scratch.write("a.txt", std::string(999, 'a')),
                   "--data.validation=[]"};
  const fs::path bytes = train_base(scratch, "bytes", text);
  // Vocabularies that differ only in their padding are one.
  const Words padded = text + Words{"--distill.teacher", bytes, "--model.config.vocab_size=600"};
  // Both models are nearly even, so the KL starts at the log of the ratio of their sizes.
  ASSERT_THAT(run(padded, "wide"), saves_a_model());
  EXPECT_NEAR(read_json_lines(scratch / "wide/metrics.jsonl")[0]["kl"], std::log(2), 0.1);
  nlohmann::json tokenizer = read_json_object(bytes / "tokenizer.json");
  std::swap(tokenizer["model"]["vocab"]["a"], tokenizer["model"]["vocab"]["b"]);
  write_file(bytes / "tokenizer.json", tokenizer.dump());
  EXPECT_THAT(run(padded), refused(R"(its token 97 is "b", and the model's is "a")"));
}

}  // namespace
}  // namespace switchyard::test
