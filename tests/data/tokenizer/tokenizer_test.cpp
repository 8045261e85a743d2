// tests/compare checks the ids against the `tokenizers` library, and chat against transformers.
#include "data/tokenizer/tokenizer.h"

#include <random>

#include "data/records/examples.h"
#include "data/tokenizer/regex.h"
#include "formats/safetensors.h"
#include "models/hf/folder.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

using Tokens = std::vector<int32_t>;
using Merges = std::vector<std::pair<std::string, std::string>>;

constexpr int32_t kEndToken = 256;

// The byte tokeniser with its end token, then a token for each merge, and then `patch`.
std::string file_with(const Merges& merges, const char* patch = "{}") {
  auto file = nlohmann::json::parse(data::byte_tokenizer_json(true));
  auto& vocabulary = file["model"]["vocab"];
  vocabulary[data::kEndOfText] = kEndToken;
  for (const auto& [left, right] : merges) {
    vocabulary.emplace(left + right, vocabulary.size());
    file["model"]["merges"].push_back(nlohmann::json::array({left, right}));
  }
  file.merge_patch(nlohmann::json::parse(patch));
  return file.dump();
}

data::Tokenizer tokenizer_with(const Merges& merges, const char* patch = "{}") {
  return {file_with(merges, patch), "tokenizer.json"};
}

std::vector<std::string> pieces(const data::Tokenizer& tokenizer, const Tokens& ids) {
  std::vector<std::string> all;
  for (const int32_t id : ids) all.push_back(tokenizer.decode({&id, 1}));
  return all;
}

TEST(Tokenizer, BytesAreTheirOwnIds) {
  const data::Tokenizer bytes(data::byte_tokenizer_json(true), "bytes");
  const Tokens ids = bytes.encode("aé<|endoftext|>\n<|");
  EXPECT_THAT(ids, ElementsAre('a', 0xC3, 0xA9, kEndToken, '\n', '<', '|'));
  EXPECT_EQ(bytes.decode(ids), "aé<|endoftext|>\n<|");
  EXPECT_EQ(bytes.size(), 257);
}

