// Mixers, norms and MLPs from outside models/, which declare as little as they may.
#include "models/attention.h"
#include "models/family.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

using models::LayerConfig;
using models::ModelConfig;
using models::Span;

// Each token gets the mean of those up to it, turned by its position.
class RunningMean final : public models::Mixer {
 public:
  explicit RunningMean(int64_t width) : proj_(add_child<models::Linear>("proj", width, width)) {}

 private:
  Tensor compute(const Tensor& x_BSD, const Span& span) const override {
    const Tensor count_S1 = at::arange(1, x_BSD.size(1) + 1, x_BSD.options()).unsqueeze(1);
    const Tensor turned_BSD =
        models::rotate(x_BSD.unflatten(2, {-1, 16}), span.cos, span.sin).flatten(2);
    return proj_(turned_BSD.cumsum(1) / count_S1);
  }

  models::Linear& proj_;
};

// It splits its heads, but knows nothing of context parallelism or of the cache.
class PlainAttention final : public models::Attention {
 public:
  PlainAttention(const ModelConfig& config, const LayerConfig& layer,
                 const parallel::SequenceSplit& split)
      : Attention(layer, split, 1),
        in_(add_child<models::Linear>("in", config.hidden_size, 32, nn::Sharding::kByOutput)),
        out_(add_child<models::Linear>("out", 32, config.hidden_size, nn::Sharding::kByInput, false,
                                       split.tensor)) {}

 private:
  Tensor compute(const Tensor& x_BSD, const Span& span) const override {
    const Tensor v_BSHd = in_(tensor().gather(x_BSD, 1)).unflatten(2, {-1, 16});
    const Tensor q_BHSd = models::rotate(v_BSHd, span.cos, span.sin).transpose(1, 2);
    const Tensor y_BHSd =
        at::scaled_dot_product_attention(q_BHSd, q_BHSd, v_BSHd.transpose(1, 2), {}, 0, true);
    return out_(y_BHSd.transpose(1, 2).flatten(2));
  }

  models::Linear& in_;
  models::Linear& out_;
};

struct TanhOfScaled final : models::TokenLayer {
  explicit TanhOfScaled(int64_t width)
      : weight(add_parameter("weight", models::unallocated({width}))) {}
  Tensor forward(const Tensor& x_BSD) const override { return at::tanh(x_BSD * (1 + *weight)); }

  nn::Parameter& weight;
};

// Layer 0 is a running mean, and layer 1 has the family's own attention.
void register_unusual_family() {
  static std::once_flag once;
  std::call_once(once, models::register_family, "unusual", [](models::ConfigReader& file) {
    ModelConfig config = models::read_decoder(file, {.architecture = "Unusual"});
    models::read_heads(file, config);
    models::read_experts(file, config, {"num_experts", 8, 2, "moe_intermediate_size", 64});
    config.router.normalizes = file.flag("norm_topk_prob", true);
    config.layers[0].mixer = {
        .kind = "mean", .name = "mean", .make = [](const ModelConfig& model, const auto&...) {
          return std::make_unique<RunningMean>(model.hidden_size);
        }};
    config.make_attention = [](const auto&... arguments) {
      return std::make_unique<PlainAttention>(arguments...);
    };
    return config;
  });
}

ModelConfig unusual_config() {
  register_unusual_family();
  nlohmann::json json = tiny_config();
  json["model_type"] = "unusual";
  return models::parse_model_config(json);
}

std::unique_ptr<models::LanguageModel> with_random_weights(const ModelConfig& config) {
  auto model = models::build_model(config);
  models::initialize_weights(config, nn::allocate_parameters(*model, at::kFloat), 1);
  return model;
}

TEST(Layouts, MixersThatDeclareNoSplitStillSeeWholeSequences) {
  if (world().size() > 4) GTEST_SKIP() << "none on this many ranks";
  register_unusual_family();
  const Flags job{"--model.config.model_type=unusual"};
  const Words layouts =
      world().size() == 2
          ? Words{"context=2 --activation_checkpoint.mode=full", "tensor=2 --compile.enable=false"}
          : Words{"context=2 tensor=2 expert=4 --compile.enable=false"};
  for (const std::string& words : layouts) {
    SCOPED_TRACE(words);
    Training alone(Training::kAlone, job);
    Training together(Training::kOnAllRanks, job + layout(words));
    expect_the_same_step(together, alone);
  }
}

