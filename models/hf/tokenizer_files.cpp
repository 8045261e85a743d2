#include "models/hf/tokenizer_files.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "data/tokenizer/tiktoken.h"
#include "data/tokenizer/tokenizer_config.h"
#include "hub/hub.h"
#include "hub/tokenizer_file_names.h"
#include "models/hf/folder_files.h"
#include "models/hf/model_code.h"

namespace switchyard::models {
namespace {

constexpr const char* kImageToken = "<image_soft_token>";
using hub::is_tokenizer_code;
using hub::kMoreChatTemplates;
using hub::kProcessorFiles;
using hub::kSpecialTokens;
using hub::kTiktokenRanks;
using hub::kTokenizer;
using hub::kTokenizerFiles;
using hub::kTokenizerSettings;

constexpr const char* kGeneration = "generation_config.json";
constexpr const char* kGenerationFiles[] = {kGeneration};

// What tokenisers that do not say call their end token.
constexpr std::string_view kUsualEndTokens[] = {data::kEndOfText, "<|end_of_text|>", "</s>",
                                                "<｜end▁of▁sentence｜>"};

// Without this file, transformers would build its own Qwen tokeniser from our one's vocabulary.
std::string plain_settings(const data::Tokenizer& tokenizer) {
  Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
  const auto* end = std::ranges::find_if(kUsualEndTokens, [&](std::string_view token) {
    return tokenizer.find_added(token).has_value();
  });
  if (end != std::end(kUsualEndTokens)) settings["eos_token"] = *end;
  if (const auto& begin = tokenizer.frame().begin; begin.size() == 1)
    settings["bos_token"] = repair_utf8(tokenizer.decode(begin));
  return settings.dump(2) + "\n";
}

// As paths from `folder`.
std::vector<fs::path> more_chat_templates(const fs::path& folder) {
  std::vector<fs::path> names;
  std::error_code absent;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(folder / kMoreChatTemplates, absent)) {
    if (entry.path().extension() == ".jinja")
      names.push_back(kMoreChatTemplates / entry.path().filename());
  }
  return names;
}

// The processor's settings and the modules that they name, by file name.
std::map<std::string, std::string> read_processor(const FileReader& read) {
  std::map<std::string, std::string> files;
  for (const char* name : kProcessorFiles) {
    if (std::optional<std::string> bytes = read(name)) files[name] = std::move(*bytes);
    files.merge(read_code_named_in(name, read));
  }
  return files;
}

// Such a token holds a place for one that fine-tuning brings, so it has no meaning to lose.
bool is_placeholder(const std::string& token) {
  return std::ranges::any_of(
      std::array{"reserved", "unused", "placeholder"},
      [&](const char* word) { return token.find(word) != std::string::npos; });
}

}  // namespace

TokenizerFiles::TokenizerFiles(const fs::path& folder) : origin_(folder / kTokenizer) {
  read_tokenizer_files(folder);
  read(folder, kGenerationFiles);
  files_.merge(read_processor(reader_of(folder)));
}

void TokenizerFiles::read(const fs::path& folder, std::span<const char* const> names) {
  for (const char* name : names) {
    if (files_.contains(name)) continue;
    const fs::path path = file_within(folder, name);
    if (!fs::exists(path)) continue;
    const bool is_text = path.extension() == ".json" || path.extension() == ".jinja";
    files_[name] = is_text ? read_text(path) : std::string(MappedFile(path).bytes());
  }
}

void TokenizerFiles::read_tokenizer_files(const fs::path& folder) {
  read(folder, kTokenizerFiles);
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    if (const std::string name = entry.path().filename(); is_tokenizer_code(name))
      read(folder, std::array{name.c_str()});
  }
  for (const fs::path& name : more_chat_templates(folder))
    files_[name] = read_text(file_within(file_within(folder, kMoreChatTemplates), name.filename()));
  files_.merge(read_code_named_in(kTokenizerSettings, reader_of(folder)));

  // A tiktoken.model does not say how text is cut into words. Only the module beside it does.
  const auto is_kimis_module = [](const auto& file) {
    return file.first.ends_with(".py") && data::has_kimi_pattern(file.second);
  };
  if (!has_tokenizer() && files_.contains(kTiktokenRanks) &&
      std::ranges::any_of(files_, is_kimis_module)) {
    files_[kTokenizer] =
        data::kimi_tokenizer_json(files_.at(kTiktokenRanks), (folder / kTiktokenRanks).string(),
                                  tokenizer_settings(), (folder / kTokenizerSettings).string());
  }
}

void TokenizerFiles::forget_tokenizer() {
  // The processor belongs to the model, whatever its tokeniser.
  const auto processor = read_processor([&](const std::string& name) { return file(name); });
  std::erase_if(files_, [&](const auto& file) {
    return file.first.starts_with(kMoreChatTemplates) ||
           (file.first.ends_with(".py") && !processor.contains(file.first));
  });
  for (const char* name : kTokenizerFiles) files_.erase(name);
  tokenizer_.reset();
  chat_template_.reset();
  chat_template_origin_.clear();
}

