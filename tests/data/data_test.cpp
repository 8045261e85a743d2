#include <sys/resource.h>
#include <zlib.h>
#include <zstd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <numeric>
#include <random>
#include <set>

#include "base/error.h"
#include "data/chat_template.h"
#include "data/corpus.h"
#include "data/mix.h"
#include "data/sample_order.h"
#include "formats/npy.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

using namespace std::string_literals;
using data::Corpus;
using nlohmann::json;
using Ids = std::vector<int64_t>;

constexpr int kEnd = 256;

const data::Tokenizer& bytes() {
  static const data::Tokenizer tokenizer(data::byte_tokenizer_json(true), "bytes");
  return tokenizer;
}

// Each string is a document.
Ids ids_of(const std::vector<std::string>& documents) {
  Ids ids;
  for (const std::string& text : documents) {
    for (const unsigned char byte : text) ids.push_back(byte);
    ids.push_back(kEnd);
  }
  return ids;
}

Ids values(const Tensor& x) {
  const Tensor flat = x.flatten().contiguous();
  return {flat.const_data_ptr<int64_t>(), flat.const_data_ptr<int64_t>() + flat.numel()};
}

Ids stream_of(const Corpus& corpus) {
  const data::Batch all = corpus.with_seq_len(corpus.num_tokens() - 1, "").batch(Ids{0});
  return values(at::cat({all.inputs_BS.narrow(1, 0, 1), all.labels_BS}, 1));
}

data::Batch all_windows(const Corpus& corpus) {
  return corpus.batch(values(at::arange(corpus.num_windows())));
}

// A row for each window. The end token is $, an ignored label is a dot, and padding is ~.
std::vector<std::string> spell(const Tensor& ids_BS) {
  std::vector<std::string> rows;
  for (const Tensor& ids_S : ids_BS.unbind()) {
    std::string& row = rows.emplace_back();
    for (const int64_t id : values(ids_S)) row += id == kEnd ? '$' : id < 0 ? '.' : id ? id : '~';
  }
  return rows;
}

std::string as_lines(const std::vector<std::string>& documents, const std::string& end = "\n") {
  std::string text;
  for (const std::string& document : documents) text += json{{"text", document}}.dump() + end;
  return text;
}

std::vector<std::string> random_documents(int count, uint32_t seed) {
  const std::vector<std::string> pieces = {"a", "word ", " ", "\n", "\r\n", "\"", "\\", "{",
                                           "}", "[",     "]", ",",  "é",    "語", "😀", "\t"};
  std::mt19937 random(seed);
  std::vector<std::string> documents(count, "x");
  for (std::string& text : documents) {
    for (uint32_t left = random() % 60; left > 0; --left) text += pieces[random() % pieces.size()];
  }
  return documents;
}

std::string utf16(const std::string& text, bool big_endian) {
  std::string encoded;
  for (const char16_t unit : u'\uFEFF' + fs::path(text).u16string()) {
    const char high = static_cast<char>(unit >> 8);
    const char low = static_cast<char>(unit);
    encoded += big_endian ? std::string{high, low} : std::string{low, high};
  }
  return encoded;
}

std::string gzip(const std::string& text) {
  const Scratch scratch;
  gzFile file = gzopen((scratch / "t").c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return std::string(MappedFile(scratch / "t").bytes());
}

std::string zstd(const std::string& text) {
  std::string packed(ZSTD_compressBound(text.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), text.data(), text.size(), 1));
  return packed;
}

template <typename T>
std::string raw(const std::vector<T>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(T)};
}

// Of uint16 ids.
std::string megatron_index(const std::vector<int32_t>& lengths, const Ids& offsets,
                           const Ids& documents) {
  return "MMIDIDX\0\0"s + raw(Ids{1}) + "\x08" +
         raw(Ids{std::ssize(lengths), std::ssize(documents)}) + raw(lengths) + raw(offsets) +
         raw(documents);
}

void overwrite(const fs::path& path, int64_t offset, std::string_view text) {
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset) << text;
}

std::string log_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  const std::string outcome = rejection(action);
  return ::testing::internal::GetCapturedStderr() + outcome;
}

// What this process has asked the system to read, mapped files aside.
int64_t bytes_read() {
  std::string name;
  int64_t count = 0;
  std::ifstream("/proc/self/io") >> name >> count;
  return count;
}

class Corpora : public ::testing::Test {
 protected:
  Corpus open(const std::vector<std::string>& files, int64_t seq_len = 2) const {
    return {files, vocabulary, seq_len, "data.train", settings};
  }
  std::vector<fs::path> cached(const std::string& extension) const {
    return expand_glob(scratch / "cache" / ("*" + extension));
  }

