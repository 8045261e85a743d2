#include <numeric>
#include <set>

#include "data/corpus.h"
#include "data/sample_order.h"
#include "formats/npy.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

const data::Tokenizer& bytes() {
  static const data::Tokenizer tokenizer(data::byte_tokenizer_json(true), "bytes");
  return tokenizer;
}

data::Corpus corpus_of(const std::vector<std::string>& files, int64_t seq_len,
                       int64_t vocab_size = 257) {
  return {files, {vocab_size, 256, bytes}, seq_len, "data.train"};
}

TEST(Tokenizer, BytesAreTheirOwnIds) {
  const std::vector<int32_t> ids = bytes().encode("aé<|endoftext|>\n<|");
  EXPECT_THAT(ids, ElementsAre('a', 0xC3, 0xA9, 256, '\n', '<', '|'));
  EXPECT_EQ(bytes().decode(ids), "aé<|endoftext|>\n<|");
  EXPECT_EQ(bytes().size(), 257);
}

TEST(Tokenizer, MergesByRankAndNeverAcrossASplit) {
  auto file = nlohmann::json::parse(data::byte_tokenizer_json(false));
  file["model"]["vocab"].update({{"bc", 256}, {"ab", 257}, {"aa", 258}, {"abc", 259}, {"cĠ", 260}});
  file["model"]["merges"] = {"b c", "a b", "a a", "a bc", "c Ġ"};
  file["pre_tokenizer"]["use_regex"] = true;
  file["normalizer"] = {{"type", "NFC"}};
  const data::Tokenizer tokenizer(file.dump(), "t");
  EXPECT_THAT(tokenizer.encode("abc"), ElementsAre(259));
  EXPECT_THAT(tokenizer.encode("aaac ab"), ElementsAre(258, 'a', 'c', ' ', 257));
  EXPECT_EQ(tokenizer.encode("e\u0301"), tokenizer.encode("é"));
  EXPECT_EQ(tokenizer.encode(std::string(200'000, 'a')).size(), 100'000);
}

TEST(Tokenizer, RefusesByNameWhatItDoesNotDo) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"normalizer": {"type": "Lowercase"}})", "Lowercase"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"merges": ["no such"]}})", "not a valid tokenizer.json"},
      {R"({"model": {"vocab": {"a": 99999999999}}})", "token id"}};
  for (const auto& [patch, message] : cases) {
    auto file = nlohmann::json::parse(data::byte_tokenizer_json(true));
    file.merge_patch(nlohmann::json::parse(patch));
    EXPECT_THAT(rejection([&] { data::Tokenizer(file.dump(), "t"); }), HasSubstr(message));
  }
}

TEST(Corpus, WindowsRunAcrossFilesAndTextEndsWithItsToken) {
  const Scratch scratch;
  scratch.write("1.txt", "abcd");
  formats::write_npy(scratch / "2.npy", at::arange(1, 4).to(at::kUInt16));
  const data::Corpus corpus = corpus_of({scratch / "*"}, 3);
  EXPECT_EQ(corpus.num_windows(), 2);
  const auto [inputs, labels, positions] = corpus.batch(std::vector<int64_t>{1, 0, 2});
  const auto rows = [](const std::vector<int64_t>& ids) {
    return at::tensor(ids, at::kLong).view({-1, 3});
  };
  EXPECT_TRUE(inputs.slice(0, 0, 2).equal(rows({'d', 256, 1, 'a', 'b', 'c'})));
  EXPECT_TRUE(labels.equal(rows({256, 1, 2, 'b', 'c', 'd', -100, -100, -100})));
}

TEST(Corpus, BadFilesAreNamed) {
  const Scratch scratch;
  formats::write_npy(scratch / "high.npy", at::tensor({1, 2, 257, 3}, at::kInt));
  formats::write_npy(scratch / "low.npy", at::tensor({-1, 2, 3, 4}, at::kInt));
  formats::write_npy(scratch / "none.npy", at::empty({0}, at::kInt));
  const std::pair<fs::path, const char*> cases[] = {
      {scratch / "absent.txt", "no such file"},
      {scratch.write("empty.txt", ""), "empty.txt is empty"},
      {scratch / "none.npy", "none.npy is empty"},
      {scratch.write("short.txt", "a"), "has 2 tokens, but one sequence of length 2 needs 3"},
      {scratch.write("records.jsonl", "{}\n{}\n"), ".jsonl files are not supported yet"},
      {scratch / "high.npy", "token id 257 at position 2, outside the model's vocab_size = 257"},
      {scratch / "low.npy", "token id -1 at position 0"},
      {scratch / "", "it is a folder"}};
  for (const auto& [path, message] : cases) {
    EXPECT_THAT(rejection([&] { corpus_of({path}, 2); }),
                AllOf(HasSubstr("data.train"), HasSubstr(message)));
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
