// tests/compare checks the ids of Kimi's tokeniser against tiktoken.
#include "models/hf/tokenizer_files.h"

#include "base/text.h"
#include "data/tokenizer/tiktoken.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

using FileTexts = std::map<std::string, std::string>;

FileTexts written_by(const models::TokenizerFiles& tokenizer_files) {
  const Scratch output;
  tokenizer_files.write(output / "");
  FileTexts texts;
  for (const fs::path& name : models::TokenizerFiles::files_in(output / ""))
    texts[name] = read_text(output / name);
  EXPECT_EQ(std::distance(fs::directory_iterator(output / ""), {}), std::ssize(texts));
  return texts;
}

TEST(TokenizerFiles, TheProcessorAndItsModulesAreCarriedAndOutlastAnotherTokeniser) {
  const FileTexts processor = {
      {"preprocessor_config.json", R"({"auto_map": {"A": "vision.A", "B": "absent.B"}})"},
      {"processor_config.json", R"({"auto_map": {"AutoProcessor": "both.Processor"}})"},
      {"video_preprocessor_config.json", "not JSON"},
      {"vision.py", "from .media import resize\n"},
      {"both.py", "class Processor: ..."},
      {"media.py", "def resize(): ..."}};
  FileTexts all = {{"tokenizer_config.json", R"({"auto_map": {"A": ["words.A", null]}})"},
                   {"words.py", "from .tools import declare\nfrom .media import resize\n"},
                   {"tools.py", "def declare(): ..."},
                   {"chat_template.json", "{}"}};
  all.insert(processor.begin(), processor.end());
  const Scratch scratch;
  for (const auto& [name, text] : all) scratch.write(name, text);
  scratch.write("convert.py", "print()");
  models::TokenizerFiles tokenizer_files(scratch / "");
  EXPECT_EQ(written_by(tokenizer_files), all);

  tokenizer_files.use_byte_tokenizer(/*with_end_token=*/true);
  FileTexts rest = written_by(tokenizer_files);
  EXPECT_EQ(rest.erase("tokenizer.json") + rest.erase("tokenizer_config.json"), 2U);
  EXPECT_EQ(rest, processor);
}

// A tiktoken.model in which each byte's rank is its value.
std::string ranks_of_bytes() {
  constexpr std::string_view kBase64 =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string lines;
  for (size_t byte = 0; byte < 256; ++byte)
    lines += fmt::format("{}{}== {}\n", kBase64[byte / 4], kBase64[byte % 4 * 16], byte);
  return lines;
}

TEST(TokenizerFiles, ATiktokenModelIsReadOnlyIfItIsSoundAndKimisPatternIsBesideIt) {
  const Scratch scratch;
  const auto with = [&](const std::string& ranks) {
    scratch.write("tiktoken.model", ranks);
    models::TokenizerFiles tokenizer_files;
    tokenizer_files.use_tokenizer(scratch / "");
    return data::Tokenizer(tokenizer_files.tokenizer());
  };
  const std::string bytes = ranks_of_bytes();
  scratch.write("tokenization_kimi.py", "pattern = '.'");
  EXPECT_THAT(rejection([&] { with(bytes); }), HasSubstr("convert_tiktoken_to_fast"));

  scratch.write("tokenization_kimi.py", data::kimi_pattern());
  // "abc" comes before "bc", of which it is made. No joins make "xyz", but it is a word.
  EXPECT_THAT(with(bytes + "YWJj 256\nYmM= 257\neHl6 258\n").encode("abcd\nxyz\nxyzx"),
              ElementsAre(256, 'd', '\n', 258, '\n', 'x', 'y', 'z', 'x'));
  const std::pair<std::string, const char*> cases[] = {
      {bytes + "YW*j 256", "tiktoken.model:257: expected a token"},
      {bytes + "YWJj 300", "then the rank 256"},
      {bytes + "YQ== 256", "listed twice"},
      {"AA== 0", "no token for the byte 1"},
      {"version https://git-lfs", "git lfs pull"}};
  for (const auto& each : cases)
    EXPECT_THAT(rejection([&] { with(each.first); }), HasSubstr(each.second));
  scratch.write("tokenizer_config.json",
                R"({"added_tokens_decoder": {"2000000000": {"content": "<s>"}}})");
  EXPECT_THAT(rejection([&] { with(bytes); }), HasSubstr("far beyond the 256"));
}

}  // namespace
}  // namespace switchyard::test
