#include "base/error.h"
#include "launch/commands.h"

namespace switchyard::launch {

void tokenize(Arguments, parallel::World&) {
  throw JobError("the command tokenize is not supported yet", kBadInputStatus);
}

std::string tokenize_options() { return ""; }

}  // namespace switchyard::launch
