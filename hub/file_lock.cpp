#include "hub/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <thread>
#include <tuple>

namespace switchyard::hub {
namespace {

using namespace std::chrono_literals;

constexpr size_t kNoteSize = 64;

// Some tools remove a lock's file as they release it.
bool is_removed(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) != 0 || status.st_nlink == 0;
}

}  // namespace

FileLock::FileLock(const fs::path& file, const std::function<void(const std::string&)>& waiting) {
  fs::create_directories(file.parent_path());
  for (auto pause = 5ms;; pause = std::min(2 * pause, 250ms)) {
    descriptor_ = open(file.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor_ < 0)
      throw std::system_error(errno, std::generic_category(), "cannot write " + file.string());
    const int error = flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    if (error != 0 && error != EWOULDBLOCK) return;
    if (error == 0 && !is_removed(descriptor_)) break;
    std::string note(kNoteSize, '\0');
    note.resize(std::max<ssize_t>(pread(descriptor_, note.data(), note.size(), 0), 0));
    close(descriptor_);
    waiting(note);
    std::this_thread::sleep_for(pause);
  }
  is_held_ = true;
}

FileLock::~FileLock() {
  std::ignore = ftruncate(descriptor_, 0);
  close(descriptor_);
}

void FileLock::leave_note(std::string note) const {
  note.resize(kNoteSize, ' ');
  std::ignore = pwrite(descriptor_, note.data(), note.size(), 0);
}

}  // namespace switchyard::hub
