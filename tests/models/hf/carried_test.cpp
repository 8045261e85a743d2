#include "models/hf/carried.h"

#include "formats/packed_layer.h"
#include "models/hf/file_names.h"
#include "tests/families.h"
#include "tests/trainer/runs.h"
#include "trainer/checkpoint/export.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using nlohmann::json;

// A DeepSeek-V3 of two layers, with a prediction layer and code of its own.
class CarriedModel : public ::testing::Test {
 protected:
  CarriedModel() {
    config.update({{"num_nextn_predict_layers", 1},
                   {"qk_rope_head_dim", 32},
                   {"auto_map", {{"AutoModel", "modeling_own.Model"}}}});
    const auto shapes = models::build_model(models::parse_model_config(config));
    for (const models::FileTensor& tensor : models::file_tensors(*shapes)) {
      stored[tensor.name] = 0.1 * at::randn(tensor.sizes);
      if (tensor.name.starts_with("model.layers.1."))
        carried[kLayer + tensor.name.substr(kLayer.size())] = at::randn(tensor.sizes);
    }
    carried[kLayer + "eh_proj.weight"] = at::randn({32, 64}).to(at::kBFloat16);
    carried[kLayer + "enorm.weight"] = at::randn({32}).to(at::kHalf);
    stored.insert(carried.begin(), carried.end());
    scratch.write("source/modeling_own.py", "import torch\nfrom .configuration_own import C\n");
    scratch.write("source/configuration_own.py", "C = 1\n");
    scratch.write("source/private.py", "");
  }

  models::ModelConfig write_source() const {
    scratch.write("source/config.json", config.dump());
    formats::write_safetensors(scratch / "source/model.safetensors", stored);
    return models::parse_model_config(config);
  }

  json expect_carried(const std::string& folder) const {
    SCOPED_TRACE(folder);
    const auto tensors = formats::read_safetensors(scratch / folder / "model.safetensors");
    for (const auto& [name, tensor] : carried) EXPECT_TRUE(close(tensors.at(name), tensor, 0));
    EXPECT_EQ(bytes_of(scratch / folder / "configuration_own.py"), "C = 1\n");
    EXPECT_FALSE(fs::exists(scratch / folder / "private.py"));
    json written = read_json_object(scratch / folder / "config.json");
    EXPECT_EQ(written["num_nextn_predict_layers"], 1);
    EXPECT_EQ(written["auto_map"], config["auto_map"]);
    return written;
  }

  const std::string kLayer = "model.layers.2.";
  Scratch scratch;
  json config = tiny_family("deepseek_v3");
  std::map<std::string, Tensor> stored;
  std::map<std::string, Tensor> carried;
};

TEST_F(CarriedModel, ItSurvivesTrainingQuantizingAndExportWithoutItsSource) {
  write_source();
  trainer::run_job(
      tiny_job(scratch, {"--model.config=null", "--model.path=" + (scratch / "source").string(),
                         "--optimizer.lr=1e-3", "--compile.enable=false",
                         "--checkpoint={enable: true, interval: 2, keep_latest_k: 0}",
                         "--quantize={enable: true, recipe: rtn, disable_torch_compile: true}"}),
      world());
  fs::remove_all(scratch / "source");
  expect_carried("out/model");
  const json extra = expect_carried("out/quantized")["quantization_config"]["extra_config"];
  for (const char* layer : {"eh_proj", "mlp.experts", "self_attn.o_proj"})
    EXPECT_EQ(extra.at(kLayer + layer).at("bits"), 16) << layer;

  const fs::path shelf = scratch / "out/checkpoint";
  EXPECT_TRUE(
      fs::equivalent(shelf / "step-2/carried.safetensors", shelf / "step-4/carried.safetensors"));
  fs::rename(shelf / "step-4", scratch / "alone");
  fs::remove_all(scratch / "out");
  trainer::export_checkpoint(scratch / "alone", {scratch / "exported"});
  expect_carried("exported");
  EXPECT_EQ(trainer::open_checkpoint(scratch / "alone", "model").carried.entries().size(),
            carried.size());
}

// A multimodal Qwen3.5 with a tower, and with no prediction layer at first.
TEST(WrappedModel, ItsTowerAndATrainedPredictionLayerReachEveryOutput) {
  const Scratch scratch;
  const json outer = {{"model_type", "qwen3_5_moe"},
                      {"vision_config", {{"depth", 1}}},
                      {"text_config", tiny_family("qwen3_5_moe_text")}};
  const std::string tower = "model.visual.merger.weight";
  std::map<std::string, Tensor> stored{{tower, at::randn({32, 64}).to(at::kHalf)}};
  const auto shapes = models::build_model(models::parse_model_config(outer));
  for (const models::FileTensor& tensor : models::file_tensors(*shapes))
    stored[models::locate(tensor, shapes->config().file_layout).name] =
        0.1 * at::randn(tensor.sizes);
  scratch.write("source/config.json", outer.dump());
  formats::write_safetensors(scratch / "source/model.safetensors", stored);
  const auto train = [&](const Words& flags) {
    trainer::run_job(
        tiny_job(scratch,
                 Words{"--model.config=null", "--model.path=" + (scratch / "source").string(),
                       "--optimizer.lr=1e-3", "--compile.enable=false", "--mtp.loss_coeff=0.1",
                       "--checkpoint={enable: true, interval: 2, export_dtype: bfloat16}"} +
                     flags),
        world());
  };
  train({"--training.steps=2"});
  EXPECT_THAT([&] { train({"--mtp.loss_coeff=0"}); },
              testing::ThrowsMessage<JobError>(HasSubstr("cannot go to 0")));
  train({"--quantize={enable: true, recipe: rtn, disable_torch_compile: true}"});
  trainer::export_checkpoint(scratch / "out", {scratch / "exported"});

  const auto trained = formats::read_safetensors(scratch / "out/model/model.safetensors");
  EXPECT_EQ(trained.at("model.language_model.layers.0.linear_attn.A_log").dtype(), at::kFloat);
  for (const char* folder : {"out/model", "out/quantized", "exported"}) {
    SCOPED_TRACE(folder);
    const auto tensors = formats::read_safetensors(scratch / folder / "model.safetensors");
    EXPECT_TRUE(close(tensors.at(tower), stored.at(tower), 0));
    for (const char* name : {"mtp.fc.weight", "mtp.layers.0.mlp.shared_expert.up_proj.weight"})
      EXPECT_TRUE(close(tensors.at(name), trained.at(name), 0)) << name;
    json written = read_json_object(scratch / folder / "config.json");
    EXPECT_EQ(written["model_type"], outer["model_type"]);
    EXPECT_EQ(written["vision_config"], outer["vision_config"]);
    EXPECT_EQ(written["text_config"]["mtp_num_hidden_layers"], 1);
  }
}

