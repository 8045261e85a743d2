#pragma once

#include <functional>
#include <memory>

#include "parallel/group.h"

namespace switchyard::parallel {

// This process's place in the job. It joins the others if a launcher started it, and is a job of
// one otherwise. A process makes one.
class World {
 public:
  static constexpr double kJoinSeconds = 300;

  // Joining has this long, and so has each wait until set_timeout() is called.
  explicit World(double join_seconds = kJoinSeconds);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  const Group& all() const { return all_; }
  int64_t rank() const { return all_.rank(); }
  int64_t size() const { return all_.size(); }
  // This rank's share of the cores of its machine.
  int threads() const { return threads_; }

  // The ranks that pass the same colour, in order. All ranks call it.
  Group split(int64_t colour) const;
  // A wait in any group that lasts longer ends the job.
  void set_timeout(double seconds);

  // Runs `task`, which must not communicate, and then sleeps until every rank has finished its
  // own, however long that takes. If any threw an InputError or a JobError, all throw the same
  // JobError.
  void together(const std::function<void()>& task) const;

  // Ends every rank. For a failure that the others know nothing of.
  [[noreturn]] void abort(int status) const;

 private:
  struct Links;

  std::unique_ptr<Links> links_;  // Null if no launcher started this process.
  int threads_;
  Group all_;
  Group untimed_;
};

}  // namespace switchyard::parallel
