#include "tests/parallel/training.h"

#include <sstream>

namespace switchyard::test {
namespace {

parallel::Mesh make_mesh(Training::Where where, const parallel::Degrees& degrees) {
  if (where == Training::kOnAllRanks) return {world(), degrees};
  parallel::Mesh mesh;
  if (where == Training::kLoopedBack) {
    mesh.all = mesh.data = mesh.expert = world().loop_back();
    mesh.whole_shards = mesh.expert_shards = mesh.replicas = mesh.tied_replicas =
        world().loop_back(parallel::Traffic::kBackground);
  }
  return mesh;
}

Flags all_flags(Training::Where where, const Flags& flags, at::Device device) {
  const Flags dtype = device.is_cpu() ? Flags() : Flags{"--training.mixed_precision_param=auto"};
  return dtype + flags + (where == Training::kAlone ? Flags{"--compile.enable=false"} : Flags());
}

}  // namespace

Flags layout(const std::string& words) {
  const std::map<std::string, std::string> keys = {
      {"replicate", "data_parallel_replicate_degree"},
      {"shard", "data_parallel_shard_degree"},
      {"reshard", "fsdp_reshard_after_forward"},
      {"expert", "expert_parallel_degree"},
      {"chunks", "expert_parallel_chunks"},
      {"tensor", "tensor_parallel_degree"},
      {"context", "context_parallel_degree"},
      {"pipeline", "pipeline_parallel_degree"},
      {"schedule", "pipeline_parallel_schedule"},
      {"microbatch", "pipeline_parallel_microbatch_size"},
      {"stages", "pipeline_parallel_stages_per_rank"}};
  Flags flags;
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const size_t end = word.find('=');
    flags.push_back(word.starts_with("--")
                        ? word
                        : "--parallelism." + keys.at(word.substr(0, end)) + word.substr(end));
  }
  return flags;
}

Training::Training(Where where, const Flags& flags, at::Device device)
    : inputs(tiny_job(scratch, all_flags(where, flags, device)),
             where == kOnAllRanks ? world().size() : 1, 1, device),
      mesh(make_mesh(where, inputs.job.parallelism)),
      trainer(inputs, mesh) {}

Named Training::gather(Tensor nn::Piece::* field) {
  Named all;
  trainer.gather(field, [&](const models::FileTensor& tensor, const Tensor& value) {
    all[tensor.name] = value.clone();
  });
  return all;
}

void Training::edit_weights(const std::function<void(const std::string&, const Tensor&)>& change) {
  Named all = Training(kAlone, {"--model.config", inputs.job.model.config.dump()}).weights();
  for (const auto& [name, value] : all) change(name, value);
  models::fill_pieces(trainer.pieces(),
                      [&](const models::FileTensor& tensor) { return all.at(tensor.name); });
}

void expect_close(const Named& got, const Named& want, double tolerance) {
  if (world().rank() != 0) return;
  ASSERT_EQ(got.size(), want.size());
  for (const auto& [name, value] : want) ASSERT_TRUE(close(got.at(name), value, tolerance)) << name;
}

trainer::StepStats expect_the_same_step(Training& together, Training& alone) {
  const trainer::StepStats want = alone.trainer.step();
  trainer::StepStats got = together.trainer.step();
  EXPECT_NEAR(got.loss / want.loss, 1, 1e-6);
  EXPECT_NEAR(got.aux_loss, want.aux_loss, 1e-6 * want.aux_loss);
  EXPECT_NEAR(got.grad_norm / want.grad_norm, 1, 1e-6);
  EXPECT_TRUE(got.load_LE.equal(want.load_LE));
  EXPECT_EQ(got.dropped, want.dropped);
  expect_close(together.gradients(), alone.gradients(), 1e-5);
  return got;
}

void expect_one_trace_per_region(const trainer::Trainer& trainer) {
  for (const compile::RegionReport& report : trainer.reports()) {
    EXPECT_EQ(report.traces, 1) << report.name;
    EXPECT_THAT(report.fallback_reasons, ElementsAre()) << report.name;
  }
}

}  // namespace switchyard::test