TEST_F(CarriedModel, OnceTrainedItHasCopiesOfTheEmbeddingAndTheHead) {
  for (const char* norm : {"hnorm.weight", "shared_head.norm.weight"})
    stored[kLayer + norm] = at::ones({32});
  stored[kLayer + "embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone();
  write_source();
  trainer::run_job(
      tiny_job(scratch, {"--model.config=null", "--model.path=" + (scratch / "source").string(),
                         "--optimizer.lr=1e-3", "--compile.enable=false", "--mtp.loss_coeff=0.1",
                         "--checkpoint.enable=true"}),
      world());
  trainer::export_checkpoint(scratch / "out", {scratch / "exported"});
  const auto tensors = formats::read_safetensors(scratch / "out/model/model.safetensors");
  EXPECT_TRUE(
      tensors.at(kLayer + "embed_tokens.weight").equal(tensors.at("model.embed_tokens.weight")));
  EXPECT_TRUE(tensors.at(kLayer + "shared_head.head.weight").equal(tensors.at("lm_head.weight")));
  const Tensor before = stored[kLayer + "eh_proj.weight"].to(at::kFloat);
  EXPECT_TRUE(close(tensors.at(kLayer + "eh_proj.weight"), before, 0.01));
  EXPECT_FALSE(tensors.at(kLayer + "eh_proj.weight").equal(before));
  const auto exported = formats::read_safetensors(scratch / "exported/model.safetensors");
  EXPECT_EQ(exported.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(exported.at(name).equal(tensor)) << name;
}

TEST_F(CarriedModel, QuantizedTensorsBecomeFloats) {
  const std::string layer = kLayer + "eh_proj";
  config["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {32, 32}}};
  stored[layer + ".weight"] = at::full({32, 64}, 3).to(at::kFloat8_e4m3fn);
  stored[layer + ".weight_scale_inv"] = at::tensor({0.5F, 2.F}).unsqueeze(0);
  const auto first_and_last = [&] {
    const models::Carried found(scratch / "source", write_source());
    EXPECT_EQ(found.entries().size(), carried.size());
    const Tensor weight = found.read(layer + ".weight");
    return std::pair(weight[0][0].item<double>(), weight[31][63].item<double>());
  };
  EXPECT_EQ(first_and_last(), std::pair(1.5, 6.0));

  config["quantization_config"] = {{"quant_method", "auto-round"}, {"bits", 4}, {"group_size", 32}};
  std::erase_if(stored, [&](const auto& entry) { return entry.first.starts_with(layer); });
  const formats::QuantizedWeight weight{*formats::find_scheme("W4A16G32"),
                                        at::full({32, 64}, 11, at::kByte),
                                        at::tensor({0.25F, -1.F}).to(at::kHalf).repeat({32, 1})};
  for (const auto& [part, tensor] :
       formats::PackedLayer{formats::Packing::kGptq, weight.scheme, 32, 64}.pack(weight))
    stored[fmt::format("{}.{}", layer, part)] = tensor;
  EXPECT_EQ(first_and_last(), std::pair(0.75, -3.0));
}

TEST_F(CarriedModel, ItsTablesGrowWithTheVocabulary) {
  const std::string name = kLayer + "shared_head.head.weight";
  stored[name] = at::arange(298, at::kFloat).unsqueeze(1).repeat({1, 32});
  const Tensor grown = models::Carried(scratch / "source", write_source()).read(name);
  EXPECT_TRUE(close(grown, at::cat({stored[name], at::full({2, 32}, 148.5)}), 0));
}

TEST_F(CarriedModel, AConfigPromisesOnlyWhatIsThere) {
  const auto described = [&](const models::ModelConfig& model) {
    json written = model.json;
    models::Carried(scratch / "source", model).describe(model, written);
    return written;
  };
  models::ModelConfig changed = write_source();
  changed.json["model_type"] = "switchyard";
  EXPECT_FALSE(described(changed).contains("auto_map"));

  fs::remove(scratch / "source/configuration_own.py");
  for (const auto& entry : carried) stored.erase(entry.first);
  const json written = described(write_source());
  EXPECT_FALSE(written.contains("auto_map"));
  EXPECT_EQ(written["num_nextn_predict_layers"], 0);
}

}  // namespace
}  // namespace switchyard::test