TEST(Tokenizer, MergesByRankAndNeverAcrossASplit) {
  const data::Tokenizer tokenizer =
      tokenizer_with({{"b", "c"}, {"a", "b"}, {"a", "a"}, {"a", "bc"}, {"c", "Ġ"}},
                     R"({"pre_tokenizer": {"use_regex": true}, "normalizer": {"type": "NFC"}})");
  EXPECT_THAT(pieces(tokenizer, tokenizer.encode("abc")), ElementsAre("abc"));
  EXPECT_THAT(pieces(tokenizer, tokenizer.encode("aaac ab")),
              ElementsAre("aa", "a", "c", " ", "ab"));
  EXPECT_EQ(tokenizer.encode("e\u0301"), tokenizer.encode("é"));
  EXPECT_EQ(tokenizer.encode(std::string(200'000, 'a')).size(), 100'000);
  EXPECT_EQ(tokenizer.encode(std::string(2'000'000, ' ')).size(), 2'000'000);
}

// The definition, with no cache, heap or window.
std::vector<std::string> merge_plainly(std::string_view word, const Merges& merges) {
  std::vector<std::string> tokens;
  for (const char letter : word) tokens.emplace_back(1, letter);
  for (size_t rank = 0; rank < merges.size();) {
    const auto left = std::ranges::adjacent_find(tokens, [&](const auto& a, const auto& b) {
      return a == merges[rank].first && b == merges[rank].second;
    });
    if (left == tokens.end()) {
      ++rank;
      continue;
    }
    *left += left[1];
    tokens.erase(left + 1);
    rank = 0;
  }
  return tokens;
}

TEST(Tokenizer, ALongWordGivesWhatPlainMergingGivesWhateverTheRanks) {
  std::mt19937 random(1);
  for (int round = 0; round < 24; ++round) {
    std::vector<std::string> known = {"a", "b"};
    Merges merges;
    while (merges.size() < 16) {
      const std::pair pair{known[random() % known.size()], known[random() % known.size()]};
      if (pair.first.size() + pair.second.size() > 5 || std::ranges::count(merges, pair) > 0)
        continue;
      merges.push_back(pair);
      known.push_back(pair.first + pair.second);
    }
    if (round % 2 == 1) std::ranges::shuffle(merges, random);
    std::string word;
    while (word.size() < 900) word += known[random() % known.size()];
    const data::Tokenizer tokenizer = tokenizer_with(merges);
    EXPECT_EQ(pieces(tokenizer, tokenizer.encode(word)), merge_plainly(word, merges)) << round;
  }
}

TEST(Tokenizer, TheLastLetterOfALongWordCanChangeItsFirstToken) {
  // No pair repeats, and later pairs merge first, so the word pairs up from its end.
  std::string word;
  for (char a = 'a'; a <= 'z'; ++a) {
    word += a;
    for (char b = a + 1; b <= 'z'; ++b) word += {a, b};
  }
  Merges merges;
  for (size_t i = word.size() - 1; i > 0; --i)
    merges.emplace_back(word.substr(i - 1, 1), word.substr(i, 1));
  const data::Tokenizer tokenizer = tokenizer_with(merges);
  const auto shorter = pieces(tokenizer, tokenizer.encode(word.substr(0, 600)));
  const auto longer = pieces(tokenizer, tokenizer.encode(word.substr(0, 601)));
  EXPECT_NE(shorter[0], longer[0]);
  EXPECT_EQ(shorter, merge_plainly(word.substr(0, 600), merges));
  EXPECT_EQ(longer, merge_plainly(word.substr(0, 601), merges));
}

TEST(Tokenizer, ATextCutWhereItAllowsKeepsItsIds) {
  const Merges merges = {{"a", "b"}, {"Ġ", "ab"}, {"Ġ", "Ġ"}, {"1", "1"},
                         {"b", "Ċ"}, {"Ċ", "Ċ"},  {"'", "s"}};
  const std::vector<std::string> parts = {"a", "b",      "s", " ",  " ",   "\n", "1",
                                          "'", "\u0301", "é", "好", "<x>", "<"};
  std::mt19937 random(2);
  for (
      const char* patch :
      {"{}", R"({"pre_tokenizer": {"use_regex": true, "add_prefix_space": true}})",
       R"({"normalizer": {"type": "NFC"}, "model": {"ignore_merges": true}, "pre_tokenizer": {"use_regex": true}})",
       R"({"normalizer": {"type": "Prepend", "prepend": " "}, "added_tokens": [{"id": 0, "content": "<x>", "normalized": false}]})",
       R"({"added_tokens": [{"id": 0, "content": "<x>", "lstrip": true, "rstrip": true}, {"id": 0, "content": "sa", "single_word": true}]})",
       R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
               {"type": "Split", "pattern": {"Regex": "\\d{1,3}|\\s+$"}, "behavior": "MergedWithNext"},
               {"type": "Metaspace", "replacement": "s", "prepend_scheme": "first"},
               {"type": "ByteLevel", "add_prefix_space": false}]}})"}) {
    const data::Tokenizer tokenizer = tokenizer_with(merges, patch);
    std::string whole;
    while (whole.size() < 20'000) whole += parts[random() % parts.size()];
    data::Encoder encoder(tokenizer);
    Tokens ids;
    int cuts = 0;
    std::string_view text = whole;
    for (size_t seen = 1; seen < text.size(); ++seen) {
      const size_t cut = tokenizer.last_cut(text.substr(0, seen));
      if (cut == 0) continue;
      encoder.encode(text.substr(0, cut), ids, cuts++ > 0);
      text.remove_prefix(cut);
      seen = 0;
    }
    encoder.encode(text, ids, cuts > 0);
    EXPECT_EQ(ids, tokenizer.encode(whole)) << patch;
    EXPECT_GT(cuts, 500) << patch;
  }
}

