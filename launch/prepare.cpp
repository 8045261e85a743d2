#include "base/error.h"
#include "launch/commands.h"
#include "parallel/world.h"
#include "trainer/inputs.h"

namespace switchyard::launch {
namespace {

struct PrepareFlags {
  int64_t show = 0;

  Options options() {
    Options options;
    options.add("show", show, "Print the job's first N samples, and which tokens are scored.")
        .at_least(0)
        .at_most(1 << 20);
    return options;
  }
};

}  // namespace

// Several ranks divide the files among them, through the cache.
void prepare(Arguments arguments, parallel::World& world) {
  world.together([&] {
    std::vector<std::string> own;
    std::vector<std::string> job;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool is_own = arguments[i] == "--show" || arguments[i].starts_with("--show=") ||
                          (i > 0 && arguments[i - 1] == "--show");
      (is_own ? own : job).push_back(arguments[i]);
    }
    PrepareFlags flags;
    flags.options().read_flags(own);
    require(!job.empty() && !job[0].starts_with("--"),
            "prepare needs a job first: switchyard prepare JOB.yaml [--show N]");
    const std::string shown =
        trainer::prepare_data(trainer::read_job(job[0], std::span(job).subspan(1)), flags.show);
    if (world.rank() == 0) fmt::print("{}", shown);
  });
}

std::string prepare_options() { return PrepareFlags().options().help() + train_options(); }

}  // namespace switchyard::launch