TEST(LayerSpec, MixersWithoutACacheDecodeInPiecesAsTheyDoAtOnce) {
  const auto model = with_random_weights(unusual_config());
  const Tensor ids_BS = at::randint(300, {2, 12}, at::kLong);
  models::KvCache cache(model->config());
  std::vector<Tensor> parts;
  for (const Tensor& part : ids_BS.split_with_sizes({3, 1, 1, 5, 2}, 1))
    parts.push_back(model->extend(part, cache));
  models::BlockRunner runner(model->config());
  EXPECT_TRUE(close(at::cat(parts, 1), model->decode(ids_BS, runner).x_BSD, 1e-5));
}

TEST(LayerSpec, IsolatedDocumentsAreRefusedUnlessTheMixerKeepsThemApart) {
  ModelConfig config = unusual_config();
  const auto decode_documents = [&] {
    const Tensor ids_BS = at::zeros({1, 4}, at::kLong);
    models::BlockRunner runner(config);
    return rejection([&] { with_random_weights(config)->decode(ids_BS, runner, ids_BS); });
  };
  EXPECT_THAT(decode_documents(), HasSubstr("isolates_documents"));
  config.layers[0].mixer = config.layers[1].mixer;  // PlainAttention, which never calls attend().
  EXPECT_THAT(decode_documents(), HasSubstr("isolates_documents"));

  config.make_attention = [](const auto&... arguments) {
    return std::make_unique<models::GroupedQueryAttention>(arguments...);
  };
  for (LayerConfig& layer : config.layers) layer.mixer = models::default_mixer(config);
  EXPECT_EQ(decode_documents(), "(accepted)");

  config = unusual_config();
  config.make_attention = nullptr;
  EXPECT_THAT(rejection([&] { models::require_isolation_of_documents(config); }),
              HasSubstr("the mixer mean"));
}

TEST(LayerSpec, AnActivationThatChangesBetweenCallsIsFollowed) {
  ModelConfig config = models::parse_model_config(tiny_config());
  double slope = 1;
  config.activation = [&](const Tensor& gate, const Tensor& up) { return gate * up * slope; };
  const auto model = with_random_weights(config);
  const Tensor ids_BS = at::randint(300, {1, 6}, at::kLong);
  models::BlockRunner eager(config);
  models::BlockRunner compiled(config);
  compiled.regions = models::BlockRegions(compile::RegionOptions{});
  for (const double value : {2.0, 3.0}) {
    slope = value;
    EXPECT_TRUE(
        close(model->decode(ids_BS, compiled).x_BSD, model->decode(ids_BS, eager).x_BSD, 1e-5));
  }
}

TEST(LayerSpec, AMixerDeclaresItsHeadsAndItsWork) {
  ModelConfig config = unusual_config();
  const double before = config.flops_per_token(10);
  config.layers[0].mixer.cost = {.multiply_adds = 7, .multiply_adds_per_position = 3};
  EXPECT_NEAR(config.flops_per_token(10) - before, 6 * (7 + 3 * 5.5), 1e-6);

  config.layers[0].mixer.heads = {{"linear_num_heads", 3}};
  const Scratch scratch;
  EXPECT_THAT(
      rejection([&] { trainer::check_layout(tiny_job(scratch, layout("tensor=2")), config, 2); }),
      HasSubstr("cannot split linear_num_heads = 3"));
}

TEST(LayerSpec, NormsAndTheMlpAreWhereTheSpecPutsThem) {
  ModelConfig config = unusual_config();
  config.make_norm = [](const ModelConfig& model) {
    return std::make_unique<TanhOfScaled>(model.hidden_size);
  };
  LayerConfig& layer = config.layers[0];
  layer.has_experts = false;
  layer.norms = {.mixer_input = "", .mixer_output = "a", .mlp_input = "b", .mlp_output = "c"};
  layer.make_mlp = [](const ModelConfig& model, const auto&...) {
    return std::make_unique<TanhOfScaled>(model.hidden_size);
  };
  const auto model = with_random_weights(config);
  models::Block& block = *model->blocks()[0];
  Named weights;
  for (const auto& [name, slot] : block.named_parameters()) weights[name] = **slot;
  ASSERT_EQ(weights.size(), 5);

  const auto apply = [&](const std::string& name, const Tensor& x) {
    return at::tanh(x * (1 + weights.at(name + ".weight")));
  };
  const Tensor x_BSD = at::randn({2, 5, 32});
  const models::Rope rope(config, at::arange(5));
  const Tensor residual_BSD = x_BSD + apply("a", block.mixer()(x_BSD, rope.cos, rope.sin));
  models::BlockRunner runner(config);
  EXPECT_TRUE(close(block.forward(x_BSD, {rope}, runner).x_BSD,
                    residual_BSD + apply("c", apply("mlp", apply("b", residual_BSD))), 1e-6));
}

}  // namespace
}  // namespace switchyard::test