  Scratch scratch;
  data::Vocabulary vocabulary{257, kEnd, bytes};
  data::CorpusSettings settings{.cache_dir = scratch / "cache"};
};

TEST_F(Corpora, WindowsRunAcrossFilesAndTextEndsWithItsToken) {
  scratch.write("1.txt", "abcd");
  formats::write_npy(scratch / "2.npy", at::arange('x', 'z' + 1).to(at::kUInt16));
  const Corpus corpus = open({scratch / "?.*"}, 3);
  EXPECT_EQ(corpus.num_windows(), 2);
  const auto [inputs, labels, positions, is_token] = corpus.batch(Ids{1, 0, 2});
  EXPECT_THAT(spell(inputs), ElementsAre("d$x", "abc", "~~~"));
  EXPECT_THAT(spell(labels), ElementsAre("$xy", "bcd", "..."));
  EXPECT_FALSE(positions.defined());
}

TEST_F(Corpora, RecordsGiveTheSameTokensHoweverTheyAreSavedOrChunked) {
  const std::vector<std::string> documents = random_documents(40, 1);
  const std::string lines = as_lines(documents);
  const std::string head = as_lines({documents.begin(), documents.begin() + 7});
  const std::string tail = lines.substr(head.size());
  json array = json::array();
  std::string indented;
  for (const std::string& text : documents) {
    array.push_back({{"id", 1}, {"meta", {{"text", "no"}}}, {"prompt", "no"}, {"text", text}});
    indented += array.back().dump(2, ' ', /*ensure_ascii=*/true);
  }
  const std::pair<const char*, std::string> forms[] = {
      {"clean.jsonl", lines},
      {"windows.JSONL", "\xEF\xBB\xBF" + as_lines(documents, "\r\n")},
      {"gaps.ndjson", "\n" + as_lines(documents, " \n\r\n\t\n")},
      {"unended.jsonl", lines.substr(0, lines.size() - 1)},
      {"joined.jsonl", head + "\xEF\xBB\xBF" + tail},
      {"empty text.jsonl", head + R"({"score": NaN, "text": ""})" + "\n" + tail},
      {"little.jsonl", utf16(lines, false)},
      {"big.json.gz", gzip(utf16(array.dump(1), true))},
      {"lines.json", lines},
      {"array.json", array.dump()},
      {"strings.json", json(documents).dump(4)},
      {"indented.json", indented},
      {"two members.jsonl.gz", gzip(head) + gzip(tail)},
      {"two frames.jsonl.zst", zstd(head) + zstd(tail)},
      {"unpacked by a browser.jsonl.gz", lines}};
  const uint64_t fingerprint = open({scratch.write("first.jsonl", lines)}).fingerprint();
  for (const size_t chunk_bytes : {1, 7, 1000, 1 << 18}) {
    settings = {.cache_dir = scratch / std::to_string(chunk_bytes), .chunk_bytes = chunk_bytes};
    for (const auto& [name, content] : forms) {
      const Corpus corpus = open({scratch.write(name, content)});
      EXPECT_EQ(stream_of(corpus), ids_of(documents)) << name << " by " << chunk_bytes;
      EXPECT_EQ(corpus.fingerprint(), fingerprint);
    }
  }
}

TEST_F(Corpora, ALongTextGivesTheIdsOfTheWholeWhereverItIsCut) {
  auto file = json::parse(data::byte_tokenizer_json(true));
  file["model"]["vocab"].update({{"<|endoftext|>", kEnd}, {"wo", 257}, {"rd", 258}, {"ĠĠ", 259}});
  file["model"]["merges"] = {"w o", "r d", "Ġ Ġ"};
  file["pre_tokenizer"]["use_regex"] = true;
  const data::Tokenizer tokenizer(file.dump(), "t");
  vocabulary = {260, kEnd, [&]() -> const data::Tokenizer& { return tokenizer; }};
  const std::string text = fmt::to_string(fmt::join(random_documents(100, 2), ""));
  Ids expected = values(at::tensor(tokenizer.encode(text), at::kLong));
  expected.push_back(kEnd);
  for (const size_t chunk_bytes : {3, 100}) {
    settings = {.cache_dir = scratch / std::to_string(chunk_bytes), .chunk_bytes = chunk_bytes};
    for (const std::string& content : {text, "\xEF\xBB\xBF" + text, zstd(utf16(text, false))}) {
      EXPECT_EQ(stream_of(open({scratch.write("t.txt", content)})), expected);
    }
  }
}

