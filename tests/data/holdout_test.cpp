#include <set>

#include "formats/npy.h"
#include "tests/data/corpora.h"

namespace switchyard::test::corpora {
namespace {

std::multiset<std::string> documents_in(const Corpus& corpus) {
  std::multiset<std::string> documents;
  std::string text;
  for (const int64_t id : stream_of(corpus)) {
    if (id == kEnd) {
      documents.insert(std::exchange(text, ""));
    } else {
      text += static_cast<char>(id);
    }
  }
  return documents;
}

TEST_F(Corpora, AValidationSplitDividesDocumentsWhateverFilesHoldThem) {
  std::vector<std::string> documents = random_documents(400, 10);
  for (size_t i = 0; i < documents.size(); ++i) documents[i] += std::to_string(i);
  settings.validation_split = 0.1;
  const Corpus corpus = open({scratch.write("a.jsonl", as_lines(documents))});
  const auto held_out = documents_in(corpus.held_out().value());
  EXPECT_EQ(held_out.size(), 40);
  std::vector<std::string> kept = documents;
  std::erase_if(kept, [&](const std::string& text) { return held_out.contains(text); });
  EXPECT_EQ(kept.size(), 360);
  EXPECT_EQ(stream_of(corpus), ids_of(kept));
  const Tensor ids = at::tensor(ids_of(kept), at::kLong);
  EXPECT_TRUE(
      all_windows(corpus).inputs_BS.flatten().equal(ids.narrow(0, 0, 2 * corpus.num_windows())));

  std::ranges::reverse(documents);
  formats::write_npy(scratch / "b.npy", at::tensor(ids_of(documents), at::kLong));
  EXPECT_EQ(documents_in(open({scratch / "b.npy"}, 9).held_out().value()), held_out);

  settings.validation_split = 0;
  const Corpus plain = open({scratch.write("kept.jsonl", as_lines(kept))});
  EXPECT_EQ(plain.fingerprint(), corpus.fingerprint());
  EXPECT_FALSE(plain.held_out());
}

TEST_F(Corpora, CopiesOfARecordFallOnOneSideOfAValidationSplit) {
  const std::string records = completions({{"a", "B"}, {"c", "D"}, {"e", "F"}});
  settings.validation_split = 0.01;
  const Corpus corpus = open({scratch.write("a.jsonl", records + records)});
  const auto held_out = documents_in(corpus.held_out().value());
  ASSERT_EQ(held_out.size(), 2);
  EXPECT_EQ(documents_in(corpus).size(), 4);
  EXPECT_FALSE(documents_in(corpus).contains(*held_out.begin()));
  EXPECT_THAT(rejection([&] { open({scratch.write("b.jsonl", completions({{"a", "B"}}))}); }),
              HasSubstr("what data.validation_split leaves of data.train"));
}

TEST_F(Corpora, OneLongTextGivesItsEndToAValidationSplit) {
  settings.validation_split = 0.4;
  const Corpus corpus = open({scratch.write("a.txt", "abcdefghi")});
  EXPECT_THAT(stream_of(corpus), ElementsAre('a', 'b', 'c', 'd', 'e', 'f'));
  EXPECT_EQ(stream_of(corpus.held_out().value()), ids_of({"ghi"}));
}

}  // namespace
}  // namespace switchyard::test::corpora
