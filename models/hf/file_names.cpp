#include "models/hf/file_names.h"

#include <fmt/format.h>

namespace switchyard::models {
namespace {

const FileLayout kInMemory;

Location locate_in_stack(const FileTensor& tensor, const FileLayout& layout,
                         const std::string& block, std::string_view projection) {
  const bool is_down = projection == kInMemory.down;
  const bool is_bias = tensor.sizes.size() == 1;
  const int64_t outputs = tensor.sizes[0];
  Location location{
      .name = fmt::format("{}.{}{}", block, is_down ? layout.down_stack : layout.gate_up_stack,
                          is_bias ? "_bias" : ""),
      .sizes = tensor.slot->whole_sizes(),
      .is_stack = true,
      .is_transposed = layout.transposed && !is_bias,
      .rows = {0, outputs}};
  if (is_down) return location;
  location.sizes[1] *= 2;
  if (layout.interleaved) location.rows.step = 2;
  if (projection == kInMemory.up) location.rows.first = layout.interleaved ? 1 : outputs;
  return location;
}

Location locate_in_block(const FileTensor& tensor, const FileLayout& layout) {
  Location location{.name = tensor.name,
                    .sizes = tensor.sizes,
                    .rows = formats::Window::whole(tensor.sizes).rows};
  constexpr std::string_view kBlock = ".mlp.";
  const size_t start = tensor.parameter.find(kBlock);
  if (start == std::string::npos) return location;
  const std::string block = fmt::format("{}.{}", tensor.parameter.substr(0, start), layout.block);
  std::string_view rest = std::string_view(tensor.parameter).substr(start + kBlock.size());
  const auto take_word = [&rest] {
    const std::string_view word = rest.substr(0, rest.find('.'));
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    return word;
  };

  if (take_word() == kInMemory.router) {
    location.name = fmt::format("{}.{}.{}", block, layout.router, rest);
  } else if (tensor.expert) {
    const std::string_view projection = take_word();
    // The parameters of a layer's Projection have no place in its stack.
    if (layout.stacked && (rest == "weight" || rest == "bias"))
      return locate_in_stack(tensor, layout, block, projection);
    const std::string_view own = projection == kInMemory.gate ? layout.gate
                                 : projection == kInMemory.up ? layout.up
                                                              : layout.down;
    location.name = fmt::format("{}.experts.{}.{}.{}", block, *tensor.expert, own, rest);
  }
  return location;
}

}  // namespace

std::vector<int64_t> Location::as_stored(std::vector<int64_t> shape) const {
  if (is_transposed && shape.size() == 3) std::swap(shape[1], shape[2]);
  return shape;
}

void Location::put(Tensor& stack, int64_t expert, const Tensor& values,
                   at::ScalarType dtype) const {
  if (!stack.defined()) stack = at::empty(as_stored(sizes), dtype);
  rows.of(is_transposed ? stack[expert].t() : stack[expert], 0).copy_(values.detach());
}

Location locate(const FileTensor& tensor, const FileLayout& layout) {
  Location location = locate_in_block(tensor, layout);
  location.name = file_name(std::move(location.name), layout);
  return location;
}

std::string renamed(std::string name, const FileLayout& layout) {
  for (const auto& [ours, theirs] : layout.renames) {
    if (const size_t at = name.find(ours); at != std::string::npos)
      name.replace(at, ours.size(), theirs);
  }
  return name;
}

// A body that ends in "model." leaves the head beside it.
std::string file_name(std::string name, const FileLayout& layout) {
  name = renamed(std::move(name), layout);
  if (name.starts_with(kInMemory.body)) return layout.body + name.substr(kInMemory.body.size());
  if (!name.starts_with("lm_head") || !layout.body.ends_with("." + kInMemory.body)) return name;
  return layout.body.substr(0, layout.body.size() - kInMemory.body.size()) + name;
}

std::vector<std::string> known_names(const FileTensor& tensor, const FileLayout& layout) {
  std::vector<std::string> all{locate(tensor, layout).name};
  for (const char* body : kBodies) {
    if (layout.body == kInMemory.body && body != kInMemory.body) continue;
    const std::string name = file_name(tensor.name, {.renames = layout.renames, .body = body});
    std::erase(all, name);
    all.push_back(name);
  }
  return all;
}

FileLayout with_stored_body(FileLayout published, const std::map<std::string, Tensor>& tensors) {
  for (const char* body : kBodies) {
    if (tensors.contains(fmt::format("{}norm.weight", body))) published.body = body;
  }
  return published;
}

FileLayout one_by_one(const FileLayout& layout) {
  return {.block = layout.block,
          .router = layout.router,
          .renames = layout.renames,
          .body = layout.body};
}

std::vector<FileLayout> accepted_layouts(const FileLayout& published) {
  std::vector<FileLayout> layouts;
  // transformers 5 writes its own names if save_original_format is false. Those are ours, except
  // that GraniteMoE keeps its block's, and calls its router `router`.
  FileLayout in_memory = published;
  in_memory.block = kInMemory.block;
  FileLayout granite = one_by_one(published);
  granite.router = "router";
  for (FileLayout layout : {published, in_memory, granite}) {
    layouts.push_back(layout);
    layout.stacked = !layout.stacked;
    layouts.push_back(layout);
    layouts.push_back(one_by_one(layout));
  }
  return layouts;
}

}  // namespace switchyard::models
