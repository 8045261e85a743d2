#include "models/hf/model_code.h"

#include <sstream>

#include "models/hf/folder_files.h"

namespace switchyard::models {
namespace {

// An entry is "module.Class", or a list of those. "owner/name--module.Class" is kept elsewhere.
std::vector<std::string> modules_named_in(const nlohmann::json& auto_map) {
  std::vector<std::string> modules;
  for (const nlohmann::json& entry : auto_map) {
    for (const nlohmann::json& reference : entry) {  // A string iterates as itself.
      if (!reference.is_string()) continue;
      const std::string text = reference;
      if (text.find("--") == std::string::npos) modules.push_back(text.substr(0, text.find('.')));
    }
  }
  return modules;
}

// Those of its lines that begin `from .module`.
std::vector<std::string> modules_imported_by(const std::string& source) {
  std::vector<std::string> modules;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    std::string keyword;
    std::string module;
    std::istringstream(line) >> keyword >> module;
    if (keyword == "from" && module.size() > 1 && module.rfind('.') == 0)
      modules.push_back(module.substr(1));
  }
  return modules;
}

struct FoundModules {
  std::map<std::string, std::string> files;
  bool is_complete = true;
};

FoundModules find_modules(const nlohmann::json& auto_map, const FileReader& read) {
  FoundModules found;
  std::vector<std::string> modules = modules_named_in(auto_map);
  for (size_t i = 0; i < modules.size(); ++i) {
    const std::string name = modules[i] + ".py";
    if (found.files.contains(name)) continue;
    if (const std::optional<std::string> source = read(name)) {
      found.files[name] = *source;
      std::ranges::move(modules_imported_by(*source), std::back_inserter(modules));
    } else {
      found.is_complete = false;
    }
  }
  return found;
}

}  // namespace

std::optional<std::map<std::string, std::string>> read_model_code(const fs::path& folder,
                                                                  const nlohmann::json& auto_map) {
  FoundModules found = find_modules(auto_map, reader_of(folder));
  if (!found.is_complete) return std::nullopt;
  return std::move(found.files);
}

FileReader reader_of(const fs::path& folder) {
  return [folder](const std::string& name) {
    const fs::path path = file_within(folder, name);
    return fs::is_regular_file(path) ? std::optional<std::string>(MappedFile(path).bytes())
                                     : std::nullopt;
  };
}

std::map<std::string, std::string> read_code_named_in(const char* settings,
                                                      const FileReader& read) {
  // A file that is only handed on is not ours to refuse.
  const auto json =
      nlohmann::json::parse(read(settings).value_or(""), nullptr, /*allow_exceptions=*/false);
  const auto read_beside = [&](const std::string& name) {
    return name.find('/') == std::string::npos ? read(name) : std::nullopt;
  };
  return find_modules(member(json, "auto_map"), read_beside).files;
}

}  // namespace switchyard::models
