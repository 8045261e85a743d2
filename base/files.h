#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace switchyard {

namespace fs = std::filesystem;

// A whole file, mapped read-only. A missing or unreadable one is an InputError.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

// A file being written. Every failure throws, a full disk included.
class OutputFile {
 public:
  explicit OutputFile(fs::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  void sync();

 private:
  fs::path path_;
  int descriptor_;
};

// Readers see the old content or the new, never a part.
void write_file(const fs::path& path, std::string_view bytes);

// Rejects a path that is not, and cannot be made into, a folder we may write to. Leaves nothing.
void require_writable_folder(const fs::path& path, std::string_view key);

// The files that a path or glob names, sorted. Rejects a pattern that matches none.
std::vector<fs::path> expand_glob(const std::string& pattern);

}  // namespace switchyard