TEST_F(Corpora, BadFilesAreNamedWithLineAndCause) {
  formats::write_npy(scratch / "high.npy", at::tensor({1, 2, 257, 3}, at::kInt));
  formats::write_npy(scratch / "low.npy", at::tensor({-1, 2, 3, 4}, at::kInt));
  formats::write_npy(scratch / "none.npy", at::empty({0}, at::kInt));
  const std::string good = as_lines(std::vector<std::string>(50, "fine"));
  int count = 0;
  const auto amid_good = [&](const std::string& line) {
    return scratch.write(fmt::format("{}.jsonl", ++count), good + line + "\n" + good + "{}");
  };
  const std::pair<fs::path, const char*> cases[] = {
      {scratch / "absent.txt", "no such file"},
      {scratch.write("empty.txt", ""), "empty.txt is empty"},
      {scratch.write("blank.jsonl", "\n\n"), "blank.jsonl is empty"},
      {scratch / "none.npy", "none.npy is empty"},
      {scratch.write("short.txt", "a"), "has 2 tokens, but one sequence of length 2 needs 3"},
      {scratch / "high.npy", "token id 257 at position 2, outside the model's vocab_size = 257"},
      {scratch / "low.npy", "token id -1 at position 0"},
      {scratch.write("notes/a.md", "a").parent_path(), "name other text with a glob"},
      {scratch.write("a.jsonl.xz", "a"), ".xz files are not supported"},
      {scratch.write("a.npy.gz", "a"), "decompress it first"},
      {scratch.write("bare.bin", "ab"), "has no Megatron index bare.idx"},
      {scratch.write("not.parquet", "text"), "Parquet"},
      {scratch.write("cut.jsonl.gz", gzip(good).substr(0, 30)), "truncated"},
      {scratch.write("cut.jsonl.zst", zstd(good).substr(0, 20)), "truncated"},
      {scratch.write("cut.json", R"([{"text": "a"},)"), "cut.json:1: the array of records never"},
      {scratch.write("more.json", "[\"a\"]\n[\"b\"]"), "more.json:2: more follows the array"},
      {scratch.write("latin.txt", std::string(300, '\n') + "caf\xE9 noir"), ":301: byte 0xE9"},
      {scratch.write("half.txt", utf16("a\nb", false) + "c"), ":2: the UTF-16 text ends in half"},
      {scratch.write("unmarked.jsonl", utf16(good, false).substr(2)), "UTF-16 without"},
      {amid_good(R"({"id": 1, "body": "a"})"), ":51: the record has no field 'text'"},
      {amid_good(R"({"id": 1, "body": "a"})"), "but has 'id', 'body'"},
      {amid_good(R"({"text": null})"), ":51: the field 'text' is null"},
      {amid_good(R"({"prompt": "a", "completion": null})"), ":51: the field 'completion' is null"},
      {amid_good(R"({"prompt": "a", "completion": 2})"), ":51: 'prompt' and 'completion' must"},
      {amid_good(R"({"text": 12})"), ":51: the field 'text' must be text, not 12"},
      {amid_good("{\"text\": \"caf\xE9\"}"), ":51: byte 0xE9 is not UTF-8"},
      {amid_good(R"({"text": "\ud83d"})"), ":51: not valid JSON: a string has a bad escape"},
      {amid_good(R"({"text": "cut sh)"), ":51: not valid JSON: a string is cut short"},
      {amid_good(R"({"text": "a")"), ":51: not valid JSON"},
      {amid_good(R"({"text": "say "hi" now"})"), ":51: not valid JSON"},
      {amid_good("{'text': 'a'}"), ":51: not valid JSON"},
      {amid_good("a title"), R"(:51: expected a record such as {"text": "..."}, not a title)"},
      {amid_good("{\"a\":" + std::string(1000, '[')), ":51: nested more than 64 deep"}};
  settings.chunk_bytes = 64;
  for (const auto& [path, message] : cases) {
    EXPECT_THAT(rejection([&] { open({path}); }),
                AllOf(HasSubstr("data.train"), HasSubstr(path.string()), HasSubstr(message)));
  }
}

TEST_F(Corpora, TheTextFieldCanBeChosen) {
  const fs::path file = scratch.write(
      "a.jsonl", R"({"text": "one", "body": "two", "prompt": "p", "completion": "c"})");
  EXPECT_EQ(stream_of(open({file})), ids_of({"pc"}));
  settings.text_field = "body";
  EXPECT_EQ(stream_of(open({file})), ids_of({"two"}));
}

TEST_F(Corpora, FoldersAndGlobsGiveTheirFilesByName) {
  for (const char* name : {"d [1]/b.txt", "d [1]/a/é z.txt", "d [1]/a/deep/c.md", "d [1]/.e.txt",
                           "d [1]/README.md", "top.md"}) {
    scratch.write(name, fs::path(name).stem().string());
  }
  fs::create_directory_symlink(scratch / "d [1]", scratch / "d [1]/a/loop");
  EXPECT_THAT(
      log_of([&] { EXPECT_EQ(stream_of(open({scratch / "d [1]"})), ids_of({"é z", "b"})); }),
      HasSubstr("left out " + (scratch / "d [1]/a/deep/c.md").string() + ":"));
  EXPECT_EQ(stream_of(open({scratch / "**/*.md"})), ids_of({"c", "top"}));
  EXPECT_EQ(stream_of(open({scratch / "*/README.md"})), ids_of({"README"}));
  EXPECT_EQ(stream_of(open({scratch / "**/deep/*", scratch / "top.md"})), ids_of({"c", "top"}));
}

TEST_F(Corpora, EmptyFilesThatWereNotNamedAreSkipped) {
  scratch.write("d/a.txt", "abc");
  scratch.write("d/b.txt", "");
  scratch.write("d/c.jsonl", "\n");
  scratch.write("d/d.txt.gz", gzip(""));
  formats::write_npy(scratch / "d/e.npy", at::empty({0}, at::kInt));
  for (const std::string pattern : {"d", "d/*"}) {
    settings.cache_dir = scratch / std::to_string(pattern.size());
    const std::string log =
        log_of([&] { EXPECT_EQ(stream_of(open({scratch / pattern})), ids_of({"abc"})); });
    for (const std::string name : {"b.txt", "c.jsonl", "d.txt.gz", "e.npy"})
      EXPECT_THAT(log, HasSubstr(name + ": empty"));
  }
  EXPECT_THAT(rejection([&] { open({scratch / "d/b*"}); }), HasSubstr("every file of"));
  EXPECT_THAT(rejection([&] { open({scratch / "d/[c-e]*"}); }), HasSubstr("data.train"));
}

TEST_F(Corpora, ATableIsReadAsTextWithAWarning) {
  const fs::path file = scratch.write("a.csv", "a,b");
  EXPECT_THAT(log_of([&] { EXPECT_EQ(stream_of(open({file})), ids_of({"a,b"})); }),
              HasSubstr("a.csv as plain text"));
}

TEST_F(Corpora, MoreFilesThanCanBeMappedAreRefusedBeforeAnyWork) {
  size_t limit = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  if (limit == 0 || limit > 1 << 17) GTEST_SKIP() << "vm.max_map_count is " << limit;
  const std::vector<std::string> files(limit, scratch.write("a.txt", std::string(1 << 18, 'a')));
  EXPECT_THAT(rejection([&] { open(files); }), HasSubstr("sysctl -w vm.max_map_count="));
  EXPECT_FALSE(fs::exists(scratch / "cache"));
}

TEST_F(Corpora, ManySmallFilesShareAFewEntries) {
  fs::create_directory(scratch / "many");
  const std::vector<std::string> documents = random_documents(1000, 3);
  for (size_t i = 0; i < documents.size(); ++i) {
    std::ofstream(scratch / fmt::format("many/{:04}.txt", i)) << documents[i];
  }
  EXPECT_EQ(stream_of(open({scratch / "many"})), ids_of(documents));
  const size_t entries = cached(".documents").size();
  EXPECT_THAT(entries, AllOf(::testing::Gt(1), ::testing::Lt(12)));
  scratch.write("many/0000 new.txt", "new");
  open({scratch / "many"});
  EXPECT_EQ(cached(".documents").size(), entries + 1);
}

TEST_F(Corpora, EveryKindOfFileIsolatesTheSameDocuments) {
  const Ids ids = ids_of({"abc", "d", "efghi"});
  formats::write_npy(scratch / "ids.npy", at::tensor(ids, at::kLong));
  scratch.write("m.bin", raw(std::vector<uint16_t>(ids.begin(), ids.end())));
  // The last document is two sequences, and an empty one comes before it.
  scratch.write("m.idx", megatron_index({4, 2, 1, 5}, {0, 8, 12, 14}, {0, 1, 2, 2, 4}));
  const std::vector<std::string> forms[] = {
      {scratch.write("all.jsonl", as_lines({"abc", "d", "efghi"}))},
      {scratch.write("1.txt", "abc"), scratch.write("2.jsonl", as_lines({"d", "efghi"}))},
      {scratch / "ids.npy"},
      {scratch / "m"},
      {scratch / "m.*"}};
  const uint64_t plain = open(forms[0]).fingerprint();
  settings.isolate_documents = true;
  for (const auto& files : forms) {
    const Corpus corpus = open(files, 5);
    const auto [inputs, labels, positions, is_token] = corpus.batch(Ids{0, 1, 2});
    EXPECT_THAT(spell(labels), ElementsAre("bc$d$", "efghi", ".....")) << files[0];
    EXPECT_THAT(values(positions), ElementsAre(0, 1, 2, 3, 0, 0, 0, 1, 2, 3, 0, 1, 2, 3, 4));
    EXPECT_EQ(corpus.fingerprint(), open(forms[0]).fingerprint());
    EXPECT_NE(corpus.fingerprint(), plain);
  }
}

TEST_F(Corpora, EverySizeAndOffsetOfAMegatronIndexIsChecked) {
  scratch.write("m.bin", raw(std::vector<uint16_t>(6, 1)));
  const std::string good = megatron_index({4, 2}, {0, 8}, {0, 1, 2});
  const auto patched = [&](size_t at, const std::string& text) {
    return std::string(good).replace(at, text.size(), text);
  };
  const std::pair<std::string, const char*> cases[] = {
      {good, "(accepted)"},
      {good + "\0\0"s, "(accepted)"},
      {good + "\0\1"s, "sequence 1 is not text"},
      {good + "abc", "3 bytes after its tables"},
      {patched(0, "TNTIDX"), "not the index of a Megatron dataset"},
      {patched(9, "\2"), "has version 2"},
      {patched(17, "\7"), "must be integers"},
      {patched(18, raw(Ids{INT64_MIN})), "is truncated"},
      {patched(26, raw(Ids{-1})), "is truncated"},
      {megatron_index({4, 3}, {0, 8}, {0, 2}), "describes 14 bytes of ids, but its .bin has 12"},
      {megatron_index({-4, 2}, {0, 8}, {0, 2}), "sequence 0 has length -4"},
      {megatron_index({3, 2}, {0, 8}, {0, 2}), "sequence 1 starts at byte 8, not at 6"},
      {megatron_index({4, 2}, {0, 8}, {0, 1}), "do not run from sequence 0 to 2"},
      {megatron_index({4, 2}, {0, 8}, {0, 9, 2}), "document 1 ends before it starts"}};
  const auto verdict = [&](const std::string& index) {
    return rejection([&] { open({scratch.write("m.idx", index)}); });
  };
  for (const auto& [index, message] : cases) EXPECT_THAT(verdict(index), HasSubstr(message));
  for (size_t size = 0; size < good.size(); ++size) {
    EXPECT_THAT(verdict(good.substr(0, size)), HasSubstr("m.idx"));
  }
}

TEST_F(Corpora, TwoDocumentsGetEachMarkerOnceWhenBeginAndEndAreOneToken) {
  auto file = json::parse(data::byte_tokenizer_json(true));
  file["post_processor"] = json::parse(R"({"type": "TemplateProcessing", "pair": [],
    "single": [{"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}},
               {"Sequence": {"id": "A", "type_id": 0}}],
    "special_tokens": {"<|endoftext|>":
                       {"id": "<|endoftext|>", "ids": [256], "tokens": ["<|endoftext|>"]}}})");
  const data::Tokenizer tokenizer(file.dump(), "t");
  vocabulary.tokenizer = [&]() -> const data::Tokenizer& { return tokenizer; };
  settings.isolate_documents = true;
  const Corpus corpus = open({scratch.write("a.jsonl", as_lines({"a", "b"}))}, 5);
  EXPECT_THAT(stream_of(corpus), ElementsAre(kEnd, 'a', kEnd, kEnd, 'b', kEnd));
  EXPECT_THAT(values(all_windows(corpus).positions_BS), ElementsAre(0, 1, 2, 0, 1));
}

std::string completions(const std::vector<std::pair<std::string, std::string>>& pairs) {
  std::string text;
  for (const auto& [prompt, completion] : pairs) {
    text += json{{"prompt", prompt}, {"completion", completion}}.dump() + "\n";
  }
  return text;
}

TEST_F(Corpora, RecordsArePackedWholeAndOnlyCompletionsAreScored) {
  const fs::path file = scratch.write("a.jsonl", completions({{"a", "B"},
                                                              {"cd", "E"},
                                                              {"f", "GHI"},
                                                              {"jk", "LMNOPQRS"},
                                                              {"too long a", "T"},
                                                              {"", "UV"},
                                                              {"wx", "YZ"}}));
  Corpus corpus;
  EXPECT_THAT(log_of([&] { corpus = open({file}, 7); }),
              HasSubstr("2 of 7 records are truncated to fit a sequence of length 7; 1 of them"));
  const auto [inputs, labels, positions, is_token] = all_windows(corpus);
  EXPECT_THAT(spell(inputs), ElementsAre("aB$cdE$", "fGHI$~~", "jkLMNOP", "UV$wxYZ"));
  EXPECT_THAT(spell(labels), ElementsAre("B$..E$.", "GHI$...", ".LMNOPQ", "V$..YZ$"));
  EXPECT_THAT(values(positions.narrow(0, 0, 2)),
              ElementsAre(0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1));
  EXPECT_THAT(values(is_token.sum(1)), ElementsAre(7, 5, 7, 7));
  EXPECT_THAT(corpus.describe_sources(1),
              HasSubstr("7 records in 4 sequences, 2 truncated, 19 scored tokens"));
  EXPECT_EQ(corpus.show(1, &bytes()),
            "  context      1  \"f\"\n  scored       4  \"GHI<|endoftext|>\"\n  padding      3\n");

  settings.isolate_documents = false;
  EXPECT_FALSE(all_windows(open({file}, 7)).positions_BS.defined());
  EXPECT_NE(open({file}, 7).fingerprint(), corpus.fingerprint());
  EXPECT_THAT(rejection([&] { open({scratch.write("b.jsonl", completions({{"long", "A"}}))}); }),
              HasSubstr("no record with a scored token among its first 3"));
  EXPECT_NE(open({scratch.write("c.jsonl", completions({{"a", "bc"}}))}, 7).fingerprint(),
            open({scratch.write("d.jsonl", completions({{"ab", "c"}}))}, 7).fingerprint());
}

TEST_F(Corpora, OnlyFilesWithChatDependOnTheTemplate) {
  const auto turn = [](const char* role, const char* content) {
    return json{{"role", role}, {"content", content}};
  };
  const json question = json::array({turn("user", "a"), turn("assistant", "B"), turn("user", "c")});
  json whole = question;
  whole.push_back(turn("assistant", "D"));
  const json split = {{"prompt", question}, {"completion", json::array({whole.back()})}};
  const fs::path chat = scratch.write(
      "chat.jsonl", fmt::format("{}\n{}\n{}\n", json{{"messages", whole}}.dump(), split.dump(),
                                json{{"messages", whole.dump()}}.dump()));
  const fs::path text = scratch.write("text.jsonl", as_lines({"plain text, for a window"}));
  for (const std::string cue : {">", ":"}) {
    const data::ChatTemplate format(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}" + cue +
            "{% generation %}{{ m.content }}<|endoftext|>{% endgeneration %}{% endif %}"
            "{% endfor %}",
        json::object(), "t");
    vocabulary.chat_template = [&]() -> const data::ChatTemplate& { return format; };
    const data::Batch batch = all_windows(open({chat}, 7));
    EXPECT_EQ(spell(batch.inputs_BS)[0], fmt::format("a{0}B$c{0}D", cue));
    EXPECT_THAT(spell(batch.labels_BS), ElementsAre(".B$..D$", ".....D$", ".B$..D$"));
    open({text});
  }
  EXPECT_EQ(cached(".examples").size(), 2);
  EXPECT_EQ(cached(".documents").size(), 1);
}

