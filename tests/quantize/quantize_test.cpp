#include <set>

#include "base/error.h"
#include "formats/npy.h"
#include "formats/safetensors.h"
#include "parallel/data_parallel.h"
#include "quantize/autoround.h"
#include "quantize/tuner.h"
#include "tests/support.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using quantize::Quantizer;
using quantize::Rounding;

TEST(Quantizer, TheExtremeWeightLandsOnTheLongSide) {
  const Quantizer quantizer(2, false, {.enable = false});
  const Tensor weight =
      at::tensor({1.0F, 0.25F, -0.3F, -0.9F, -2.0F, 0.5F, 1.5F, 0.4F}).view({1, 8});
  const quantize::QuantizedWeight rounded = quantizer.quantize(Rounding(weight, 4));
  EXPECT_TRUE(rounded.scales.equal(at::tensor({-0.5F, 1.0F}).view({1, 2}).to(at::kHalf)));
  // Ties go to even, and the short side is clipped.
  EXPECT_TRUE(rounded.dequantize().equal(
      at::tensor({1.0F, 0.F, -0.5F, -0.5F, -2.F, 0.F, 1.F, 0.F}).view({1, 8})));
}

TEST(Quantizer, DegenerateWeightsGiveFiniteScales) {
  const Quantizer quantizer(4, false, {.enable = false});
  for (const double value : {0.0, 1e-30, -1e-7, 1e30}) {
    const auto rounded = quantizer.quantize(Rounding(at::full({2, 32}, value), 32));
    EXPECT_TRUE((rounded.scales.isfinite() & rounded.scales.ne(0)).all().item<bool>()) << value;
  }
}

// With m = 1 strictly inside the clamp: dw/dV = m s, and dw/ds = level - m w / s, which reaches
// whichever factor set s.
TEST(Quantizer, StepsAgainstTheSignsOfTheStraightThroughGradients) {
  for (const bool compiled : {false, true}) {
    Quantizer quantizer(3, false, {.enable = compiled});
    const Tensor w = at::randn({200, 16});
    const Tensor upstream = at::randn({200, 16});
    Rounding rounding(w, 16);
    rounding.restore({at::zeros_like(w), at::full({200, 1}, 0.875), at::full({200, 1}, 0.875)});
    const auto rounded = quantizer.quantize(rounding);
    quantizer.fake_quantize(rounding).backward(upstream);
    rounding.step(0.0625);

    const Tensor s = rounded.scales.to(at::kFloat);
    const Tensor level = rounded.codes.to(at::kFloat) - 4;
    const Tensor m = (level > -4) & (level < 3);
    const Tensor scale_sign = (upstream * (level - m * w / s)).sum(1, true).sign();
    const Tensors learned = rounding.snapshot();
    EXPECT_TRUE(learned[0].equal(-0.0625 * (upstream * m * s).sign()));
    EXPECT_TRUE(learned[1].equal(0.875 + 0.0625 * scale_sign * (s < 0)));
    EXPECT_TRUE(learned[2].equal(0.875 - 0.0625 * scale_sign * (s > 0)));
  }
}

TEST(Quantizer, OneTraceServesTwentyShapesAndEqualsTheExportedWeights) {
  Quantizer quantizer(4, /*widths_vary=*/true, {});
  for (int64_t i = 1; i <= 20; ++i) {
    Rounding rounding(i % 2 == 0 ? at::randn({i, 7 * i}) : at::randn({3, i, 16 * i}), 32);
    for (int step = 0; step < 2; ++step) {
      const Tensor fake = quantizer.fake_quantize(rounding);
      EXPECT_TRUE(fake.equal(quantizer.quantize(rounding).dequantize())) << i;
      fake.backward(at::randn_like(fake));
      rounding.step(0.2);
    }
  }
  EXPECT_EQ(quantizer.reports().at(0).traces, 1);
  EXPECT_EQ(quantizer.reports().at(0).fallbacks, 0);
}

TEST(Plan, AFlagOverridesItsSchemeAndRecipe) {
  const auto plan_of = [](const std::vector<std::string>& flags) {
    quantize::Settings settings;
    Options options;
    settings.declare(options);
    options.read_flags(flags);
    return quantize::Plan(settings, 4096, "--");
  };
  const auto summary = [&](const std::vector<std::string>& flags) {
    const quantize::Plan plan = plan_of(flags);
    return fmt::format("{} {} {} {} {}", plan.bits, plan.group_size, plan.iters, plan.lr,
                       plan.seqlen);
  };
  EXPECT_EQ(summary({}), "4 128 200 0.005 2048");
  EXPECT_EQ(summary({"--scheme", "w2a16g32", "--recipe", "light"}), "2 32 50 0.005 2048");
  EXPECT_EQ(summary({"--scheme", "W8A16", "--bits", "3", "--group_size", "-1", "--iters", "1000"}),
            "3 -1 1000 0.002 2048");
  EXPECT_THAT(plan_of({"--ignore_layers", "a, b"}).ignore_layers, ElementsAre("a", "b"));
  for (const char* flag :
       {"--scheme=MXFP4", "--scheme=W4A16G", "--scheme=W4A8", "--bits=5", "--asym", "--recipe=best",
        "--avg_bits=3", "--format=gguf:q4_0", "--group_size=0"}) {
    const std::string text = flag;
    EXPECT_THAT(rejection([&] { plan_of({text}); }), HasSubstr(text.substr(2, text.find('=') - 2)));
  }
}

