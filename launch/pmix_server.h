// Lets the ranks of one machine start MPI without mpirun, which always listens on every interface,
// and which neither passes SIGTERM on nor leaves a rank's message alone.
#pragma once

#include "base/files.h"
#include "launch/ranks.h"

namespace switchyard::launch {

// A folder in memory that is removed even if this process is killed.
class SessionFolder {
 public:
  SessionFolder();
  SessionFolder(const SessionFolder&) = delete;
  SessionFolder& operator=(const SessionFolder&) = delete;
  ~SessionFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  int lifeline_ = -1;
  pid_t janitor_ = 0;
};

// The PMIx library's server, on loopback. A process makes one.
class PmixServer {
 public:
  PmixServer();
  PmixServer(const PmixServer&) = delete;
  PmixServer& operator=(const PmixServer&) = delete;
  ~PmixServer();

  // Announces a job, and returns what each of its ranks needs in its environment.
  std::vector<Variables> add_job(int64_t size);

 private:
  SessionFolder folder_;
  int jobs_ = 0;
};

}  // namespace switchyard::launch
