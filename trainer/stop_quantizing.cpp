#include "trainer/stop_quantizing.h"

#include "base/log.h"
#include "base/process.h"
#include "base/stop_signals.h"

namespace switchyard::trainer {

std::jthread stop_at_a_signal(const parallel::World& world) {
  return std::jthread([&world](const std::stop_token& done) {
    while (!done.stop_requested() && StopSignals::received() == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (done.stop_requested()) return;
    log::warn_on_any_rank(fmt::format("stopped on {}; the same command goes on quantizing",
                                      signal_name(StopSignals::received())));
    world.abort(kSavedStatus);
  });
}

}  // namespace switchyard::trainer
