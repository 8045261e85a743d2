// NumPy's .npy format, versions 1 to 3, for one-dimensional integer arrays, without LibTorch.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/files.h"

namespace switchyard::formats {

struct NpyLayout {
  int64_t width;  // Bytes in a value: 1, 2, 4 or 8, little-endian.
  bool is_signed;
  int64_t count;
  size_t offset;  // Of the first value, which need not be aligned.
};

// `bytes` is the whole file, and its size is checked against the header. `name` is for errors.
NpyLayout parse_npy(std::string_view bytes, const std::string& name);

// Always 128 bytes. The layout's offset is ignored.
std::string npy_header(const NpyLayout& layout);

// Streams token ids to a file, which appears whole at finish(), or not at all. They are stored as
// uint16 if `vocab_size` allows, or else as int32.
class NpyWriter {
 public:
  NpyWriter(const fs::path& path, int64_t vocab_size);
  NpyWriter(const NpyWriter&) = delete;
  NpyWriter& operator=(const NpyWriter&) = delete;
  ~NpyWriter();

  void append(std::span<const int32_t> ids);
  int64_t count() const { return layout_.count; }
  void finish();

 private:
  void flush();

  fs::path path_;
  fs::path partial_;
  OutputFile file_;
  NpyLayout layout_;
  std::string buffer_;
};

}  // namespace switchyard::formats
