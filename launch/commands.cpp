#include "launch/commands.h"

#include "base/error.h"
#include "trainer/run.h"
#include "trainer/verify.h"

namespace switchyard::launch {
namespace {

trainer::Job read_job(const char* command, Arguments arguments, const parallel::World& world) {
  trainer::Job job;
  world.together([&] {
    require(!arguments.empty() && !arguments[0].starts_with("--"),
            "{0} needs a job first: switchyard {0} JOB.yaml [--section.key VALUE]...", command);
    job = trainer::read_job(arguments[0], arguments.subspan(1));
  });
  return job;
}

}  // namespace

void train(Arguments arguments, parallel::World& world) {
  trainer::run_job(read_job("train", arguments, world), world);
}

void verify(Arguments arguments, parallel::World& world) {
  trainer::verify_job(read_job("verify", arguments, world), world);
}

std::string train_options() { return trainer::Job().options().help(); }

}  // namespace switchyard::launch
