#pragma once

#include <string>
#include <string_view>

#include "base/files.h"
#include "hub/library.h"

namespace switchyard::hub {

// The two sums that the hub names files by, in hexadecimal, from OpenSSL's libcrypto.
class Checksums {
 public:
  Checksums();

  std::string sha256(const fs::path& file) const;  // For files in large-file storage.
  std::string git_blob(const fs::path& file) const;

 private:
  std::string digest(const char* method, std::string_view prefix, const fs::path& file) const;

  Library library_;
};

}  // namespace switchyard::hub
