#include "base/error.h"
#include "launch/commands.h"

namespace switchyard::launch {

void prepare(Arguments, parallel::World&) {
  throw JobError("the command prepare is not supported yet", kBadInputStatus);
}

std::string prepare_options() { return ""; }

}  // namespace switchyard::launch
