// Where llama.cpp wants each of a model's tensors.
#pragma once

#include "models/gguf_spec.h"
#include "quantize/export/format.h"

namespace switchyard::quantize::gguf {

// The types that a tensor may have. Only kAny can be rounded.
enum class Storage : uint8_t { kAny, kHalf, kFloat32 };

// A tensor of the file, which is made of one of ours or of a stack of experts.
struct Place {
  // From a source's floats or packed rows to its part of this tensor, one row after another.
  Tensor arrange(const Tensor& source) const;
  // Copies such floats to where they came from.
  void restore(const Tensor& arranged, const Tensor& source) const;
  // How many inputs stay together, which a type's blocks must divide.
  int64_t unbroken_inputs() const;

  std::string name;
  models::GgufTensor form;
  Storage storage = Storage::kAny;
  int64_t layer = -1;
  std::vector<int64_t> sizes;
  std::vector<FileTensor> sources;
  Tensor rows;  // Those that it takes of a source, if not all in order.
};

// In the file's order. A source may have several places.
std::vector<Place> place_tensors(const Layout& layout);
// The first place of one tensor.
Place place_of(const FileTensor& tensor, const models::ModelConfig& config);

}  // namespace switchyard::quantize::gguf