TEST(Tokenizer, RefusesByNameWhatItDoesNotDo) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"normalizer": {"type": "Lowercase"}})", "the normalizer Lowercase"},
      {R"({"normalizer": {"type": "Replace", "pattern": {"Regex": "a"}, "content": ""}})", "Regex"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "the pre-tokenizer Whitespace"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "the decoder WordPiece"},
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"merges": ["no such"]}})", "\"no such\" needs a token"},
      {R"({"model": {"merges": 3}})", "not a valid tokenizer.json: in model"},
      {R"({"model": {"vocab": {"a": 99999999999}}})", "token id 99999999999"},
      {R"({"model": {"vocab": {"aa": 7}}})", "token id 7 is given twice"},
      {R"({"post_processor": {"type": "RobertaProcessing", "cls": ["", 999], "sep": ["", 1]}})",
       "999 is not in the vocabulary"}};
  for (const auto& [patch, message] : cases) {
    EXPECT_THAT(rejection([&] { tokenizer_with({}, patch); }),
                AllOf(HasSubstr("tokenizer.json: "), HasSubstr(message)));
  }
}

TEST(Tokenizer, RefusesAPatternThatPcre2WouldReadDifferently) {
  const std::pair<const char*, const char*> cases[] = {
      {R"(\w+)", R"(\w)"},          {"[a[b]]", "within a class"},
      {"[a&&b]", "use of &&"},      {"[^a&&[b]]", "use of &&"},
      {"[a&&[b]c]", "use of &&"},   {"a*", "empty text"},
      {"(?i:ss)", "(?i:ss)"},       {"(?m:.)", "(?m"},
      {"a{2}?", "repeats nothing"}, {"(a", "unmatched"},
      {R"((a)\1)", R"(\1)"}};
  for (const auto& [pattern, message] : cases)
    EXPECT_THAT(rejection([&] { data::Regex{pattern}; }), HasSubstr(message));
  EXPECT_EQ(data::Regex(R"([\p{L}\s&&[^\p{Han}b]]+)").find("a é你b")->end, 4);
  EXPECT_EQ(data::Regex("1{1,3}+").find("11111")->end, 5);
  EXPECT_FALSE(data::Regex(R"(\s)").find("\u180E"));
  EXPECT_THAT(rejection([] { data::Regex("(a|a)+b$").find(std::string(64, 'a') + "bb"); }),
              HasSubstr("fails on this text"));
}

std::string with_template(const char* single) {
  return fmt::format(
      R"({{"post_processor": {{"type": "TemplateProcessing", "single": [{}], "special_tokens": {{"e": {{"ids": [256]}}}}}}}})",
      fmt::format(fmt::runtime(single), fmt::arg("text", R"({"Sequence": {"id": "A"}})"),
                  fmt::arg("end", R"({"SpecialToken": {"id": "e"}})")));
}

TEST(Vocabulary, EachDocumentGetsEachMarkerOnceWhenBeginAndEndAreOneToken) {
  const std::pair<const char*, Tokens> cases[] = {
      {"{end}, {text}", {kEndToken, 'a', kEndToken, kEndToken, 'b', kEndToken}},
      {"{end}, {text}, {end}", {kEndToken, 'a', kEndToken, kEndToken, 'b', kEndToken}},
      {"{text}", {'a', kEndToken, 'b', kEndToken}}};
  const Scratch scratch;
  scratch.write("1.txt", "a");
  scratch.write("2.txt", "b");
  for (const auto& [single, expected] : cases) {
    const data::Tokenizer tokenizer = tokenizer_with({}, with_template(single).c_str());
    const data::Corpus corpus(
        {scratch / "*.txt"},
        {257, kEndToken, [&]() -> const data::Tokenizer& { return tokenizer; }},
        std::ssize(expected) - 1, "data.train");
    EXPECT_EQ(corpus.num_tokens(), expected.size()) << single;
    const data::Batch batch = corpus.batch(std::vector<int64_t>{0});
    EXPECT_EQ(batch.inputs_BS[0][0].item<int>(), expected[0]) << single;
    EXPECT_TRUE(batch.labels_BS[0].equal(at::tensor(expected, at::kLong).slice(0, 1))) << single;
  }
}

