#include "tests/support.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <fstream>

#include "base/error.h"
#include "base/log.h"
#include "formats/npy.h"
#include "kernels/allocator.h"
#include "tests/gpu/simulator.h"

namespace switchyard::test {
namespace {

// A test draws the same numbers alone as after others.
class Reseed final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo&) override { at::manual_seed(0); }
};

}  // namespace

parallel::World& world() {
  static parallel::World instance;
  return instance;
}

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "switchyard test é.XXXXXX";
  TORCH_CHECK(mkdtemp(pattern.data()) != nullptr, "cannot create ", pattern);
  root_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(root_, ignored);
}

fs::path Scratch::write(const std::string& name, std::string_view bytes) const {
  fs::create_directories((root_ / name).parent_path());
  write_file(root_ / name, bytes);
  return root_ / name;
}

std::string rejection(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(accepted)";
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
      {"training", {{"steps", 4}, {"seq_len", 16}, {"global_batch_size", 8}}},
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

std::vector<nlohmann::json> read_json_lines(const fs::path& path) {
  std::ifstream file(path);
  std::vector<nlohmann::json> rows;
  for (std::string line; std::getline(file, line);) rows.push_back(nlohmann::json::parse(line));
  return rows;
}

}  // namespace switchyard::test

// NOLINTNEXTLINE(bugprone-exception-escape): a failure may as well abort.
// What CI leaves out, to stay within ten minutes.
constexpr const char* kSlowest[] = {
    "Command.BadInputIsOneLineOnAnyNumberOfRanksAndLeavesOutputWhole",
    "Families.EachCompilesOnceInEveryCheckpointingMode",
    "Launchers.ANodeThatIsEarlyForTheNextJobOnAPortWaitsForIt",
    "Launchers.LayoutsMatchOneProcessOverGloo",
    "Layouts.BFloat16StaysNearFloat32",
    "Nvrtc.EveryKernelOfThePublishedShapesCompilesForSm90",
    "Permute.ABufferOfOverTwoToTheThirtyOneElementsStaysIntact",
    "RandomPrograms.MatchEagerWithTheirGradients/2",
    "RandomPrograms.MatchEagerWithTheirGradients/3",
    "Ranks.TwoHundredStepsMakeOneTracePerRegionInEveryMode"};

int main(int argc, char** argv) {
  using namespace switchyard;
  ::testing::InitGoogleMock(&argc, argv);
  // Tests run side by side, so idle threads must not spin; and their kernels and tokens stay out
  // of the user's cache.
  setenv("OMP_WAIT_POLICY", "passive", 1);
  setenv("SWITCHYARD_CACHE",
         (fs::read_symlink("/proc/self/exe").parent_path() / "../cache").c_str(), 1);
  const test::Scratch tokens;
  setenv("SWITCHYARD_TOKEN_CACHE", (tokens / "tokens").c_str(), 1);
  at::set_num_threads(test::world().size() > 1 ? 1 : 2);
  ::testing::UnitTest::GetInstance()->listeners().Append(new test::Reseed);
  log::set_rank(test::world().rank());
  kernels::install_caching_allocator();
  const std::string filter = GTEST_FLAG_GET(filter);
  if (filter.find("Cuda") >= filter.find('-')) test::install_simulated_gpu();
  if (std::getenv("SWITCHYARD_TEST_QUICK") != nullptr) {
    GTEST_FLAG_SET(filter,
                   fmt::format("{}{}{}", filter, filter.find('-') == std::string::npos ? '-' : ':',
                               fmt::join(kSlowest, ":")));
  }
  return RUN_ALL_TESTS();
}
