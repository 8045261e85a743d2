// Models by their names on Hugging Face's hub. See docs/hub.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/files.h"

namespace switchyard::hub {

struct Settings;

// The config, tokeniser, chat template and generation config; or those and the safetensors.
enum class Wanted : uint8_t { kDescription, kWeights };

// `name` itself if it is a folder on this machine; else the snapshot of the hub id
// `owner/name[@revision]` in Hugging Face's cache, with what is missing downloaded. `key` names the
// option that gave it, for errors. Any number of processes may call this at once.
fs::path resolve(const std::string& name, std::string_view key, Wanted wanted);
// The same, with `settings` in place of the environment's.
fs::path resolve(const std::string& name, std::string_view key, Wanted wanted,
                 const Settings& settings);

}  // namespace switchyard::hub
