#include "models/folder.h"

#include "base/error.h"
#include "base/text.h"
#include "parallel/data_parallel.h"

namespace switchyard::models {
namespace {

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerFiles[] = {kTokenizer,
                                           "tokenizer_config.json",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "merges.txt",
                                           "tokenizer.model",
                                           "chat_template.jinja"};
constexpr const char* kOtherFiles[] = {"generation_config.json"};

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
  read(folder, kOtherFiles);
}

void Companions::read(const fs::path& folder, std::span<const char* const> names) {
  for (const char* name : names) {
    if (fs::exists(folder / name)) files_[name] = MappedFile(folder / name).bytes();
  }
}

void Companions::forget_tokenizer() {
  for (const char* name : kTokenizerFiles) files_.erase(name);
  tokenizer_.reset();
}

void Companions::use_tokenizer(const fs::path& file_or_folder) {
  forget_tokenizer();
  origin_ = file_or_folder;
  if (fs::is_directory(file_or_folder)) {
    read(file_or_folder, kTokenizerFiles);
    origin_ /= kTokenizer;
  }
  files_[kTokenizer] = read_text(origin_);
  // Without it, transformers would build its own Qwen tokeniser from this one's vocabulary.
  files_.try_emplace("tokenizer_config.json",
                     "{\"tokenizer_class\": \"PreTrainedTokenizerFast\"}\n");
}

void Companions::use_byte_tokenizer(bool with_end_token) {
  forget_tokenizer();
  origin_ = "the byte tokeniser";
  files_[kTokenizer] = data::byte_tokenizer_json(with_end_token);
  Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
  if (with_end_token) settings["eos_token"] = data::kEndOfText;
  files_["tokenizer_config.json"] = settings.dump(2) + "\n";
}

bool Companions::has_tokenizer() const { return files_.contains(kTokenizer); }

const data::Tokenizer& Companions::tokenizer() const {
  require(has_tokenizer(), "text needs a tokeniser, but there is no {}", origin_.string());
  if (!tokenizer_) tokenizer_.emplace(files_.at(kTokenizer), origin_.string());
  return *tokenizer_;
}

data::Vocabulary Companions::vocabulary(const ModelConfig& config) const {
  const auto fitting_tokenizer = [this, size = config.vocab_size]() -> const data::Tokenizer& {
    require(tokenizer().size() <= size, "{} has {} tokens, more than the model's vocab_size = {}",
            origin_.string(), tokenizer().size(), size);
    return tokenizer();
  };
  std::optional<int32_t> end_token;
  if (!config.end_tokens.empty()) end_token = config.end_tokens[0];
  return {config.vocab_size, end_token, fitting_tokenizer};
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

LoadedModel::LoadedModel(const fs::path& folder, std::string_view key)
    : model(read_model_config(folder, key)), companions(folder) {
  const WeightFiles files(folder, model.config());
  parallel::allocate_flat_buffers(model, at::kFloat);
  files.load_into(model);
  stored_dtype = files.dtype();
}

}  // namespace switchyard::models