// A folder with a tokeniser that merges " a" and "\n\n", and starts a text with its end token.
class Examples : public ::testing::Test {
 protected:
  Examples() {
    scratch.write("tokenizer.json",
                  file_with({{"Ġ", "a"}, {"Ċ", "Ċ"}}, with_template("{end}, {text}").c_str()));
  }

  // The text, with [ and ] around what is scored and $ for the end token.
  template <typename Encode>
  std::string shown(Encode encode, const char* declared = "{}") const {
    models::TokenizerFiles tokenizer_files(scratch / "");
    tokenizer_files.use_chat_template(Json::parse(declared));
    const data::Vocabulary vocabulary = tokenizer_files.vocabulary(300, kEndToken);
    data::ExampleEncoder encoder(vocabulary, vocabulary.frame());
    const auto [ids, scored] = encode(encoder);
    std::string text;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (scored[i] && (i == 0 || !scored[i - 1])) text += '[';
      text += ids[i] == kEndToken ? "$" : vocabulary.tokenizer().decode({&ids[i], 1});
      if (scored[i] && (i + 1 == ids.size() || !scored[i + 1])) text += ']';
    }
    return text;
  }

  std::string chat(const char* messages, const char* declared = "{}", size_t first = 0) const {
    return shown(
        [&](data::ExampleEncoder& e) {
          return e.conversation(Json::parse(messages), nullptr, first).at(0);
        },
        declared);
  }

  static constexpr const char* kTwoRounds = R"([
      {"role": "user", "content": "1"}, {"role": "assistant", "content": "a2"},
      {"role": "user", "content": "3"}, {"role": "assistant", "content": "4"}])";
  Scratch scratch;
};

TEST_F(Examples, ACompletionIsScoredWithItsEndTokenAndWithATokenThatItShares) {
  const auto completion = [&](const char* prompt, const char* text) {
    return shown([&](data::ExampleEncoder& e) { return e.completion(prompt, text); });
  };
  EXPECT_EQ(completion("Q: ", "b"), "$Q: [b$]");
  EXPECT_EQ(completion("Q: ", "ab"), "$Q:[ ab$]");
  EXPECT_EQ(completion("", "b<|endoftext|>"), "$[b$]");
  EXPECT_EQ(completion("<|endoftext|>Q", "b"), "$Q[b$]");
  EXPECT_EQ(completion("Q", ""), "$Q[$]");
}

TEST_F(Examples, AnswersAreFoundWhenATemplateWritesTheLastOneDifferently) {
  scratch.write(
      "chat_template.jinja",
      "{% for m in messages %}<{{ m.role[0] }}>{{ '~' if loop.last and m.role != 'user' }}"
      "{{ m.content + eos_token + '\\n' }}{% endfor %}{{ '<a>' if add_generation_prompt }}\r\n");
  scratch.write("tokenizer_config.json",
                R"({"eos_token": {"content": "<|endoftext|>"}, "chat_template": "older"})");
  EXPECT_EQ(chat(kTwoRounds), "<u>1$\n<a>[a2$]\n<u>3$\n<a>[~4$]\n");
  EXPECT_EQ(chat(kTwoRounds, "{}", 3), "<u>1$\n<a>a2$\n<u>3$\n<a>[~4$]\n");
}

