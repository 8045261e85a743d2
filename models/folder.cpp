#include "models/folder.h"

#include "base/error.h"
#include "base/text.h"

namespace switchyard::models {
namespace {

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kChatTemplate = "chat_template.jinja";
constexpr const char* kTokenizerFiles[] = {kTokenizer,
                                           "tokenizer_config.json",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "merges.txt",
                                           "tokenizer.model",
                                           kChatTemplate};
constexpr const char* kGenerationFiles[] = {"generation_config.json"};

// Without this file, transformers would build its own Qwen tokeniser from our one's vocabulary.
std::string tokenizer_config(bool has_end_token) {
  Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
  if (has_end_token) settings["eos_token"] = data::kEndOfText;
  return settings.dump(2) + "\n";
}

ModelConfig read_model_config(const fs::path& folder, std::string_view key) {
  nlohmann::json json = read_config_json(folder, key);
  try {
    return parse_model_config(std::move(json));
  } catch (const InputError& error) {
    reject("{}: {}", (folder / "config.json").string(), error.what());
  }
}

}  // namespace

Companions::Companions(const fs::path& folder) : origin_(folder / kTokenizer) {
  read(folder, kTokenizerFiles);
  read(folder, kGenerationFiles);
}

void Companions::read(const fs::path& folder, std::span<const char* const> names) {
  for (const char* name : names) {
    if (fs::exists(folder / name)) files_[name] = MappedFile(folder / name).bytes();
  }
}

void Companions::forget_tokenizer() {
  for (const char* name : kTokenizerFiles) files_.erase(name);
  tokenizer_.reset();
  chat_template_.reset();
}

void Companions::use_tokenizer(const fs::path& file_or_folder) {
  forget_tokenizer();
  origin_ = file_or_folder;
  if (fs::is_directory(file_or_folder)) {
    read(file_or_folder, kTokenizerFiles);
    origin_ /= kTokenizer;
  }
  files_[kTokenizer] = read_text(origin_);
  files_.try_emplace("tokenizer_config.json",
                     tokenizer_config(tokenizer().find_added(data::kEndOfText).has_value()));
}

void Companions::use_byte_tokenizer(bool with_end_token) {
  forget_tokenizer();
  origin_ = "the byte tokeniser";
  files_[kTokenizer] = data::byte_tokenizer_json(with_end_token);
  files_["tokenizer_config.json"] = tokenizer_config(with_end_token);
}

void Companions::use_chat_template(const Json& declared) {
  if (declared.empty()) return;
  files_[kChatTemplate] = data::declared_chat_template(declared);
  chat_template_.reset();
}

void Companions::forget_generation_config() {
  for (const char* name : kGenerationFiles) files_.erase(name);
}

bool Companions::has_same_tokenizer(const Companions& other) const {
  return has_tokenizer() && other.has_tokenizer() &&
         files_.at(kTokenizer) == other.files_.at(kTokenizer);
}

bool Companions::has_tokenizer() const { return files_.contains(kTokenizer); }

const data::Tokenizer& Companions::tokenizer() const {
  require(has_tokenizer(), "text needs a tokeniser, but there is no {}", origin_.string());
  if (!tokenizer_) tokenizer_.emplace(files_.at(kTokenizer), origin_.string());
  return *tokenizer_;
}

nlohmann::json Companions::tokenizer_settings() const {
  const auto file = files_.find("tokenizer_config.json");
  if (file == files_.end()) return nlohmann::json::object();
  return parse_json_object(file->second, (origin_.parent_path() / file->first).string());
}

std::optional<int32_t> Companions::end_token() const {
  return tokenizer().find_added(data::kEndOfText);
}

const data::ChatTemplate& Companions::chat_template() const {
  if (!chat_template_) {
    require(files_.contains(kChatTemplate), "there is no chat template; set data.chat_template");
    chat_template_.emplace(files_.at(kChatTemplate), tokenizer_settings(), kChatTemplate);
  }
  return *chat_template_;
}

data::Vocabulary Companions::vocabulary(const ModelConfig& config) const {
  const auto fitting_tokenizer = [this, size = config.vocab_size]() -> const data::Tokenizer& {
    require(tokenizer().size() <= size, "{} has {} tokens, more than the model's vocab_size = {}",
            origin_.string(), tokenizer().size(), size);
    return tokenizer();
  };
  std::optional<int32_t> end_token;
  if (!config.end_tokens.empty()) end_token = config.end_tokens[0];
  return {config.vocab_size, end_token, fitting_tokenizer,
          [this]() -> const data::ChatTemplate& { return chat_template(); }};
}

void Companions::write(const fs::path& folder) const {
  for (const auto& [name, bytes] : files_) write_file(folder / name, bytes);
}

nlohmann::json read_config_json(const fs::path& folder, std::string_view key) {
  require(!folder.empty(), "{} is missing; give a Hugging Face folder", key);
  std::error_code ignored;
  require(fs::is_directory(folder, ignored),
          "{}: {} is not a folder (hub ids are not supported yet)", key, folder.string());
  return read_json_object(folder / "config.json");
}

void write_config_json(const fs::path& folder, const ModelConfig& config, at::ScalarType dtype,
                       const nlohmann::json& quantization) {
  nlohmann::json json = config.json;
  // transformers 5 reads the first, transformers 4 the second.
  json["dtype"] = json["torch_dtype"] = std::string(c10::getDtypeNames(dtype).first);
  json.erase("quantization_config");
  if (!quantization.is_null()) json["quantization_config"] = quantization;
  write_json(folder / "config.json", json);
}

bool holds_model(const fs::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(
      std::array{"config.json", "model.safetensors", "model.safetensors.index.json"},
      [&](const char* name) { return fs::exists(folder / name, ignored); });
}

std::vector<fs::path> model_files(const fs::path& folder) {
  std::vector<fs::path> names;
  if (!holds_model(folder)) return names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool is_shard = name.starts_with("model-") && name.ends_with(".safetensors");
    if (is_shard || name.starts_with("model.safetensors") || name == "quantization_config.json" ||
        std::ranges::count(kTokenizerFiles, name) + std::ranges::count(kGenerationFiles, name) >
            0) {
      if (!entry.is_directory()) names.emplace_back(name);
    }
  }
  return names;
}

LoadedModel::LoadedModel(const fs::path& folder, std::string_view key, at::Device device,
                         at::ScalarType dtype)
    : model(read_model_config(folder, key)), companions(folder) {
  const WeightFiles files(folder, model.config());
  files.load_into(nn::allocate_parameters(model, at::TensorOptions(dtype).device(device)));
  stored_dtype = files.dtype();
  fingerprint = files.fingerprint();
}

}  // namespace switchyard::models
