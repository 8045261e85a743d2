// What the commands that take --model share.
#pragma once

#include "base/error.h"
#include "base/options.h"
#include "hub/hub.h"
#include "launch/commands.h"
#include "models/loaded_model.h"

namespace switchyard::launch {

inline constexpr const char* kModelHelp = "A Hugging Face folder or hub id, float or quantised.";

inline constexpr const char* kInferenceAdvice =
    "use --dtype bfloat16, shorter sequences, or --device cpu";

inline void add_device(Options& options, std::string& device) {
  options.add("device", device, "Where to compute; auto takes a GPU if there is one.")
      .one_of({"auto", "cpu", "cuda"});
}

inline void add_dtype(Options& options, std::string& dtype) {
  options
      .add("dtype", dtype,
           "The type to compute in; auto is bfloat16 on a GPU, unless a KL is measured.")
      .one_of({"auto", "float32", "bfloat16"});
}

inline void add_text_field(Options& options, std::string& text_field) {
  options.add("text_field", text_field, "The field that holds the text of --dataset's records.");
}

template <typename Flags>
Flags read_flags(Arguments arguments) {
  Flags flags;
  flags.options().read_flags(arguments);
  return flags;
}

inline fs::path find_model(const std::string& name, std::string_view flag) {
  require(!name.empty(), "{} is missing; give a Hugging Face folder or hub id", flag);
  return hub::resolve(name, flag, hub::Wanted::kWeights);
}

}  // namespace switchyard::launch