TEST_F(Examples, DeclaredMarkersBecomeTheModelsTemplate) {
  const char* markers = R"({"user": "\n\"Q\": {content}", "assistant": "A: {content}\n"})";
  EXPECT_EQ(chat(kTwoRounds, markers), "$\n\"Q\": 1A:[ a2\n\n]\"Q\": 3A:[ 4\n]");
  EXPECT_THAT(rejection([&] { chat(R"([{"role": "system", "content": ""}])", markers); }),
              HasSubstr("no markers are declared for the role system"));

  models::TokenizerFiles tokenizer_files(scratch / "");
  tokenizer_files.use_chat_template(Json::parse(markers));
  tokenizer_files.write(scratch / "");
  EXPECT_EQ(chat(kTwoRounds), chat(kTwoRounds, markers));
}

TEST_F(Examples, ATurnOfWeightZeroIsContext) {
  const auto weighted = [&](const Json& weight) {
    Json messages = Json::parse(kTwoRounds);
    messages[1]["weight"] = weight;
    return chat(messages.dump().c_str());
  };
  for (const char* jinja :
       {"{% for m in messages %}{{ m.content }}.{% endfor %}",
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}.{% else %}"
        "{% generation %}{{ m.content }}.{% endgeneration %}{% endif %}{% endfor %}"}) {
    scratch.write("chat_template.jinja", jinja);
    EXPECT_EQ(weighted(0), "1.a2.3.[4.]");
    EXPECT_EQ(weighted(1.0), "1.[a2.]3.[4.]");
    EXPECT_EQ(weighted(nullptr), "1.[a2.]3.[4.]");
    EXPECT_THAT(rejection([&] { weighted(0.5); }), HasSubstr("weight of message 2 must be 0 or 1"));
  }
}

TEST_F(Examples, ATemplateThatEndsNoAnswerOnlyServesForPrompts) {
  const std::string turns = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}";
  const std::string endless = turns + "{% endfor %}{{ '<a>' if add_generation_prompt else '.' }}";
  scratch.write("chat_template.jinja", endless);
  EXPECT_THAT(rejection([&] { chat(kTwoRounds); }),
              AllOf(HasSubstr("no end marker"), HasSubstr("data.chat_template")));
  EXPECT_EQ(
      data::ChatTemplate(endless, nlohmann::json::object(), "t").prompt(Json::parse(kTwoRounds)),
      "<u>1<a>a2<u>3<a>4<a>");
  scratch.write("chat_template.jinja", turns + "{{ '.' if loop.last }}{% endfor %}");
  EXPECT_EQ(chat(kTwoRounds), "<u>1<a>[a2]<u>3<a>[4.]");
}

TEST_F(Examples, TokensOfTheSettingsJoinTheTokeniserUnlessTheyConflict) {
  const auto with = [&](const std::string& tokens) {
    scratch.write("tokenizer_config.json", R"({"added_tokens_decoder": {)" + tokens + "}}");
    return data::Tokenizer(models::TokenizerFiles(scratch / "").tokenizer());
  };
  const data::Tokenizer plain = with("");
  EXPECT_EQ(with(R"("256": {"content": "<|endoftext|>"})").fingerprint(), plain.fingerprint());
  const data::Tokenizer more = with(R"("259": {"content": "<t>"})");
  EXPECT_THAT(more.encode("b<t>"), ElementsAre('b', 259));
  EXPECT_NE(more.fingerprint(), plain.fingerprint());
  const std::pair<const char*, const char*> cases[] = {
      {R"("256": {"content": "<t>"})", R"(lists "<t>" as token 256)"},
      {R"("259": {"content": "<|endoftext|>"})", "it is token 256"},
      {R"("x": {"content": "<t>"})", "must be an id with a content"},
      {R"("259": {"content": "<t>", "lstrip": 1})", "lstrip must be true or false"}};
  for (const auto& [tokens, message] : cases) {
    EXPECT_THAT(rejection([&] { with(tokens); }),
                AllOf(HasSubstr("tokenizer_config.json"), HasSubstr(message)));
  }
}

