#include "trainer/checkpoint/resume.h"

#include "parallel/comm/texts.h"
#include "trainer/job/job_changes.h"
#include "trainer/plan/memory_check.h"

namespace switchyard::trainer {
namespace {

// Returns the damage that this rank found, if any.
std::string load(Trainer& trainer, const Inputs& inputs, const fs::path& path) {
  try {
    CheckpointReader checkpoint(path);
    read_state(checkpoint, trainer.state());
    trainer.go_on_from(starting_progress(checkpoint.manifest(), inputs));
    return "";
  } catch (const Damaged& error) {
    return error.what();
  }
}

}  // namespace

void settle_compute_dtype(Inputs& inputs, const parallel::World& world) {
  if (inputs.job.training.mixed_precision_param != parallel::kAutoDtype) return;
  nlohmann::json stored;
  world.together([&] {
    if (world.rank() == 0)
      stored = recorded_value(RunFolder::peek(inputs), "training.mixed_precision_param");
  });
  const auto on_any_rank = [&](bool holds) {
    return world.all().all_sum(at::tensor({int64_t{holds}}, at::kLong)).item<bool>();
  };
  const bool began_in_bfloat16 = on_any_rank(stored == "bfloat16");
  const bool needs_float32 = on_any_rank(stored == "float32" || inputs.compute_dtype == at::kFloat);
  const at::ScalarType settled = needs_float32 && !began_in_bfloat16 ? at::kFloat : at::kBFloat16;
  const bool widens = settled == at::kFloat && inputs.compute_dtype != at::kFloat;
  inputs.compute_dtype = settled;
  world.together([&] {
    if (widens) check_memory(inputs, world.size(), world.local_size());
  });
}

void count_steps_from_start_point(Inputs& inputs, const parallel::World& world) {
  if (!inputs.epochs) return;
  const at::Tensor steps = at::tensor({inputs.job.training.steps}, at::kLong);
  world.together([&] {
    const std::optional<Manifest> start_point =
        world.rank() == 0 ? StartPoint::peek(inputs) : std::nullopt;
    if (start_point) steps.fill_(last_step_of_epochs(*start_point, inputs));
  });
  world.all().broadcast(steps, 0);
  inputs.job.training.steps = steps.item<int64_t>();
}

Start agree_on_start(const Inputs& inputs, RunFolder* folder, const parallel::World& world) {
  const bool is_first = folder != nullptr;
  const auto from_first = std::bind_front(parallel::broadcast_text, world.all());
  const std::string token = from_first(is_first ? folder->token() : "");
  const bool is_own = !from_first(is_first && folder->start_point().is_own() ? "own" : "").empty();
  const fs::path path =
      from_first(is_first && folder->start_point().exists() ? folder->start_point().path() : "");

  const std::string& root = inputs.job.job.dump_folder;
  const bool must_share = inputs.job.checkpoint.enable || is_own;
  world.together([&] {
    require(is_first || !must_share || FolderLock::is_on(root, token),
            "every rank writes its part of a checkpoint, but job.dump_folder = {} is not the "
            "folder that rank 0 sees; put it on a file system that all machines share, or set "
            "checkpoint.enable to false",
            root);
  });
  if (path.empty()) return {token};
  // Machines may mount the run's folder at different paths.
  return {token, is_own ? CheckpointDirectory(root).root() / path.filename() : path};
}

void resume(Trainer& trainer, const Inputs& inputs, fs::path checkpoint, RunFolder* folder,
            const parallel::World& world) {
  while (true) {
    std::string damage;
    world.together([&] { damage = load(trainer, inputs, checkpoint); });
    std::vector<std::string> found = parallel::gather_texts(world.all(), damage);
    std::erase(found, "");
    std::string earlier;
    world.together([&] {
      if (found.empty()) return;
      folder->start_point().pass_over(found[0]);
      earlier = folder->start_point().path().filename();
    });
    earlier = parallel::broadcast_text(world.all(), earlier);
    if (earlier.empty()) return;
    checkpoint.replace_filename(earlier);
  }
}

}  // namespace switchyard::trainer
