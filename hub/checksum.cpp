#include "hub/checksum.h"

#include <array>
#include <fstream>
#include <memory>
#include <span>

#include "base/error.h"

namespace switchyard::hub {
namespace {

Library load_libcrypto() {
  std::vector<std::string> names{"libcrypto.so.3", "libcrypto.so.1.1"};
#ifdef SWITCHYARD_LIBCRYPTO_PATH
  names.insert(names.begin() + 1, SWITCHYARD_LIBCRYPTO_PATH);
#endif
  return {"SWITCHYARD_LIBCRYPTO", std::move(names)};
}

}  // namespace

Checksums::Checksums() : library_(load_libcrypto()) {}

std::string Checksums::sha256(const fs::path& file) const { return digest("EVP_sha256", "", file); }

std::string Checksums::git_blob(const fs::path& file) const {
  return digest("EVP_sha1", fmt::format("blob {}", fs::file_size(file)) + '\0', file);
}

std::string Checksums::digest(const char* method, std::string_view prefix,
                              const fs::path& file) const {
  const auto start = library_.find<int(void*, const void*, void*)>("EVP_DigestInit_ex");
  const auto add = library_.find<int(void*, const void*, size_t)>("EVP_DigestUpdate");
  const auto finish = library_.find<int(void*, unsigned char*, unsigned*)>("EVP_DigestFinal_ex");
  const auto release = library_.find<void(void*)>("EVP_MD_CTX_free");
  const std::unique_ptr<void, void (*)(void*)> context(library_.find<void*()>("EVP_MD_CTX_new")(),
                                                       release);
  require(context && start(context.get(), library_.find<const void*()>(method)(), nullptr) == 1,
          "libcrypto refuses {}, so downloads cannot be checked", method);
  add(context.get(), prefix.data(), prefix.size());
  // A mapped shard would count towards the job's peak memory.
  std::ifstream stream(file, std::ios::binary);
  for (std::string piece(size_t{1} << 18, '\0'); stream;) {
    stream.read(piece.data(), std::ssize(piece));
    add(context.get(), piece.data(), stream.gcount());
  }
  require(stream.eof(), "cannot read {}", file.string());
  std::array<unsigned char, 64> sum{};
  unsigned size = 0;
  finish(context.get(), sum.data(), &size);
  return fmt::format("{:02x}", fmt::join(std::span(sum).first(size), ""));
}

}  // namespace switchyard::hub
