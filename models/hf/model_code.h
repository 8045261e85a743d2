// The Python modules with which a folder teaches transformers its model, tokeniser and processor.
// They are copied, and never run.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "base/json.h"

namespace switchyard::models {

// By file name: the modules that a config's `auto_map` names, and those that they import from the
// same folder. Unset if one is missing, since transformers would then fail on that auto_map.
std::optional<std::map<std::string, std::string>> read_model_code(const fs::path& folder,
                                                                  const nlohmann::json& auto_map);

// Gives a file of a folder by its name, or nothing if it is not there.
using FileReader = std::function<std::optional<std::string>(const std::string& name)>;

FileReader reader_of(const fs::path& folder);  // It rejects what file_within() rejects.

// As read_model_code(), for the auto_map in the JSON file `settings`. Missing modules are left out.
std::map<std::string, std::string> read_code_named_in(const char* settings, const FileReader& read);

}  // namespace switchyard::models
