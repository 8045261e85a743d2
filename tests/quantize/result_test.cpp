// What a quantisation ships, what it says of that, and what it leaves in its folder.
#include <fstream>

#include "base/error.h"
#include "formats/safetensors.h"
#include "models/inference.h"
#include "models/loaded_model.h"
#include "quantize/autoround.h"
#include "quantize/data_free.h"
#include "quantize/step_store.h"
#include "tests/trainer/runs.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using ::testing::Not;
using ::testing::ThrowsMessage;

class QuantizedResult : public ::testing::Test {
 protected:
  void SetUp() override { train({}); }

  void train(const Words& flags) {
    fs::remove_all(scratch / "out");
    trainer::run_job(tiny_job(scratch, Words{"--compile.enable=false"} + flags), world());
  }

  static quantize::Settings settings_of(const Words& flags) {
    quantize::Settings settings{.group_size = 32,
                                .iters = 0,
                                .nsamples = 16,
                                .eval_nsamples = 16,
                                .disable_torch_compile = true};
    Options options;
    settings.declare(options);
    options.read_flags(flags);
    return settings;
  }

  Json quantize_without_data(const std::string& folder, const Words& flags) const {
    const quantize::Settings settings = settings_of(flags);
    const quantize::Plan plan(settings, 16, "--");
    const auto model = quantize::FloatModel::from_folder(scratch / "out/model", "--model");
    const auto layout = quantize::choose_layout(plan, model.config, model.tokenizer_files);
    quantize::require_data_free(plan, layout);
    return quantize::quantize_without_data(
        model, plan, layout, {scratch / folder, "--output_dir", settings.overwrite}, at::kCPU);
  }

  // `on_read` is told each tensor's name, and how often it has been read before.
  Json quantize(const std::string& folder, const Words& flags,
                const std::function<void(const std::string&, int)>& on_read = {}) {
    const quantize::Settings settings = settings_of(flags);
    const quantize::Plan plan(settings, 16, "--");
    calibration.emplace(plan,
                        data::Corpus({scratch / "train.npy"}, {.size = 300}, 16, "--dataset"));
    quantize::FloatModel float_model =
        quantize::FloatModel::from_folder(scratch / "out/model", "--model");
    std::map<std::string, int> reads;
    float_model.floats = [&, read = float_model.floats](const models::FileTensor& tensor) {
      if (on_read) on_read(tensor.name, reads[tensor.name]++);
      return read(tensor);
    };
    return quantize::run_autoround([&] { return float_model; }, *calibration, plan,
                                   {scratch / folder, "--output_dir", settings.overwrite}, at::kCPU,
                                   world());
  }

  // Leaves every part finished: the final norm is first read for the check, and next to measure.
  void interrupt(const std::string& folder, const Words& flags) {
    const auto kill = [](const std::string& name, int before) {
      if (name == "model.norm.weight" && before > 0) throw std::runtime_error("killed");
    };
    EXPECT_ANY_THROW(quantize(folder, flags, kill));
  }

  // As `switchyard eval` finds it, on the windows that the last quantisation measured.
  double kl_of_files(const std::string& folder) {
    const models::LoadedModel original(scratch / "out/model", "--reference");
    const models::LoadedModel result(scratch / folder, "--model");
    return models::evaluate(*result.model, calibration->measuring, calibration->measuring_windows,
                            original.model.get())
        .kl.value_or(NAN);
  }

  std::string weights_in(const std::string& folder) const {
    return bytes_of(scratch / folder / "model.safetensors");
  }

  static void zero_the_middle_of(const fs::path& file) {
    std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
    stream.seekp(static_cast<std::streamoff>(fs::file_size(file) / 2));
    stream << std::string(16, '\0');
  }

  Scratch scratch;
  std::optional<quantize::Calibration> calibration;
};

TEST_F(QuantizedResult, IsNeverWorseThanNotTuningInAnySchemeOrFormat) {
  for (const Words& scheme : std::vector<Words>{{"--bits=2"},
                                                {"--bits=8", "--asym", "--format=fake"},
                                                {"--scheme=NVFP4", "--group_size=16"},
                                                {"--format=gguf:q4_1"}}) {
    const Json untuned = quantize("q", scheme + Words{"--overwrite"});
    const Json tuned = quantize("q", scheme + Words{"--overwrite", "--iters=3", "--nsamples=16"});
    EXPECT_EQ(tuned["opt_rtn"], untuned["opt_rtn"]) << scheme[0];
    EXPECT_LE(tuned["kl"], untuned["kl"]) << scheme[0];
    EXPECT_LE(untuned["kl"], untuned["rtn"]["kl"]) << scheme[0];
    for (const Json& block : tuned["blocks"]) {
      EXPECT_LE(block["loss"], block["start_loss"]);
      EXPECT_LE(block["start_loss"], block["rtn_loss"]);
    }
  }
}

