#include "base/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/log.h"

namespace switchyard {
namespace {

constexpr const char* kName = ".lock";
// For a killed holder to end, and for a network file system to show a new file.
constexpr double kPatienceSeconds = 3;

template <typename Condition>
bool soon(const Condition& condition) {
  for (const log::Stopwatch watch; !condition();) {
    if (watch.seconds() > kPatienceSeconds) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return true;
}

struct Holder {
  explicit Holder(const fs::path& file) {
    std::ifstream lines(file);
    std::getline(lines, token);
    std::getline(lines, process);
  }

  std::string token;
  std::string process;
};

bool is_still_named(int descriptor, const fs::path& path) {
  struct stat held{};
  struct stat named{};
  return fstat(descriptor, &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, std::string_view key) : file_(folder / kName) {
  std::random_device source;
  token_ = fmt::format("{:08x}{:08x}", source(), source());
  for (fs::path path = fs::absolute(folder); !fs::exists(path); path = path.parent_path())
    made_.push_back(path);
  if (!soon([&] { return take(key); })) {
    reject("{} is in use by a job that is running ({}); stop that, or choose another {}",
           folder.string(), Holder(file_).process, key);
  }
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string text = fmt::format("{}\nprocess {} on {}\n", token_, getpid(), host.data());
  if (ftruncate(descriptor_, 0) != 0 ||
      write(descriptor_, text.data(), text.size()) != std::ssize(text) || fsync(descriptor_) != 0) {
    const std::string cause = std::generic_category().message(errno);
    close(descriptor_);
    reject("{} = {} cannot be written: {}", key, folder.string(), cause);
  }
}

// NFS can lock a file that is open for writing, but not a folder.
bool FolderLock::take(std::string_view key) {
  std::error_code ignored;
  fs::create_directories(file_.parent_path(), ignored);
  descriptor_ = open(file_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    reject("cannot write {}: {}; choose another {}", file_.string(),
           std::generic_category().message(errno), key);
  }
  const int error = flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  if (error != 0 && error != EWOULDBLOCK) {
    log::warn("cannot lock {}: {}; make sure that no other job writes there", file_.string(),
              std::generic_category().message(error));
    return true;
  }
  // The holder before may have removed the file between our opening and our locking it.
  if (error == 0 && is_still_named(descriptor_, file_)) return true;
  close(descriptor_);
  return false;
}

FolderLock::~FolderLock() {
  if (is_still_named(descriptor_, file_)) unlink(file_.c_str());
  close(descriptor_);
  for (const fs::path& path : made_) rmdir(path.c_str());
}

void FolderLock::adopt_folder() {
  if (made_.empty()) made_.push_back(file_.parent_path());
}

bool FolderLock::is_held(const fs::path& folder) {
  const int descriptor = open((folder / kName).c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool is_held = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  close(descriptor);
  return is_held;
}

bool FolderLock::is_on(const fs::path& folder, const std::string& token) {
  return soon([&] {
    // Opening a folder makes NFS forget the names that it remembers as missing there.
    fs::path outer;
    for (const fs::path& part : fs::absolute(folder)) {
      std::error_code ignored;
      const fs::directory_iterator opened(outer /= part, ignored);
    }
    return Holder(folder / kName).token == token;
  });
}

}  // namespace switchyard