class AutoRound : public ::testing::Test {
 protected:
  // Trains the tiny job, or finds it trained, and quantises it.
  nlohmann::json run(std::vector<std::string> flags) {
    flags.insert(flags.begin(),
                 {"--quantize.enable", "--quantize.overwrite", "--quantize.group_size=32",
                  "--quantize.nsamples=64", "--quantize.iters=60"});
    trainer::run_job(tiny_job(scratch, flags), world());
    return read_json_object(scratch / "out/quantized/quantize.json");
  }
  std::map<std::string, Tensor> tensors(const std::string& folder) const {
    return formats::read_safetensors(scratch / folder / "model.safetensors");
  }

  Scratch scratch;
};

TEST_F(AutoRound, TuningBeatsRoundToNearestOnHeldOutTokensWithOneTracePerRegion) {
  const nlohmann::json report = run({"--quantize.bits=2"});
  EXPECT_LT(report["kl"], report["rtn"]["kl"]);
  EXPECT_EQ(report["tuned"]["tokens"], 19 * 16);
  for (const auto& block : report["blocks"]) {
    EXPECT_LT(block["loss"], block["rtn_loss"]);
    const std::vector<int64_t> tokens = block["tokens_per_expert"];
    EXPECT_EQ(c10::sum_integers(tokens), 64 * 16 * 2);
  }
  EXPECT_EQ(report["regions"][0]["name"], "quantizer");
  for (const auto& region : report["regions"]) {
    EXPECT_EQ(region["traces"], 1) << region;
    EXPECT_EQ(region["fallbacks"], 0) << region;
  }
}

TEST_F(AutoRound, BothFormatsHoldTheSameWeightsAndLeaveTheRestUntouched) {
  const std::vector<std::string> flags{"--quantize.bits=3", "--quantize.iters=5",
                                       "--quantize.group_size=64",
                                       "--quantize.ignore_layers=1.self_attn"};
  run(flags);
  models::LoadedModel packed(scratch / "out/quantized", "packed");
  const auto packed_tensors = tensors("out/quantized");
  std::vector<std::string> fake_flags = flags;
  fake_flags.emplace_back("--quantize.format=fake");
  run(fake_flags);

  const auto fake = tensors("out/quantized");
  const auto original = tensors("out/model");
  EXPECT_EQ(fake.size(), original.size());
  models::gather_pieces(packed.model, whole_pieces(packed.model), &nn::Piece::values, {},
                        [&](const models::FileTensor& entry, const Tensor& tensor) {
                          const std::string& name = entry.name;
                          const bool rounded = name.ends_with("_proj.weight") &&
                                               !name.starts_with("model.layers.1.self_attn");
                          EXPECT_TRUE(tensor.equal(fake.at(name))) << name;
                          EXPECT_EQ(tensor.equal(original.at(name)), !rounded) << name;
                          EXPECT_EQ(packed_tensors.contains(name), !rounded) << name;
                        });
  const auto& extra = packed.model.config().json["quantization_config"]["extra_config"];
  EXPECT_EQ(extra.at("model.layers.0.mlp.gate").at("bits"), 16);
  EXPECT_EQ(extra.at("model.layers.1.self_attn.o_proj").at("bits"), 16);
  EXPECT_EQ(extra.at("model.layers.0.self_attn.q_proj").at("group_size"), 32);
  EXPECT_FALSE(extra.contains("model.layers.0.self_attn.o_proj"));
}

TEST_F(AutoRound, OnlyTheFakeFormatTakesAShortLastGroup) {
  EXPECT_THAT(
      [&] { run({"--quantize.group_size=48"}); },
      ::testing::ThrowsMessage<JobError>(HasSubstr("group_size = 48 does not divide the 64")));
  EXPECT_FALSE(fs::exists(scratch / "out"));
  const auto report =
      run({"--quantize.group_size=48", "--quantize.format=fake", "--quantize.iters=2"});
  EXPECT_GT(report["kl"], 0);
}

TEST_F(AutoRound, AResultReplacesEveryFileOfTheModelBeforeItAndNoOther) {
  for (const char* name : {"config.json", "model-00001-of-00002.safetensors",
                           "model.safetensors.index.json", "vocab.json", "notes.txt"}) {
    scratch.write(std::string("out/quantized/") + name, "{}");
  }
  run({"--quantize.iters=0"});
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(scratch / "out/quantized"))
    names.insert(entry.path().filename());
  EXPECT_THAT(names, ElementsAre("config.json", "model.safetensors", "notes.txt", "quantize.json"));
}