TEST_F(Examples, ATemplateIsNamedAsABuiltInAFileOrAModelAndBringsItsMarkers) {
  const auto named = [&](const std::string& name) {
    return chat(R"([{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}])",
                Json{{"name", name}}.dump().c_str());
  };
  const char* chatml = "$<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n[2<|im_end|>]\n";
  EXPECT_EQ(named("chatml"), chatml);
  EXPECT_EQ(named("llama3"),
            "$<|start_header_id|>user<|end_header_id|>\n\n1<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n[2<|eot_id|>]");
  EXPECT_EQ(
      named(scratch.write("mine.jinja", "{% for m in messages %}{{ m.content }}.{% endfor %}")),
      "1.[2.]");
  EXPECT_THAT(rejection([&] { named("chatlm"); }), HasSubstr("built-in templates are chatml"));
  EXPECT_THAT(rejection([&] { named(scratch / ""); }), HasSubstr("has no chat template"));

  scratch.write("tokenizer_config.json",
                R"({"chat_template": "old", "added_tokens_decoder": {"259": {"content": "<t>"}}})");
  models::TokenizerFiles tuned(scratch / "");
  tuned.use_chat_template({{"name", "chatml"}});
  tuned.write(scratch / "tuned");
  EXPECT_FALSE(tuned.tokenizer_settings().contains("chat_template"));
  EXPECT_EQ(named(scratch / "tuned"), chatml);
  models::TokenizerFiles other(scratch / "");
  other.use_chat_template({{"name", scratch / "tuned"}});
  for (const models::TokenizerFiles& each : {models::TokenizerFiles(scratch / "tuned"), other})
    EXPECT_THAT(each.tokenizer().encode("<t><|im_start|><|im_end|>"), ElementsAre(259, 260, 261));
}

TEST_F(Examples, BadRecordsAndDeclarationsAreNamed) {
  EXPECT_THAT(rejection([&] { chat(kTwoRounds); }), HasSubstr("declare one in data.chat_template"));
  const std::pair<const char*, const char*> declarations[] = {
      {R"({"user": "{content}"})", "data.chat_template.assistant is missing"},
      {R"({"user": "Q", "assistant": "{content}."})", "user must hold {content} once"},
      {R"({"user": "{content}", "assistant": "A{content}"})", "needs an end marker"},
      {R"({"user": {"content": null}, "assistant": "{content}."})", "put it in quotes"},
      {R"({"file": "absent.jinja"})", "absent.jinja"}};
  for (const auto& [declared, message] : declarations)
    EXPECT_THAT(rejection([&] { chat(kTwoRounds, declared); }), HasSubstr(message));
  const std::pair<const char*, const char*> records[] = {
      {"[]", "at least one turn"},
      {R"("hello")", "must be a list"},
      {R"([{"from": "human", "value": "hi"}])", "message 1 has no role"},
      {R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": null}])",
       "message 2 has no content"},
      {R"([{"role": "user", "content": 7}])", "is not text"}};
  for (const auto& [messages, message] : records) {
    EXPECT_THAT(
        rejection([&] { chat(messages, R"({"user": "{content}", "assistant": "{content}."})"); }),
        HasSubstr(message));
  }
}

