// What the commands that take --model share.
#pragma once

#include "base/error.h"
#include "base/options.h"
#include "hub/hub.h"
#include "launch/commands.h"
#include "models/loaded_model.h"
#include "parallel/device.h"
#include "parallel/device_names.h"
#include "trainer/checkpoint/export.h"

namespace switchyard::launch {

inline constexpr const char* kModelHelp = "A Hugging Face folder or hub id, float or quantised.";

inline constexpr const char* kAdapterHelp = "The folder of a peft adapter to run over --model.";

inline constexpr const char* kInferenceAdvice =
    "use --dtype bfloat16, shorter sequences, or --device cpu";

inline void add_device(Options& options, parallel::DeviceChoice& device) {
  options.add("device", device, parallel::kDeviceChoices,
              "Where to compute; auto takes a GPU if there is one.");
}

inline void add_dtype(Options& options, at::ScalarType& dtype) {
  options.add(
      "dtype", dtype, parallel::kComputeDtypes,
      "The precision. auto is float32 if a KL is measured, and otherwise bfloat16 on a GPU. A CPU "
      "keeps activations in float32, and multiplies weights of up to 16 bits as integers unless "
      "this is float32.");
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

// The same for the commands that compute with a Hugging Face folder, and with nothing else.
inline fs::path find_loadable_model(const std::string& name, std::string_view flag) {
  std::error_code ignored;
  const fs::path given = name;
  const bool has_config = fs::exists(given / "config.json", ignored);
  const fs::path gguf = given.extension() == ".gguf" ? given : given / "model.gguf";
  require(has_config || !fs::is_regular_file(gguf, ignored),
          "{} {} is GGUF, which only llama.cpp reads: llama-cli -m {}", flag, name, gguf.string());
  require(name.empty() || has_config || !fs::exists(given / "model/config.json", ignored),
          "{} {} is a run's folder; its final model is {}", flag, name, (given / "model").string());
  require(has_config || !fs::exists(given / "adapter_config.json", ignored),
          "{} {} is an adapter; give it as --adapter, and its base as --model", flag, name);
  fs::path folder = find_model(name, flag);
  require(
      !trainer::holds_checkpoint(folder),
      "{0} {1} holds a checkpoint; `switchyard export {1} --output_dir DIR` makes a model of it",
      flag, name);
  return folder;
}

// `dtype` is that of --dtype. Rounding to bfloat16 can move a model as far as quantising it does,
// so auto rounds nothing if a KL is measured.
inline models::LoadedModel load_for_inference(const std::string& name, std::string_view flag,
                                              at::Device device, at::ScalarType dtype,
                                              const std::string& adapter,
                                              bool measures_kl = false) {
  const bool is_auto = dtype == parallel::kAutoDtype;
  return {find_loadable_model(name, flag), flag, device,
          is_auto && (measures_kl || device.is_cpu()) ? at::kFloat
                                                      : parallel::choose_dtype(dtype, device),
          models::LoadedModel::ForInference{
              .may_round = is_auto ? !measures_kl : dtype != at::kFloat, .adapter = adapter}};
}

}  // namespace switchyard::launch