TEST_F(QuantizedResult, TuningThatLosesOnTheWholeModelIsDiscarded) {
  const Json untuned = quantize("untuned", {});
  // A stored block that is whole and yet useless stands for one that fitted only its own batches.
  interrupt("q", {"--iters=1"});
  quantize::Store store(scratch / "q/.unfinished");
  const Json block = store.open("part-2");
  quantize::Outcome spoiled;
  for (const auto& [name, value] :
       formats::read_safetensors(scratch / "q/.unfinished/part-2.0.safetensors"))
    spoiled.state[name] = name.ends_with("/codes") ? 15 - value : value.clone();
  store.write("part-2", 0, spoiled);
  store.finish("part-2", 1, block);

  const Json report = quantize("q", {"--iters=1"});
  EXPECT_EQ(report["kept"], untuned["kept"]);
  EXPECT_GT(report["discarded"]["kl"], report["kl"]);
  EXPECT_TRUE(weights_in("q") == weights_in("untuned"));
  EXPECT_THAT(quantize::summarize(report), HasSubstr("tuned, and discarded"));
}

TEST_F(QuantizedResult, AccumulatingBatchesIsLikeALargerBatch) {
  const auto gain = [&](const Words& flags) {
    const Json report =
        quantize("q", flags + Words{"--overwrite", "--iters=10", "--lr=0.02", "--bits=2"});
    return std::pair(report["blocks"][0]["loss"].get<double>(), weights_in("q"));
  };
  EXPECT_TRUE(gain({"--gradient_accumulate_steps=2"}) != gain({}));
  // Two batches are all that there are.
  EXPECT_TRUE(gain({"--gradient_accumulate_steps=5"}) == gain({"--gradient_accumulate_steps=2"}));
}

TEST_F(QuantizedResult, ItsKlIsThatOfItsFiles) {
  train({"--checkpoint.export_dtype=bfloat16"});
  for (const Words& flags : std::vector<Words>{
           {"--bits=8", "--format=fake"}, {"--act_bits=8", "--format=fake"}, {"--bits=3"}}) {
    const Json report = quantize("q", flags + Words{"--overwrite", "--recipe=rtn"});
    EXPECT_NEAR(report["kl"].get<double>() / kl_of_files("q"), 1, 1e-3) << flags[0];
    EXPECT_EQ(report["rtn"], report["tuned"]);
    EXPECT_EQ(report.contains("with_rounded_inputs"), flags[0] == "--act_bits=8");
  }
}

TEST_F(QuantizedResult, ItsBitsCountFloatMatricesAndItsBytesAreThoseWritten) {
  constexpr double kAttention = 32 * (64 + 32 + 32 + 64);
  constexpr double kExperts = 8 * 3 * 32 * 64;
  constexpr double kRouter = 8 * 32;
  const auto average = [&](double of_attention, double of_experts) {
    return (of_attention * kAttention + of_experts * kExperts + 32 * kRouter) /
           (kAttention + kExperts + kRouter);
  };
  // A group of 32 has a scale of 16 bits, and in this format a zero point of 4.
  const Json report = quantize("q", {"--recipe=rtn", "--ignore_layers=experts"});
  EXPECT_DOUBLE_EQ(report["bits_per_weight"], average(4 + 20.0 / 32, 32));
  EXPECT_EQ(report["file_bytes"], fs::file_size(scratch / "q/model.safetensors") +
                                      fs::file_size(scratch / "q/config.json"));
  const Json gguf =
      quantize("g", {"--recipe=rtn", "--ignore_layers=experts", "--format=gguf:q4_0"});
  // With eight experts, keys and values are Q8_0.
  EXPECT_DOUBLE_EQ(gguf["bits_per_weight"], average((2 * 4.5 + 8.5) / 3, 16));
  EXPECT_EQ(gguf["file_bytes"], fs::file_size(scratch / "g/model.gguf"));
}