void TokenizerFiles::use_tokenizer(const fs::path& file_or_folder) {
  forget_tokenizer();
  const bool is_folder = fs::is_directory(file_or_folder);
  origin_ = is_folder ? file_within(file_or_folder, kTokenizer) : file_or_folder;
  if (!is_folder || !fs::exists(file_or_folder / kTiktokenRanks))
    files_[kTokenizer] = read_text(origin_);
  if (origin_.filename() == kTokenizer) read_tokenizer_files(origin_.parent_path());
  files_.try_emplace(kTokenizerSettings, plain_settings(tokenizer()));
}

void TokenizerFiles::use_byte_tokenizer(bool with_end_token) {
  forget_tokenizer();
  origin_ = "the byte tokeniser";
  files_[kTokenizer] = data::byte_tokenizer_json(with_end_token);
  files_[kTokenizerSettings] = plain_settings(tokenizer());
}

nlohmann::json TokenizerFiles::json_file(const char* name) const {
  if (!files_.contains(name)) return nlohmann::json::object();
  const fs::path folder = std::string_view(name) == kGeneration ? "" : origin_.parent_path();
  return parse_json_object(files_.at(name), (folder / name).string());
}

void TokenizerFiles::add_special_tokens(std::vector<std::string> tokens) {
  std::erase_if(
      tokens, [&](const std::string& token) { return tokenizer().find_added(token).has_value(); });
  if (tokens.empty()) return;
  nlohmann::json settings = json_file(kTokenizerSettings);
  data::add_special_tokens(tokens, files_.at(kTokenizer), settings);
  if (!settings.empty()) files_[kTokenizerSettings] = settings.dump(2) + "\n";
  tokenizer_.reset();
  log::info("the tokeniser gains the chat template's markers {}", fmt::join(tokens, ", "));
}

nlohmann::json TokenizerFiles::generation_config() const { return json_file(kGeneration); }

std::vector<int64_t> TokenizerFiles::stop_tokens(const ModelConfig& config) const {
  if (!files_.contains(kGeneration)) return config.end_tokens;
  std::vector<int64_t> ids;
  for (const nlohmann::json& id : generation_config().value("eos_token_id", nlohmann::json())) {
    if (id.is_number_integer()) ids.push_back(id);
  }
  return ids;
}

void TokenizerFiles::add_stop_tokens(std::span<const int64_t> ids, const ModelConfig& config) {
  std::vector<int64_t> all;
  for (const std::vector<int64_t>& some :
       {std::vector(ids.begin(), ids.end()), stop_tokens(config), config.end_tokens}) {
    for (const int64_t id : some) {
      if (std::ranges::count(all, id) == 0) all.push_back(id);
    }
  }
  nlohmann::json settings = generation_config();
  settings["eos_token_id"] = all;
  // Once this file exists, transformers no longer looks for these in config.json.
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (const nlohmann::json& id = member(config.json, key); id.is_number() && id >= 0)
      settings.emplace(key, id);
  }
  // That mark lets transformers build the settings anew from config.json.
  settings.erase("_from_model_config");
  files_[kGeneration] = settings.dump(2) + "\n";
}

void TokenizerFiles::forget_generation_config() {
  for (const char* name : kGenerationFiles) files_.erase(name);
}

bool TokenizerFiles::has_same_tokenizer(const TokenizerFiles& other) const {
  return has_tokenizer() && other.has_tokenizer() &&
         files_.at(kTokenizer) == other.files_.at(kTokenizer);
}

void TokenizerFiles::require_fit_with_weights(const TokenizerFiles& own,
                                              const nlohmann::json& config) const {
  if (!own.has_tokenizer()) {
    for (const nlohmann::json& id : config.value("eos_token_id", nlohmann::json())) {
      require(!id.is_number() || id < tokenizer().size(),
              "{} does not fit the model: it has {} tokens, but the model's eos_token_id is {}",
              origin_.string(), tokenizer().size(), id.dump());
    }
  } else if (!has_same_tokenizer(own)) {
    for (int32_t id = 0; id < own.tokenizer().size(); ++id) {
      const std::string trained = own.tokenizer().decode({&id, 1});
      const std::string given = tokenizer().decode({&id, 1});
      if (given == trained || trained.empty() ||
          (own.tokenizer().find_added(trained) == id && is_placeholder(trained)))
        continue;
      reject(
          "{} does not fit the model: its token {} is {:?}, but in {} it is {:?}; add new tokens "
          "after "
          "the model's own, leave data.tokenizer unset, or set model.init to random",
          origin_.string(), id, given, own.origin_.string(), trained);
    }
  }
}