TEST(TokenizerFiles, ATokeniserThatDoesNotFitTheModelIsRefused) {
  const Scratch scratch;
  const auto with = [&](const Merges& merges, const char* patch = "{}") {
    models::TokenizerFiles tokenizer_files;
    tokenizer_files.use_tokenizer(scratch.write("mine.json", file_with(merges, patch)));
    return tokenizer_files;
  };
  const models::TokenizerFiles own = with({{"a", "b"}});
  EXPECT_THAT(rejection([&] { own.vocabulary(257, kEndToken).tokenizer(); }),
              HasSubstr("258 tokens, more than the model's vocab_size = 257"));
  const models::TokenizerFiles gemma = with({}, R"({"added_tokens": [
      {"id": 257, "content": "<image_soft_token>"}]})");
  EXPECT_EQ(gemma.vocabulary(257, kEndToken).tokenizer().encode("<image_soft_token>").size(), 18);
  EXPECT_EQ(gemma.vocabulary(258, kEndToken).tokenizer().encode("<image_soft_token>").size(), 1);
  EXPECT_THAT(rejection([&] { with({{"b", "a"}}).require_fit_with_weights(own, {}); }),
              HasSubstr("its token 257 is \"ba\""));
  EXPECT_THAT(rejection([&] { own.require_fit_with_weights({}, {{"eos_token_id", {2, 151645}}}); }),
              HasSubstr("eos_token_id is 151645"));
  EXPECT_NO_THROW(with({{"a", "b"}}, R"({"added_tokens": [{"id": 258, "content": "<new>"}]})")
                      .require_fit_with_weights(own, {}));
  const auto with_added = [&](const char* token) {
    return with(
        {}, fmt::format(R"({{"added_tokens": [{{"id": 257, "content": "{}"}}]}})", token).c_str());
  };
  EXPECT_THAT(rejection([&] { with_added("<b>").require_fit_with_weights(with_added("<a>"), {}); }),
              HasSubstr("its token 257 is \"<b>\""));
  EXPECT_NO_THROW(with_added("<b>").require_fit_with_weights(with_added("<|reserved_0|>"), {}));
}

TEST(TokenizerFiles, NoPathLeadsOutOfAFolderButHuggingFacesCacheWorks) {
  const Scratch scratch;
  const std::string repository = "hub/models--a--b/";
  const fs::path snapshot = scratch / (repository + "snapshots/1");
  for (const fs::path& folder : {snapshot, scratch / (repository + "blobs"), scratch / "hub/blobs"})
    fs::create_directories(folder);
  scratch.write(repository + "blobs/own", "{}");
  scratch.write("hub/blobs/shared", file_with({}));
  fs::create_symlink("../../blobs/shared", scratch / (repository + "blobs/link"));
  fs::create_symlink("../../blobs/link", snapshot / "tokenizer.json");
  fs::create_symlink("../../blobs/own", snapshot / "config.json");
  fs::create_directory_symlink(snapshot, scratch / "shortcut");
  EXPECT_EQ(models::TokenizerFiles(scratch / "shortcut").tokenizer().size(), 257);
  EXPECT_TRUE(models::read_config_json(snapshot, "--model").empty());

  const auto config = models::parse_model_config(tiny_config());
  const auto weights = [&] { models::WeightFiles(snapshot, config); };
  const fs::path outside = scratch.write("hub/private", "text");
  fs::create_symlink(outside, snapshot / "merges.txt");
  EXPECT_THAT(rejection([&] { models::TokenizerFiles{snapshot}; }),
              HasSubstr("outside the model's folder"));
  for (const std::string& name :
       {outside.string(), std::string("../../../private"), std::string("..")}) {
    write_json(snapshot / "model.safetensors.index.json", {{"weight_map", {{"w", name}}}});
    EXPECT_THAT(rejection(weights), HasSubstr("not a file of its own folder"));
  }
  write_json(snapshot / "model.safetensors.index.json", {{"weight_map", {{"w", "merges.txt"}}}});
  EXPECT_THAT(rejection(weights), HasSubstr("outside the model's folder"));
}

TEST(Folder, ATensorInTwoShardsIsRefused) {
  const Scratch scratch;
  for (const char* name : {"1", "2"})
    formats::write_safetensors(scratch / name, {{"w", at::ones(1)}});
  write_json(scratch / "model.safetensors.index.json", {{"weight_map", {{"v", "1"}, {"w", "2"}}}});
  EXPECT_THAT(rejection([&] {
                models::WeightFiles(scratch / "", models::parse_model_config(tiny_config()));
              }),
              HasSubstr("and so has another shard"));
}

}  // namespace
}  // namespace switchyard::test