TEST_F(QuantizedResult, RoundingToNearestWritesTheSameFilesWithoutData) {
  for (const Words& scheme : std::vector<Words>{{"--bits=3", "--asym"},
                                                {"--scheme=NVFP4A16", "--group_size=16"},
                                                {"--scheme=W8A8"},
                                                {"--format=gguf:f16", "--group_size=null"},
                                                {"--format=gguf:q8_0"},
                                                {"--format=gguf:q4_k_m", "--group_size=null"},
                                                {"--format=gguf:q4_0"}}) {
    const Words flags = scheme + Words{"--recipe=rtn", "--overwrite"};
    const Json measured = quantize("with", flags);
    const Json report = quantize_without_data("without", flags);
    ASSERT_EQ(names_in(scratch / "without"), names_in(scratch / "with")) << scheme[0];
    for (const std::string& name : names_in(scratch / "with")) {
      if (name == "quantize.json") continue;
      EXPECT_TRUE(bytes_of(scratch / "without" / name) == bytes_of(scratch / "with" / name))
          << scheme[0] << " " << name;
    }
    EXPECT_EQ(report["bits_per_weight"], measured["bits_per_weight"]);
    EXPECT_FALSE(report.contains("kl"));
    EXPECT_THAT(quantize::summarize(report), HasSubstr("KL was not measured"));
  }
}

TEST_F(QuantizedResult, SearchingWithoutDataBringsEveryMatrixCloser) {
  EXPECT_EQ(quantize_without_data("rtn", {"--format=fake", "--recipe=rtn"})["kept"], "rtn");
  EXPECT_EQ(quantize_without_data("searched", {"--format=fake"})["kept"], "opt_rtn");
  const auto read = [&](const char* folder) {
    return formats::read_safetensors(scratch / folder / "model.safetensors");
  };
  const auto nearest = read("rtn");
  const auto searched = read("searched");
  for (const auto& [name, value] : read("out/model")) {
    if (!name.ends_with("_proj.weight")) continue;
    const Tensor weight = value;
    const auto error = [&](const Tensor& rounded) {
      return ((rounded - weight).square() * weight.abs()).sum().item<double>();
    };
    EXPECT_LT(error(searched.at(name)), error(nearest.at(name))) << name;
  }
}

TEST_F(QuantizedResult, WithoutDataItRefusesWhatNeedsSomeAndReplacesNothing) {
  const auto expect_refusal = [&](const Words& flags, const char* reason) {
    EXPECT_THAT([&] { quantize_without_data("q", flags); },
                ThrowsMessage<InputError>(HasSubstr(reason)));
  };
  expect_refusal({"--iters=1"}, "to tune on");
  expect_refusal({"--recipe=best"}, "to tune on");
  expect_refusal({"--scheme=NVFP4", "--group_size=16"}, "the scale of its inputs");
  expect_refusal({"--avg_bits=4", "--options=W2A16,W8A16"}, "to choose among them");
  interrupt("q", {});
  expect_refusal({}, "holds an unfinished result");
  quantize_without_data("q", {"--overwrite"});
  EXPECT_THAT(names_in(scratch / "q"),
              ElementsAre("config.json", "model.safetensors", "quantize.json"));
  expect_refusal({}, "holds another result");
}

TEST_F(QuantizedResult, WithoutDataAKilledCommandKeepsTheFormatsThatItFinished) {
  const Words flags{"--recipe=rtn", "--format=auto_round,fake"};
  const Json report = quantize_without_data("q", flags);
  fs::remove_all(scratch / "q/fake");
  fs::create_directory(quantize::Store::within(scratch / "q"));
  EXPECT_EQ(quantize_without_data("q", flags), report);
  EXPECT_THAT(names_in(scratch / "q"), ElementsAre("auto-round", "fake"));
}

TEST_F(QuantizedResult, SeveralFormatsShareOneTuningOrAreRefused) {
  const Json report = quantize("q", {"--iters=2", "--format=auto_round,fake,auto_gptq"});
  EXPECT_THAT(names_in(scratch / "q"), ElementsAre("auto-gptq", "auto-round", "fake"));
  for (const char* folder : {"q/auto-gptq", "q/auto-round", "q/fake"})
    EXPECT_NEAR(kl_of_files(folder) / report["kl"].get<double>(), 1, 1e-3) << folder;
  EXPECT_THAT([&] { quantize("g", {"--format=gguf:q4_0,gguf:q8_0"}); },
              ThrowsMessage<JobError>(HasSubstr("one tuning cannot serve both")));
}

