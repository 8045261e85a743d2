#include "quantize/store.h"

#include "base/error.h"
#include "base/log.h"
#include "formats/safetensors.h"

namespace switchyard::quantize {
namespace {

constexpr const char* kSettings = "settings.json";
constexpr std::string_view kRecord = ".done";

std::string first_difference(const nlohmann::json& before, const nlohmann::json& now) {
  const std::string path = nlohmann::json::diff(before, now).at(0).at("path");
  return path.substr(1, path.find('/', 1) - 1);
}

}  // namespace

void Store::prepare(const fs::path& folder, const Json& settings, const std::string& prefix,
                    bool overwrite) {
  nlohmann::json before = fs::exists(folder / kSettings) ? read_json_object(folder / kSettings)
                                                         : nlohmann::json::object();
  if (before.value("recipe", nlohmann::json()) == kWithState) before["recipe"] = settings["recipe"];
  if (before == nlohmann::json(settings)) return write_json(folder / kSettings, settings);
  std::vector<fs::path> records;
  std::vector<fs::path> others;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() == kRecord) records.push_back(path);
    if (path.extension() == ".safetensors") others.push_back(path);
  }
  if (!records.empty() && !overwrite) {
    reject(
        "{} holds an unfinished result with another {}; repeat its command to finish it, or use "
        "{}overwrite to drop it",
        folder.parent_path().string(), first_difference(before, settings), prefix);
  }
  for (const auto* paths : {&records, &others}) {
    for (const fs::path& path : *paths) fs::remove(path);
  }
  write_json(folder / kSettings, settings);
}

fs::path Store::file_of(const std::string& step, int64_t rank) const {
  return folder_ / fmt::format("{}.{}.safetensors", step, rank);
}

void Store::write(const std::string& step, int64_t rank, const Outcome& outcome) const {
  NamedTensors tensors;
  for (const auto& [name, value] : outcome.state) tensors[name] = value.cpu();
  for (const auto& [name, weight] : outcome.weights) {
    for (const auto& [suffix, part] : QuantizedWeight::kParts) {
      if ((weight.*part).defined()) tensors[name + "/" + suffix] = weight.*part;
    }
  }
  fs::remove(file_of(step, rank));  // Another process may still have it mapped.
  formats::write_safetensors(file_of(step, rank), tensors);
}

void Store::finish(const std::string& step, int64_t ranks, const Json& report) const {
  // As text, which keeps the order of its keys.
  write_json(folder_ / (step + std::string(kRecord)),
             {{"ranks", ranks}, {"report", report.dump()}});
}

std::optional<Json> Store::open(const std::string& step) {
  const fs::path path = folder_ / (step + std::string(kRecord));
  if (!fs::exists(path)) return std::nullopt;
  try {
    const nlohmann::json record = read_json_object(path);
    NamedTensors all;
    for (int64_t rank = 0; rank < record.at("ranks"); ++rank)
      all.merge(formats::read_safetensors(file_of(step, rank)));
    Json report = Json::parse(record.at("report").get<std::string>());
    all.merge(tensors_);
    tensors_ = std::move(all);
    return report;
  } catch (const std::exception& error) {
    reject("the unfinished result is damaged ({}); delete {} to start again", first_line(error),
           folder_.string());
  }
}

QuantizedWeight Store::quantized(const Layout& layout, const FileTensor& tensor) const {
  QuantizedWeight weight{layout.schemes.at(tensor.name)};
  for (const auto& [suffix, part] : QuantizedWeight::kParts) {
    if (const auto found = tensors_.find(tensor.name + "/" + suffix); found != tensors_.end())
      weight.*part = found->second;
  }
  return weight;
}

NamedTensors Store::input_ranges(const Layout& layout) const {
  NamedTensors ranges;
  for (const FileTensor& tensor : layout.tensors) {
    if (const auto found = tensors_.find(tensor.name + "/input_range"); found != tensors_.end())
      ranges[tensor.parameter] = found->second.clone();
  }
  return ranges;
}

}  // namespace switchyard::quantize
