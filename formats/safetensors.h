// The safetensors format: an 8-byte length, a JSON header, then raw little-endian tensors.
#pragma once

#include <ATen/ATen.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"

namespace switchyard::formats {

using at::Tensor;

// Checks every size and offset in the header. The tensors are read-only windows on the mapped
// file, which they keep open, so nothing is read until it is used.
std::map<std::string, Tensor> read_safetensors(const fs::path& path);

struct TensorEntry {
  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
};

// Writes the header at once and the tensors one at a time, so that they need not all be in memory.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, std::vector<TensorEntry> entries);

  void write(const Tensor& tensor);  // The next entry's, converted to that entry's type.
  void finish();

 private:
  OutputFile file_;
  std::vector<TensorEntry> entries_;
  size_t next_ = 0;
};

// Widest type first, so that every tensor is aligned for readers that map the file.
std::vector<TensorEntry> entries_of(const std::map<std::string, Tensor>& tensors);

void write_safetensors(const fs::path& path, const std::map<std::string, Tensor>& tensors);

}  // namespace switchyard::formats
