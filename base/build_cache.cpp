#include "base/build_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "base/hash.h"
#include "base/log.h"
#include "base/process.h"

namespace switchyard {
namespace {

// What it holds is loaded as code, so nobody else may be able to write there.
fs::path cache_folder() {
  const fs::path home = environment("HOME").value_or(fs::temp_directory_path());
  const fs::path caches = environment("XDG_CACHE_HOME").value_or(home / ".cache");
  const fs::path root = environment("SWITCHYARD_CACHE").value_or(caches / "switchyard");
  fs::path folder = fs::absolute(root / "kernels");
  fs::create_directories(root);
  mkdir(folder.c_str(), 0700);
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0 || status.st_uid != geteuid() ||
      (status.st_mode & 022) != 0) {
    throw BuildError(fmt::format(
        "{} is not a folder that only you can write to; set SWITCHYARD_CACHE", folder.string()));
  }
  return folder;
}

// Loading a truncated entry can crash, so each ends in a checksum, which the loader ignores.
std::string checksum(std::string_view bytes) { return fmt::format("{:016x}", hash_bytes(bytes)); }

bool is_intact(const fs::path& entry) {
  if (!fs::exists(entry)) return false;
  const MappedFile file(entry);
  const std::string_view bytes = file.bytes();
  return bytes.size() > 16 && bytes.ends_with(checksum(bytes.substr(0, bytes.size() - 16)));
}

// Ranks want the same entry at the same time, so one builds it while the others wait. They do not
// wait for ever: the builder may be stopped, and the file system may have no locks.
class BuildTurn {
 public:
  explicit BuildTurn(const fs::path& entry)
      : path_(entry.string() + ".lock"),
        descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
    constexpr double kPatience = 20;
    for (const log::Stopwatch watch; flock(descriptor_, LOCK_EX | LOCK_NB) != 0 &&
                                     errno == EWOULDBLOCK && watch.seconds() < kPatience;)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  BuildTurn(const BuildTurn&) = delete;
  BuildTurn& operator=(const BuildTurn&) = delete;
  ~BuildTurn() {
    unlink(path_.c_str());
    close(descriptor_);
  }

 private:
  std::string path_;
  int descriptor_;
};

}  // namespace

fs::path cached_build(const std::string& key, std::string_view extension,
                      const std::function<std::string(const fs::path& scratch)>& build) try {
  fs::path entry = cache_folder() / fmt::format("{:016x}{:016x}{}", hash_bytes(key, 1),
                                                hash_bytes(key, 2), extension);
  if (is_intact(entry)) return entry;
  const BuildTurn turn(entry);
  if (is_intact(entry)) return entry;
  // Several may still build one entry, so each builds its own and publishes it by renaming.
  std::string scratch = entry.string() + ".XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) throw BuildError("cannot create " + scratch);
  const std::string bytes = build(scratch);
  write_file(scratch + "/checked", bytes + checksum(bytes));
  fs::rename(scratch + "/checked", entry);
  fs::remove_all(scratch);
  return entry;
} catch (const std::runtime_error& error) {  // A full disk, or a home that cannot be written.
  throw BuildError(error.what());
}

}  // namespace switchyard
