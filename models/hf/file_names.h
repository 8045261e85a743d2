// Where a FileLayout puts each tensor.
#pragma once

#include <map>

#include "models/hf/file_layout.h"
#include "models/hf/file_tensors.h"

namespace switchyard::models {

// A tensor of a file, and the part of it that is meant.
struct Location {
  // Sizes in the order that the file has them.
  std::vector<int64_t> as_stored(std::vector<int64_t> shape) const;
  // Copies one expert's values into a stack as the file has it, which the first call allocates.
  void put(Tensor& stack, int64_t expert, const Tensor& values, at::ScalarType dtype) const;

  std::string name;
  // Of a stack, they are [experts, outputs, inputs], even where the file has it transposed.
  std::vector<int64_t> sizes;
  bool is_stack = false;
  bool is_transposed = false;
  formats::Range rows;  // Of the tensor, or of one expert in the stack.
};

Location locate(const FileTensor& tensor, const FileLayout& layout);

// After the layout's renames alone, as transformers names it in a model of text only.
std::string renamed(std::string name, const FileLayout& layout);
// The same, under the layout's body.
std::string file_name(std::string name, const FileLayout& layout);

// What a language model's names start with: in vLLM's wrappers, in transformers', and by itself.
inline constexpr const char* kBodies[] = {"language_model.model.", "model.language_model.",
                                          "model."};

// All that a tensor is called, in the file and by its loaders. The last is renamed()'s.
std::vector<std::string> known_names(const FileTensor& tensor, const FileLayout& layout);

// `published`, with the body that these tensors have.
FileLayout with_stored_body(FileLayout published, const std::map<std::string, Tensor>& tensors);

// With one tensor for each expert, under the usual names of projections, as auto-round writes.
FileLayout one_by_one(const FileLayout& layout);

// All that transformers and auto-round write for a family, its published form first.
std::vector<FileLayout> accepted_layouts(const FileLayout& published);

}  // namespace switchyard::models