TEST_F(QuantizedResult, Fp8HoldsBlocksAsDeepSeekPublishesThem) {
  train(
      {"--model.config={hidden_size: 128, head_dim: 64, moe_intermediate_size: 256, "
       "num_experts: 2, num_hidden_layers: 1}"});
  quantize("q", {"--format=fp8", "--group_size=128", "--recipe=rtn"});
  const auto files = formats::read_safetensors(scratch / "q/model.safetensors");
  const std::string name = "model.layers.0.mlp.experts.1.up_proj.weight";
  const Tensor scales = files.at(name + "_scale_inv");
  EXPECT_THAT(scales.sizes(), ElementsAre(2, 1));
  const Tensor original =
      formats::read_safetensors(scratch / "out/model/model.safetensors").at(name);
  const Tensor miss = files.at(name).to(at::kFloat) * scales.repeat_interleave(128, 0) - original;
  EXPECT_LT((miss.norm() / original.norm()).item<double>(),
            0.04);  // E4M3 has four significant bits.
}

TEST_F(QuantizedResult, ADamagedPartIsMadeAgainAndNoOther) {
  const Words flags{"--iters=2"};
  quantize("whole", flags);
  interrupt("cut", flags);
  for (const char* file :
       {"part-0.0.safetensors", "part-1.0.safetensors", "part-1.done", "settings.json"}) {
    fs::remove_all(scratch / "q");
    fs::copy(scratch / "cut", scratch / "q", fs::copy_options::recursive);
    const fs::path damaged = scratch / "q/.unfinished" / file;
    zero_the_middle_of(damaged);
    ::testing::internal::CaptureStderr();
    quantize("q", flags);
    const std::string log = ::testing::internal::GetCapturedStderr();
    EXPECT_THAT(log, HasSubstr("is damaged")) << file;
    EXPECT_EQ(log.find("block: 2/2") != std::string::npos, damaged.extension() == ".json") << file;
    EXPECT_TRUE(weights_in("q") == weights_in("whole")) << file;
    EXPECT_EQ(names_in(scratch / "q"), names_in(scratch / "whole"));
  }
}

TEST_F(QuantizedResult, AKillAfterPublishingIsTidiedUpByTheSameCommandAlone) {
  interrupt("cut", {});
  const Json report = quantize("q", {});
  const Words names = names_in(scratch / "q");
  fs::rename(scratch / "cut/.unfinished", scratch / "q/.unfinished");
  EXPECT_THAT([&] { quantize("q", {"--bits=2"}); },
              ThrowsMessage<JobError>(HasSubstr("holds another result")));
  EXPECT_EQ(quantize("q", {}), report);
  EXPECT_EQ(names_in(scratch / "q"), names);
}

TEST_F(QuantizedResult, AUsersFileIsRefusedBeforeTuningAndKeptIfItComesLater) {
  for (const std::string name : {"tokenizer.json", "quantize.json", "config.json"}) {
    scratch.write(name + ".d/" + name, "mine");
    EXPECT_THAT([&] { quantize(name + ".d", {"--iters=1000000"}); },
                ThrowsMessage<JobError>(HasSubstr("--overwrite")));
    EXPECT_THAT(names_in(scratch / (name + ".d")), ElementsAre(name));
  }
  scratch.write("late/.unfinished/notes.safetensors", "mine");
  const auto intrude = [&](const std::string&, int before) {
    if (before == 1) scratch.write("late/model.safetensors", "mine");
  };
  EXPECT_THAT([&] { quantize("late", {}, intrude); },
              ThrowsMessage<JobError>(HasSubstr("model.safetensors exists")));
  EXPECT_EQ(weights_in("late"), "mine");
  fs::remove(scratch / "late/model.safetensors");
  quantize("late", {});
  EXPECT_THAT(names_in(scratch / "late/.unfinished"), ElementsAre("notes.safetensors"));
}

TEST_F(QuantizedResult, AModelThatChangesStopsTheCommandAndItsResumption) {
  const fs::path weights = scratch / "out/model/model.safetensors";
  const auto change = [&](const std::string& name, int before) {
    if (name != "model.layers.1.input_layernorm.weight" || before != 1) return;
    zero_the_middle_of(weights);
    fs::last_write_time(weights, fs::last_write_time(weights) + std::chrono::seconds(1));
  };
  EXPECT_THAT([&] { quantize("q", {}, change); },
              ThrowsMessage<JobError>(HasSubstr(weights.string())));
  EXPECT_THAT(names_in(scratch / "q/.unfinished"), Not(::testing::Contains("part-2.done")));
  EXPECT_THAT([&] { quantize("q", {}); }, ThrowsMessage<JobError>(HasSubstr("another model_hash")));
}

}  // namespace
}  // namespace switchyard::test
