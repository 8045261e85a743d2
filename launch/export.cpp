#include "base/error.h"
#include "launch/commands.h"

namespace switchyard::launch {

void export_checkpoint(Arguments, parallel::World&) {
  throw JobError("the command export is not supported yet", kBadInputStatus);
}

std::string export_options() { return ""; }

}  // namespace switchyard::launch
