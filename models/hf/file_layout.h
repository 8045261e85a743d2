// How a family's published files name its parameters, and arrange a layer's router and experts. The
// defaults are Qwen3-MoE's, whose names are those in memory.
//
// E experts, D width, F an expert's inner width.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace switchyard::models {

struct Rename {
  std::string ours;
  std::string theirs;
};

struct FileLayout {
  std::string_view block = "mlp";    // Under model.layers.N. The other names are under this one.
  std::string_view router = "gate";  // Its .weight, its .bias and its state.

  // Experts come one by one, as experts.N.NAME.weight,
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";

  // or in two stacks, [E, 2F, D] and [E, D, F]. Their biases, [E, 2F] and [E, D], add _bias to the
  // name. Import takes either form, and `stacked` says which one export writes.
  bool stacked = false;
  std::string_view gate_up_stack = "experts.gate_up_proj";
  std::string_view down_stack = "experts.down_proj";
  bool transposed = false;   // The stacks are [E, D, 2F] and [E, F, D].
  bool interleaved = false;  // Gate and up alternate along 2F. Otherwise gate is the first half.

  std::vector<Rename> renames;  // Of any part of a name, in this order, after all of the above.
  std::string body = "model.";  // What the names start with, which a multimodal wrapper changes.
  std::vector<Rename> copies;   // Whole names of tensors that files have a second time.
};

}  // namespace switchyard::models
