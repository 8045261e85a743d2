#include "hub/hub.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "hub/download.h"
#include "hub/shared_listing.h"
#include "hub/tokenizer_file_names.h"

namespace switchyard::hub {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

// config.json makes a snapshot usable, so it comes last.
std::vector<const char*> description_files() {
  std::vector<const char*> names{"generation_config.json"};
  std::ranges::copy(kProcessorFiles, std::back_inserter(names));
  std::ranges::copy(kTokenizerFiles, std::back_inserter(names));
  names.push_back(kConfig);
  return names;
}

// One of those whose names only a listing can tell. Any Python module may be named by an auto_map
// or imported by one that is; those are copied into outputs, and never run.
bool is_further_tokenizer_file(const std::string& name) {
  const std::string templates = std::string(kMoreChatTemplates) + "/";
  if (!name.starts_with(templates)) return name.ends_with(".py") && is_file_name(name);
  return name.ends_with(".jinja") && is_file_name(name.substr(templates.size()));
}

bool is_folder(const std::string& name) {
  std::error_code ignored;
  return fs::is_directory(name, ignored);
}

// Rejects what is more likely a mistyped path, so that no server hears of it.
ModelId as_model_id(const std::string& name, std::string_view key) {
  require(!name.empty(), "{} is missing; give a Hugging Face folder or a hub id", key);
  std::error_code ignored;
  require(!fs::exists(name, ignored), "{}: {} is not a folder", key, name);
  const std::optional<ModelId> id = parse_model_id(name);
  require(id.has_value(), "{}: no such folder: {}; nor is it a hub id, owner/name[@revision]", key,
          name);
  require(!is_folder(id->owner),
          "{}: no such folder: {}; it is not taken for a hub id, since {} is a folder here", key,
          name, id->owner);
  return *id;
}

std::vector<std::string> shards_in(const fs::path& index) {
  std::set<std::string> names;
  for (const nlohmann::json& entry :
       read_json_object(index).value("weight_map", nlohmann::json())) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    if (!is_file_name(name) || !name.ends_with(".safetensors"))
      reject("{} names {:.200}, which is not a safetensors file beside it", kIndex, entry.dump());
    names.insert(name);
  }
  require(!names.empty(), "{} names no safetensors", kIndex);
  return {names.begin(), names.end()};
}

// The first file without which the snapshot is of no use. Other tools fetch only the
// tokeniser files that they read, and do not always note the rest as absent; so those cannot be
// insisted on.
std::optional<std::string> first_missing(const Cache& cache, const std::string& commit,
                                         Wanted wanted) {
  if (wanted == Wanted::kDescription && cache.has(commit, kTokenizer)) return std::nullopt;
  if (!cache.has(commit, kConfig)) return kConfig;
  if (wanted == Wanted::kDescription || cache.has(commit, kWeights)) return std::nullopt;
  if (!cache.has(commit, kIndex)) return kWeights;
  for (const std::string& shard : shards_in(cache.snapshot(commit) / kIndex)) {
    if (!cache.has(commit, shard)) return shard;
  }
  return std::nullopt;
}

bool knows_every_tokenizer_file(const Cache& cache, const std::string& commit) {
  return std::ranges::all_of(description_files(), [&](const char* name) {
    return cache.has(commit, name) || cache.is_noted_absent(commit, name);
  });
}

// All but the shards, whose names are in the index.
std::vector<std::string> first_files(const Listing& listing, Wanted wanted) {
  const auto has = [&](const char* name) { return listing.files.contains(name); };
  require(wanted == Wanted::kDescription || has(kWeights) || has(kIndex),
          "the model has no safetensors: neither {} nor {}; to convert other weights, load them in "
          "transformers and call save_pretrained()",
          kWeights, kIndex);
  require(has(kConfig) || (wanted == Wanted::kDescription && has(kTokenizer)),
          "the model has no {}", kConfig);
  std::vector<std::string> names;
  if (wanted == Wanted::kWeights && !has(kWeights)) names.emplace_back(kIndex);
  std::ranges::copy_if(listing.files, std::back_inserter(names), is_further_tokenizer_file);
  std::ranges::copy_if(description_files(), std::back_inserter(names), has);
  return names;
}

void complete_snapshot(Remote& remote, const Cache& cache, const Listing& listing, Wanted wanted,
                       const std::string& name) {
  const std::string& commit = listing.commit;
  download(remote, cache, commit, first_files(listing, wanted), "downloading " + name);
  for (const char* file : description_files()) {
    if (!listing.files.contains(file)) cache.note_absent(commit, file);
  }
  if (wanted == Wanted::kDescription) return;
  std::vector<std::string> weights{kWeights};
  if (!listing.files.contains(kWeights)) {
    cache.note_absent(commit, kWeights);
    weights = shards_in(cache.snapshot(commit) / kIndex);
  }
  for (const std::string& file : weights)
    require(listing.files.contains(file), "{} names {}, which the model lacks", kIndex, file);
  download(remote, cache, commit, weights, "downloading the weights of " + name);
}

fs::path find_snapshot(const std::string& name, const ModelId& id, Wanted wanted,
                       const Settings& settings) {
  const Cache cache(settings.cache, id);
  const std::optional<std::string> known = cache.commit_of(id.revision);
  const auto missing = known ? first_missing(cache, *known, wanted) : "the model";
  if (settings.offline) {
    require(!missing,
            "HF_HUB_OFFLINE is set, and {} is not in the cache at {}; unset it to download",
            missing.value_or(""), settings.cache.string());
    return cache.snapshot(*known);
  }
  // A commit never changes.
  if (!missing && known == id.revision && knows_every_tokenizer_file(cache, *known))
    return cache.snapshot(*known);

  std::optional<Remote> remote;
  Listing listing;
  try {
    listing = shared_listing(remote.emplace(id, settings), cache, settings.job_start,
                             missing ? kAttempts : 2);
  } catch (const InputError& error) {
    if (missing) throw;
    log::warn("using the cached {} (commit {:.7}), which may be out of date: {}", name, *known,
              error.what());
    return cache.snapshot(*known);
  }
  complete_snapshot(*remote, cache, listing, wanted, name);
  // Until now the revision named the old snapshot, which an interrupted update leaves usable.
  cache.note_commit(id.revision, listing.commit);
  return cache.snapshot(listing.commit);
}

}  // namespace

fs::path resolve(const std::string& name, std::string_view key, Wanted wanted) {
  if (is_folder(name)) return name;  // Whatever the environment holds.
  return resolve(name, key, wanted, Settings::from_environment());
}

fs::path resolve(const std::string& name, std::string_view key, Wanted wanted,
                 const Settings& settings) {
  if (is_folder(name)) return name;
  const ModelId id = as_model_id(name, key);
  try {
    return find_snapshot(name, id, wanted, settings);
  } catch (const TransientError& error) {
    reject("{} = {} is not a folder, nor all in the cache at {}, and {}", key, name,
           settings.cache.string(), error.what());
  } catch (const InputError& error) {
    reject("{} = {}: {}", key, name, error.what());
  } catch (const std::system_error& error) {
    const bool is_full = error.code().value() == ENOSPC || error.code().value() == EDQUOT;
    reject("{} = {}: {}; {}set HF_HOME to another folder", key, name, error.what(),
           is_full ? "the disk is full: make room, or " : "");
  }
}

}  // namespace switchyard::hub