bool TokenizerFiles::has_tokenizer() const { return files_.contains(kTokenizer); }

const data::Tokenizer& TokenizerFiles::tokenizer() const {
  require(has_tokenizer() || !files_.contains(kTiktokenRanks),
          "there is no {}, and the {} there can be read only beside Kimi's tokenization_*.py; "
          "make that file with convert_tiktoken_to_fast in transformers.integrations.tiktoken",
          origin_.string(), kTiktokenRanks);
  require(has_tokenizer(), "text needs a tokeniser, but there is no {}", origin_.string());
  if (!tokenizer_) {
    tokenizer_ =
        data::configured_tokenizer(files_.at(kTokenizer), origin_.string(), tokenizer_settings(),
                                   (origin_.parent_path() / kTokenizerSettings).string());
  }
  return *tokenizer_;
}

bool TokenizerFiles::lacks_only_image_token(int64_t vocab_size) const {
  return tokenizer().size() == vocab_size + 1 && tokenizer().find_added(kImageToken) == vocab_size;
}

const data::Tokenizer& TokenizerFiles::without_image_token() const {
  if (!text_tokenizer_) {
    nlohmann::json file = json_file(kTokenizer);
    nlohmann::json settings = tokenizer_settings();
    for (nlohmann::json* tokens : {&file["added_tokens"], &settings["added_tokens_decoder"]}) {
      const auto found = std::find_if(
          tokens->begin(), tokens->end(),
          [](const nlohmann::json& token) { return member(token, "content") == kImageToken; });
      if (found != tokens->end()) tokens->erase(found);
    }
    text_tokenizer_ =
        data::configured_tokenizer(file.dump(), origin_.string(), settings, origin_.string());
  }
  return *text_tokenizer_;
}

nlohmann::json TokenizerFiles::tokenizer_settings() const {
  nlohmann::json settings = nlohmann::json::object();
  for (const char* name : {kSpecialTokens, kTokenizerSettings}) settings.update(json_file(name));
  return settings;
}

std::optional<std::string> TokenizerFiles::file(const std::string& name) const {
  return files_.contains(name) ? std::optional(files_.at(name)) : std::nullopt;
}

std::optional<int32_t> TokenizerFiles::end_token() const {
  nlohmann::json token = tokenizer_settings()["eos_token"];
  if (token.is_object()) token = nlohmann::json(token["content"]);
  if (token.is_string()) {
    if (const auto id = tokenizer().find_added(token.get<std::string>())) return id;
  }
  for (const std::string_view usual : kUsualEndTokens) {
    if (const auto id = tokenizer().find_added(usual)) return id;
  }
  return std::nullopt;
}

data::Vocabulary TokenizerFiles::vocabulary(const ModelConfig& config) const {
  if (config.end_tokens.empty()) return vocabulary(config.vocab_size, std::nullopt);
  return vocabulary(config.vocab_size, config.end_tokens[0]);
}

data::Vocabulary TokenizerFiles::vocabulary(int64_t size, std::optional<int32_t> end_token) const {
  const auto fitting_tokenizer = [this, size]() -> const data::Tokenizer& {
    const data::Tokenizer& own = lacks_only_image_token(size) ? without_image_token() : tokenizer();
    require(own.size() <= size, "{} has {} tokens, more than the model's vocab_size = {}",
            origin_.string(), own.size(), size);
    return own;
  };
  return {size, end_token, fitting_tokenizer, [this]() -> const data::ChatTemplate& {
            has_served_chat_ = true;
            return chat_template();
          }};
}

void TokenizerFiles::write(const fs::path& folder) const {
  for (const auto& [name, bytes] : files_) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
}

std::vector<fs::path> TokenizerFiles::files_in(const fs::path& folder) {
  std::vector<fs::path> names;
  if (!fs::is_symlink(folder / kMoreChatTemplates)) names = more_chat_templates(folder);
  // Nothing that is read here is copied, so a link may lead anywhere.
  const FileReader read = [&](const std::string& name) {
    return fs::is_regular_file(folder / name)
               ? std::optional<std::string>(MappedFile(folder / name).bytes())
               : std::nullopt;
  };
  std::map<std::string, std::string> named = read_processor(read);
  named.merge(read_code_named_in(kTokenizerSettings, read));
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool is_known = is_tokenizer_code(name) || name == kGeneration || named.contains(name) ||
                          std::ranges::count(kTokenizerFiles, name) > 0;
    if (is_known && !entry.is_directory()) names.emplace_back(name);
  }
  return names;
}

fs::path find_tokenizer(const std::string& name, std::string_view key) {
  std::error_code ignored;
  if (name.ends_with(".json") || fs::exists(name, ignored)) return name;
  return hub::resolve(name, key, hub::Wanted::kDescription);
}

}  // namespace switchyard::models
