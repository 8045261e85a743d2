#include "tests/cuda/stand_in/calls.h"

#include <utility>

namespace switchyard::stand_in {

// It is printed too, since the caller may turn the status into an abort.
void note_refusal(const char* function, const Refusal& refusal) {
  const std::string& line =
      the<Journal>().refusals.emplace_back(fmt::format("{}: {}", function, refusal.what()));
  fmt::print(stderr, "The CUDA stand-in refuses {}\n", line);
}

Journal take_journal() {
  const std::scoped_lock lock(the<std::mutex>());
  return std::exchange(the<Journal>(), {});
}

}  // namespace switchyard::stand_in
