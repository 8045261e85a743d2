#include "tests/support.h"

#include <ATen/CPUGeneratorImpl.h>

#include "formats/npy.h"

namespace switchyard::test {

parallel::World& world() {
  static parallel::World instance;
  return instance;
}

::testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (!actual.defined() || actual.sizes() != expected.sizes() ||
      actual.dtype() != expected.dtype()) {
    return ::testing::AssertionFailure()
           << "expected " << expected.toString() << expected.sizes() << ", got "
           << (actual.defined() ? c10::str(actual.toString(), actual.sizes()) : "nothing");
  }
  if (expected.numel() == 0) return ::testing::AssertionSuccess();
  const Tensor wide = expected.detach().to(at::kCPU, at::kDouble);
  const auto error = (actual.detach().to(at::kCPU, at::kDouble) - wide).abs().max().item<double>();
  const auto scale = wide.abs().max().item<double>();
  if (error <= tolerance * scale) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " at a scale of " << scale;
}

Tensor leaf(at::IntArrayRef sizes) { return at::randn(sizes).requires_grad_(); }

std::vector<nn::Piece> whole_pieces(nn::Module& model) {
  std::vector<nn::Piece> pieces;
  for (const nn::NamedParameter& parameter : model.named_parameters())
    pieces.push_back({parameter, 0, (*parameter.slot)->detach().view(-1)});
  return pieces;
}

nlohmann::json tiny_config() {
  return {{"model_type", "qwen3_moe"},
          {"vocab_size", 300},
          {"hidden_size", 32},
          {"num_hidden_layers", 2},
          {"num_attention_heads", 4},
          {"num_key_value_heads", 2},
          {"head_dim", 16},
          {"num_experts", 8},
          {"num_experts_per_tok", 2},
          {"moe_intermediate_size", 64},
          {"norm_topk_prob", true},
          {"initializer_range", 0.1},
          {"max_position_embeddings", 32}};
}

fs::path write_tiny_job(const Scratch& scratch) {
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(7);
  formats::write_npy(scratch / "train.npy", at::randint(300, {16 * 100 + 1}, generator, at::kInt));
  formats::write_npy(scratch / "valid.npy", at::randint(300, {16 * 19 + 5}, generator, at::kInt));
  const nlohmann::json job = {
      {"job", {{"dump_folder", scratch / "out"}, {"device", "cpu"}}},
      {"model", {{"config", tiny_config()}}},
      {"data", {{"train", scratch / "train.npy"}, {"validation", scratch / "valid.npy"}}},
      // With `auto`, what a test may expect would depend on the processor.
      {"training",
       {{"steps", 4},
        {"seq_len", 16},
        {"global_batch_size", 8},
        {"mixed_precision_param", "float32"}}},
      {"lr_scheduler", {{"warmup_steps", 1}}},
      {"moe", {{"aux_loss_coeff", 0.1}}},
      {"metrics", {{"log_freq", 1}}}};
  return scratch.write("job.yaml", job.dump());
}

trainer::Job tiny_job(const Scratch& scratch, const std::vector<std::string>& overrides) {
  trainer::Job job = trainer::read_job(write_tiny_job(scratch), overrides);
  if (std::ranges::count(overrides, "--model.config=null") > 0) job.model.config = Json::object();
  return job;
}

}  // namespace switchyard::test
