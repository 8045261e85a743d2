#include "trainer/resume.h"

#include "parallel/texts.h"

namespace switchyard::trainer {
namespace {

// Returns the damage that this rank found, if any.
std::string load(Trainer& trainer, const fs::path& path) {
  try {
    CheckpointReader checkpoint(path);
    read_state(checkpoint, trainer.state());
    trainer.go_on_from(checkpoint.manifest().progress);
    return "";
  } catch (const Damaged& error) {
    return error.what();
  }
}

}  // namespace

std::string require_shared_folder(const Inputs& inputs, RunFolder* folder,
                                  const parallel::World& world) {
  const bool must_share =
      folder != nullptr && (inputs.job.checkpoint.enable || folder->origin().is_own());
  std::string token = parallel::broadcast_text(world.all(), must_share ? folder->token() : "");
  const std::string& root = inputs.job.job.dump_folder;
  world.together([&] {
    require(
        token.empty() || world.rank() == 0 || FolderLock::is_on(root, token),
        "every rank writes its part of a checkpoint, but job.dump_folder = {} is not the folder "
        "that rank 0 sees; put it on a file system that all machines share, or set "
        "checkpoint.enable to false",
        root);
  });
  return token;
}

void resume(Trainer& trainer, const Inputs& inputs, RunFolder* folder,
            const parallel::World& world) {
  Origin* origin = folder != nullptr ? &folder->origin() : nullptr;
  const auto from_first = [&](const std::function<std::string()>& text) {
    return parallel::broadcast_text(world.all(), origin != nullptr ? text() : "");
  };
  // Machines may mount the run's folder at different paths.
  const fs::path base = from_first([&] { return origin->is_own() ? "own" : ""; }).empty()
                            ? fs::path()
                            : CheckpointShelf(inputs.job.job.dump_folder).root();
  for (std::string name = from_first([&]() -> std::string {
         if (!origin->exists()) return "";
         return origin->is_own() ? origin->path().filename() : origin->path();
       });
       !name.empty();) {
    std::string damage;
    world.together([&] { damage = load(trainer, base / name); });
    std::vector<std::string> found = parallel::gather_texts(world.all(), damage);
    std::erase(found, "");
    world.together([&] {
      if (!found.empty()) origin->pass_over(found[0]);
    });
    name = from_first([&] { return found.empty() ? "" : origin->path().filename().string(); });
  }
}

}  // namespace switchyard::trainer
