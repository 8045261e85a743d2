#include "data/data_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/log.h"

namespace switchyard::data {
namespace {

using Kind = DataFile::Kind;

constexpr std::pair<std::string_view, Kind> kKinds[] = {
    {".txt", Kind::kText},     {".text", Kind::kText},       {".json", Kind::kJson},
    {".jsonl", Kind::kJson},   {".ndjson", Kind::kJson},     {".jsonlines", Kind::kJson},
    {".pq", Kind::kParquet},   {".parquet", Kind::kParquet}, {".npy", Kind::kNpy},
    {".bin", Kind::kMegatron}, {".idx", Kind::kMegatron}};
constexpr std::string_view kCompressed[] = {".gz", ".gzip", ".zst", ".zstd"};
constexpr std::string_view kUnreadable[] = {".7z",  ".arrow", ".bz2", ".feather", ".lz4",
                                            ".npz", ".tar",   ".tgz", ".xz",      ".zip"};
// What the Hugging Face hub keeps beside a dataset's files.
constexpr std::string_view kNotData[] = {"README.md", "dataset_info.json", "dataset_infos.json"};

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  return extension;
}

bool is_compressed(const fs::path& path) {
  return std::ranges::count(kCompressed, extension_of(path)) > 0;
}

std::string inner_extension(const fs::path& path) {
  return extension_of(is_compressed(path) ? path.stem() : path);
}

std::optional<Kind> declared_kind(const fs::path& path) {
  const std::string extension = inner_extension(path);
  for (const auto& [name, kind] : kKinds) {
    if (name == extension) return kind;
  }
  return std::nullopt;
}

DataFile describe(const fs::path& path) {
  const std::string extension = inner_extension(path);
  require(std::ranges::count(kUnreadable, extension) == 0,
          "{}: {} files are not supported; use text or JSON (plain, .gz or .zst), Parquet, .npy, "
          "or Megatron's .bin and .idx",
          path.string(), extension);
  DataFile file{path, declared_kind(path).value_or(Kind::kText)};
  require(!is_compressed(path) || file.kind == Kind::kText || file.kind == Kind::kJson,
          "{}: a {} file is read in place, so decompress it first", path.string(), extension);
  std::error_code error;
  if (extension == ".idx") file.path.replace_extension(".bin");
  require(file.kind != Kind::kMegatron || fs::exists(file.index(), error),
          "{} has no Megatron index {} beside it; save bare token ids as a .npy",
          file.path.string(), file.index().filename().string());
  require(!fs::is_other(file.path, error), "cannot read {}: it is not a regular file",
          file.path.string());
  file.bytes = static_cast<int64_t>(fs::file_size(file.path, error));
  require(!error, "cannot read {}: {}", file.path.string(), error.message());
  return file;
}

// The files at any depth that are not hidden. Links are followed, unless they lead back up.
void walk(const fs::path& folder, std::set<fs::path> above, std::vector<fs::path>& files) {
  if (!above.insert(fs::canonical(folder)).second) return;
  std::vector<fs::directory_entry> entries(fs::directory_iterator(folder), {});
  std::ranges::sort(entries);
  for (const fs::directory_entry& entry : entries) {
    if (entry.path().filename().string().starts_with('.')) continue;
    if (entry.is_directory()) {
      walk(entry, above, files);
    } else {
      files.push_back(entry);
    }
  }
}

// Whether `pattern` matches the end of `path`, from the start of one of its parts.
bool matches_end(const std::string& pattern, const fs::path& path) {
  const std::string text = "/" + path.string();
  for (size_t slash = 0; slash != std::string::npos; slash = text.find('/', slash + 1)) {
    if (fnmatch(pattern.c_str(), &text[slash + 1], FNM_PATHNAME) == 0) return true;
  }
  return false;
}

std::vector<fs::path> expand(const std::string& pattern) {
  std::error_code ignored;
  if (fs::exists(pattern, ignored)) return {pattern};
  if (fs::exists(pattern + ".idx", ignored)) return {pattern + ".idx"};  // As Megatron names it.
  const size_t stars = ("/" + pattern + "/").find("/**/");
  if (stars == std::string::npos) return expand_glob(pattern);

  std::vector<fs::path> folders = expand_glob(stars == 0 ? "." : pattern.substr(0, stars));
  if (stars + 3 >= pattern.size()) return folders;
  std::vector<fs::path> paths;
  for (const fs::path& folder : folders) {
    std::vector<fs::path> files;
    walk(folder, {}, files);
    std::ranges::copy_if(files, std::back_inserter(paths), [&](const fs::path& file) {
      return matches_end(pattern.substr(stars + 3), file.lexically_relative(folder));
    });
  }
  require(!paths.empty(), "no such file: {}", pattern);
  return paths;
}

bool is_data(const fs::path& path) {
  return std::ranges::count(kNotData, path.filename().string()) == 0;
}

void add_files(const std::string& pattern, DataFiles& found) {
  const size_t files_before = found.files.size();
  std::set<fs::path> seen;  // A .bin and its .idx are one.
  const auto add = [&](const fs::path& path, bool is_named) {
    DataFile file = describe(path);
    file.is_named = is_named;
    if (!seen.insert(file.path).second) return;
    if (file.bytes > 0) return found.files.push_back(std::move(file));
    require(!is_named, "{} is empty", file.path.string());
    found.empty.push_back(file.path);
  };
  const bool is_glob = pattern.find_first_of("*?[") != std::string::npos;
  for (const fs::path& path : expand(pattern)) {
    if (!fs::is_directory(path)) {
      if (is_data(path) || path.filename() == fs::path(pattern).filename())
        add(path, !is_glob || path == pattern);
      continue;
    }
    std::vector<fs::path> files;
    walk(path, {}, files);
    for (const fs::path& file : files) {
      if (!is_data(file)) continue;
      if (declared_kind(file)) {
        add(file, /*is_named=*/false);
      } else {
        found.left_out.push_back(file);
      }
    }
  }
  require(!seen.empty(),
          "{} holds no .txt, .json, .jsonl, .parquet, .npy or .bin file; name other text with a "
          "glob, such as FOLDER/**/*.md",
          pattern);
  require(found.files.size() > files_before, "every file of {} is empty", pattern);
}

std::string first_of(const std::vector<fs::path>& paths) {
  return paths[0].string() +
         (paths.size() == 1 ? "" : fmt::format(" and {} more", paths.size() - 1));
}

}  // namespace

