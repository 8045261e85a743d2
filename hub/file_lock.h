#pragma once

#include <functional>
#include <string>

#include "base/files.h"

namespace switchyard::hub {

// flock() on a file, as huggingface_hub takes it. The system releases it if the process dies.
class FileLock {
 public:
  // Waits for as long as another holds it, and now and then passes that one's note to `waiting`.
  FileLock(const fs::path& file, const std::function<void(const std::string& note)>& waiting);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  bool is_held() const { return is_held_; }  // False on a file system that has no locks.
  void leave_note(std::string note) const;   // A few words, for those who wait.

 private:
  int descriptor_ = -1;
  bool is_held_ = false;
};

}  // namespace switchyard::hub