TEST_F(AutoRound, TheResultOfOtherWeightsIsNotTakenForThisRuns) {
  run({"--quantize.iters=0"});
  const std::string other = "--job.dump_folder=" + (scratch / "other").string();
  trainer::run_job(tiny_job(scratch, {other, "--debug.seed=1"}), world());
  fs::rename(scratch / "out/quantized", scratch / "other/quantized");
  EXPECT_THAT(
      [&] { run({other, "--debug.seed=1", "--quantize.iters=0", "--quantize.overwrite=false"}); },
      ::testing::ThrowsMessage<JobError>(HasSubstr("holds another result")));
}

TEST_F(AutoRound, AnExpertThatNoTokenReachesIsNamedAndRoundedToNearest) {
  formats::write_npy(scratch / "same.npy", at::full({200}, 9, at::kInt));
  const std::string dataset = "--quantize.dataset=" + (scratch / "same.npy").string();
  run({dataset, "--quantize.format=fake", "--quantize.iters=0"});
  const auto nearest = tensors("out/quantized");
  ::testing::internal::CaptureStderr();
  const nlohmann::json report = run({dataset, "--quantize.format=fake"});
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              HasSubstr("no calibration token reaches expert"));
  int unreached = 0;
  for (int64_t e = 0; e < 8; ++e) {
    const std::string name = fmt::format("model.layers.0.mlp.experts.{}.down_proj.weight", e);
    const bool idle = report["blocks"][0]["tokens_per_expert"][e] == 0;
    EXPECT_EQ(tensors("out/quantized").at(name).equal(nearest.at(name)), idle) << name;
    unreached += idle;
  }
  EXPECT_EQ(unreached, 6);
}

TEST(Tuner, WithObserversCompiledAndEagerGatherTheSameStatisticsAndReachTheSameLoss) {
  models::LanguageModel model(models::parse_model_config(tiny_config()));
  models::initialize_weights(model.config(), nn::allocate_parameters(model, at::kFloat), 1);
  std::map<std::string, Tensor> energy;  // Per layer: the sum of squares of each input channel.
  int64_t calls = 0;
  model.walk([&](nn::Module& module, const std::string& path) {
    const auto observe = [&, path](const Tensors& inputs, const Tensor&) {
      ++calls;
      energy.emplace(path, inputs[0].flatten(0, -2).square().sum(0));
    };
    if (auto* dense = dynamic_cast<models::Linear*>(&module)) dense->add_hook(observe);
    if (auto* grouped = dynamic_cast<models::GroupedLinear*>(&module)) grouped->add_hook(observe);
  });
  const Tensor ids = at::randint(300, {16, 16}, at::kLong);
  const auto tune = [&](bool compiled) {
    const quantize::Plan plan({.group_size = 32, .iters = 40, .disable_torch_compile = !compiled},
                              16, "--");
    quantize::Tuner tuner(model, plan, ids);
    quantize::QuantizedWeights weights;
    const quantize::BlockReport report = tuner.tune_next_block(weights);
    for (const compile::RegionReport& region : tuner.reports())
      EXPECT_EQ(region.fallbacks, 0) << region.name;
    return std::tuple(report, std::exchange(energy, {}), std::exchange(calls, 0));
  };
  const auto [want, want_energy, want_calls] = tune(false);
  const auto [got, got_energy, got_calls] = tune(true);
  EXPECT_EQ(got_calls, want_calls);
  ASSERT_EQ(got_energy.size(), 7);
  for (const auto& [path, sums] : want_energy)
    EXPECT_TRUE(close(got_energy.at(path), sums, 1e-5)) << path;
  EXPECT_LT(want.tuned_loss, 0.8 * want.rtn_loss);
  // Signed steps turn a last bit into another path, so the two are alike as two seeds are.
  EXPECT_NEAR(got.tuned_loss / want.tuned_loss, 1, 0.05);
}

TEST(Calibration, NeverMeasuresOnWhatItTunesOn) {
  const Scratch scratch;
  formats::write_npy(scratch / "t.npy", at::zeros({4 * 40 + 1}, at::kInt));
  const quantize::Plan plan({}, 4, "--");
  const quantize::Calibration calibration(plan,
                                          data::Corpus({scratch / "t.npy"}, {.size = 1}, 4, "t"));
  EXPECT_EQ(calibration.tuning_windows.size(), 35);
  EXPECT_EQ(calibration.measuring_windows.size(), 5);
  EXPECT_THAT(calibration.measuring_windows,
              ::testing::Each(::testing::Not(::testing::AnyOfArray(calibration.tuning_windows))));
}

}  // namespace
}  // namespace switchyard::test