TEST_F(Corpora, ARestartReadsNothingAndACopyIsNotTokenisedAgain) {
  const std::string lines = as_lines(random_documents(10'000, 4));
  const fs::path file = scratch.write("a.jsonl", lines);
  EXPECT_THAT(log_of([&] { open({file}); }), HasSubstr("tokenizing data.train"));
  const int64_t before = bytes_read();
  EXPECT_EQ(log_of([&] { open({file}); }), "(accepted)");
  EXPECT_LT(bytes_read() - before, std::ssize(lines) / 10);
  EXPECT_EQ(log_of([&] { open({scratch.write("elsewhere/b.json", lines)}); }), "(accepted)");
}

TEST_F(Corpora, AChangeShowsEvenAtTheSameSizeAndTime) {
  const fs::path text = scratch.write("a.txt", "abc");
  const fs::path ids = scratch / "b.npy";
  formats::write_npy(ids, at::zeros({1 << 21}, at::kByte));
  for (const fs::path& file : {text, ids}) {
    const uint64_t before = open({file}).fingerprint();
    const auto time = fs::last_write_time(file);
    overwrite(file, fs::file_size(file) - 1, "x");
    fs::last_write_time(file, time);
    EXPECT_NE(open({file}).fingerprint(), before) << file;
  }
  vocabulary.end_token = '\n';
  EXPECT_EQ(stream_of(open({text})).back(), '\n');
  vocabulary.size = 100;
  EXPECT_THAT(rejection([&] { open({ids}); }), HasSubstr("token id 120"));
}

TEST_F(Corpora, ALargeFileOfIdsIsScannedOnce) {
  formats::write_npy(scratch / "a.npy", at::ones({1 << 21}, at::kByte));
  const uint64_t fingerprint = open({scratch / "a.npy"}).fingerprint();
  const fs::path note = cached(".note").at(0);
  fs::create_hard_link(note, scratch / "link");  // A scan would replace the note.
  EXPECT_EQ(open({scratch / "a.npy"}).fingerprint(), fingerprint);
  EXPECT_TRUE(fs::equivalent(note, scratch / "link"));
}

TEST_F(Corpora, AnyDamageToTheCacheIsRepaired) {
  const fs::path file =
      scratch.write("a.jsonl", as_lines(random_documents(100, 5)) + completions({{"a", "B"}}));
  const data::Batch expected = all_windows(open({file}, 8));
  const std::function<void(const fs::path&)> harms[] = {
      [](const fs::path& path) { fs::remove(path); },
      [](const fs::path& path) { fs::resize_file(path, fs::file_size(path) / 2); },
      [](const fs::path& path) { overwrite(path, fs::file_size(path) / 2, "\x7F"); }};
  const std::vector<fs::path> files = cached("");
  ASSERT_EQ(files.size(), 6);
  for (const fs::path& path : files) {
    for (const auto& harm : harms) {
      harm(path);
      EXPECT_TRUE(all_windows(open({file}, 8)).labels_BS.equal(expected.labels_BS)) << path;
    }
  }

  // As in a cache too large to check at the start.
  const Corpus running = open({file}, 8);
  overwrite(cached(".documents").at(0), 5000, "\x7F");
  EXPECT_THAT([&] { all_windows(running); },
              ::testing::ThrowsMessage<std::runtime_error>(HasSubstr("is damaged; start again")));
  EXPECT_THAT(log_of([&] {
                EXPECT_TRUE(all_windows(open({file}, 8)).labels_BS.equal(expected.labels_BS));
              }),
              HasSubstr("making them again"));
}

TEST_F(Corpora, AFullDiskIsReportedAndTheWorkGoesOnInsideTheFile) {
  const std::vector<std::string> documents = random_documents(1000, 6);
  const fs::path file = scratch.write("a.jsonl.gz", gzip(as_lines(documents)));
  settings.chunk_bytes = 4096;
  settings.save_seconds = 0;
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (const rlim_t room : {50'000, 120'000}) {
    const rlimit limit{room, usual.rlim_max};
    std::string message;
    ::testing::internal::CaptureStderr();  // The log may be a file that is longer already.
    setrlimit(RLIMIT_FSIZE, &limit);
    try {
      open({file});
    } catch (const JobError& error) {
      message = error.what();
    }
    setrlimit(RLIMIT_FSIZE, &usual);
    ::testing::internal::GetCapturedStderr();
    EXPECT_THAT(message, AllOf(HasSubstr("cannot write"), HasSubstr("data.cache_dir")));
  }
  std::signal(SIGXFSZ, handler);
  Corpus resumed;
  EXPECT_THAT(log_of([&] { resumed = open({file}); }), HasSubstr("resuming"));
  EXPECT_EQ(stream_of(resumed), ids_of(documents));
  settings = {.cache_dir = scratch / "fresh"};
  EXPECT_EQ(open({file}).fingerprint(), resumed.fingerprint());
}

TEST_F(Corpora, ReadersThatStartTogetherTokeniseOnce) {
  const std::string lines = as_lines(random_documents(10'000, 7));
  const fs::path file = scratch.write("a.jsonl", lines);
  const int64_t before = bytes_read();
  std::array<std::future<Corpus>, 4> readers;
  for (auto& reader : readers)
    reader = std::async(std::launch::async, [&] { return open({file}); });
  std::set<uint64_t> fingerprints;
  for (auto& reader : readers) fingerprints.insert(reader.get().fingerprint());
  EXPECT_EQ(fingerprints.size(), 1);
  EXPECT_LT(bytes_read() - before, 2.5 * lines.size());  // Once to hash it, and once to tokenise.
}

TEST_F(Corpora, OnlyAChosenCacheFolderMustBeWritable) {
  const fs::path file = scratch.write("a.txt", "abc");
  settings.cache_dir = file / "cache";
  EXPECT_THAT(rejection([&] { open({file}); }), HasSubstr("data.cache_dir"));
  settings.cache_dir.reset();
  const std::string usual = std::getenv("SWITCHYARD_TOKEN_CACHE");
  setenv("SWITCHYARD_TOKEN_CACHE", (file / "cache").c_str(), 1);
  EXPECT_THAT(log_of([&] { EXPECT_EQ(stream_of(open({file})), ids_of({"abc"})); }),
              AllOf(HasSubstr("will not be kept"), HasSubstr("(accepted)")));
  setenv("SWITCHYARD_TOKEN_CACHE", usual.c_str(), 1);
}

TEST_F(Corpora, AMixTakesEachSourceInItsShareAndInWholePasses) {
  const std::string few = scratch.write("few.txt", "aaaaaa");
  const std::string many = scratch.write("many.txt", std::string(60, 'b'));
  const auto mix = [&](double first, double second) {
    return Corpus::mix(std::vector<data::Source>{{{few}, first}, {{many}, second}}, vocabulary, 2,
                       "data.train", settings);
  };
  const Corpus corpus = mix(1, 3);
  const data::SampleOrder order(corpus.num_windows(), true, 1);
  Ids visits(corpus.num_windows());
  for (int64_t sample = 0; sample < 120; ++sample) ++visits[corpus.window_of(sample, order)];
  Ids expected(33, 3);
  std::fill_n(expected.begin(), 3, 10);
  EXPECT_EQ(visits, expected);
  EXPECT_THAT(spell(corpus.batch(Ids{2, 3}).labels_BS), ElementsAre("a$", "bb"));
  EXPECT_THAT(corpus.describe_sources(120), HasSubstr("25% of the samples, 10.00 passes"));
  EXPECT_EQ(mix(0.1, 0.3).fingerprint(), corpus.fingerprint());
  EXPECT_NE(mix(3, 1).fingerprint(), corpus.fingerprint());
}

TEST(Mix, EveryPrefixIsInProportion) {
  std::mt19937 random(8);
  for (const size_t size : {1, 2, 3, 7, 16}) {
    std::vector<double> weights(size);
    for (double& weight : weights) weight = 1 + random() % 1000;
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const double bound = std::bit_width(size - 1) / 2.0 + 1e-6;
    const data::Mix mix(weights);
    Ids counts(size);
    for (int64_t sample = 0; sample < 2000; ++sample) {
      const auto [source, count] = mix.turn(sample);
      ASSERT_EQ(count, counts[source]++);
      for (size_t i = 0; i < size; ++i)
        ASSERT_NEAR(counts[i], (sample + 1) * weights[i] / total, bound);
    }
    const auto [source, count] = mix.turn(INT64_MAX / 2);
    EXPECT_NEAR(count / (INT64_MAX / 2.0), weights[source] / total, 1e-8);
  }
}

std::vector<int64_t> one_pass(int64_t count, bool shuffle, uint64_t seed, int64_t pass) {
  std::vector<int64_t> windows(count);
  for (int64_t i = 0; i < count; ++i)
    windows[i] = data::SampleOrder(count, shuffle, seed).window(pass * count + i);
  return windows;
}

TEST(SampleOrder, EachPassVisitsEveryWindowOnce) {
  for (const int64_t count : {1, 2, 3, 16, 17, 255, 1000}) {
    std::vector<int64_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(one_pass(count, false, 5, 1), all);
    EXPECT_TRUE(std::ranges::is_permutation(one_pass(count, true, 5, 1), all)) << count;
  }
  EXPECT_NE(one_pass(100, true, 5, 0), one_pass(100, true, 5, 1));
  EXPECT_NE(one_pass(100, true, 5, 0), one_pass(100, true, 6, 0));
}

TEST(SampleOrder, NeighboursAreUnrelated) {
  const Tensor order = at::tensor(one_pass(10'000, true, 0, 0), at::kDouble);
  const Tensor correlation =
      at::corrcoef(at::stack({order, order.roll(1), at::arange(10'000, at::kDouble)}));
  EXPECT_LT((correlation - at::eye(3)).abs().max().item<double>(), 0.04);  // Four standard errors.
}

}  // namespace
}  // namespace switchyard::test