int64_t total_bytes(std::span<const DataFile> files) {
  int64_t bytes = 0;
  for (const DataFile& file : files) bytes += file.bytes;
  return bytes;
}

void DataFile::skip_as_empty() const {
  require(!is_named, "{} is empty", path.string());
  log::warn_on_any_rank(fmt::format("skipped {}: empty", path.string()));
}

void DataFiles::warn() const {
  if (!left_out.empty()) {
    log::warn("left out {}: a folder gives only the kinds of file that are known as data",
              first_of(left_out));
  }
  if (!empty.empty()) log::warn("skipped {}: empty", first_of(empty));
  std::vector<fs::path> tables;
  for (const DataFile& file : files) {
    const std::string extension = inner_extension(file.path);
    if (extension == ".csv" || extension == ".tsv") tables.push_back(file.path);
  }
  if (!tables.empty()) {
    log::warn(
        "reading {} as plain text, not as rows; for records, convert to JSON lines or Parquet",
        first_of(tables));
  }
}

DataFiles find_data_files(const std::vector<std::string>& patterns) {
  DataFiles found;
  try {
    for (const std::string& pattern : patterns) add_files(pattern, found);
  } catch (const fs::filesystem_error& error) {
    reject("cannot read {}: {}", error.path1().string(), error.code().message());
  }
  return found;
}

bool has_text(const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, [](const std::string& pattern) {
    try {
      return !std::ranges::all_of(find_data_files({pattern}).files, &DataFile::holds_ids);
    } catch (const InputError&) {
      return !DataFile{.kind = declared_kind(pattern).value_or(Kind::kText)}.holds_ids();
    }
  });
}

}  // namespace switchyard::data
