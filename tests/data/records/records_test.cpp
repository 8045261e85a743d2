// Each layout of a record, from its JSON to the tokens that are scored.
#include "base/error.h"
#include "base/text.h"
#include "data/chat/chat_template.h"
#include "data/records/record.h"
#include "tests/data/corpora.h"

namespace switchyard::test::corpora {
namespace {

// The normal form of a conversation, in one line.
std::string normal_form(const std::string& record, const Json& fields = Json::object()) {
  const data::FieldNames names("text", fields);
  data::RecordScanner scanner(names);
  const std::string padded = record + std::string(data::RecordScanner::kPadding, ' ');
  const data::Record read = data::read_record(scanner.scan({padded.data(), record.size()}), names);
  if (const auto* plain = std::get_if<data::PlainText>(&read)) return std::string(plain->text);
  if (const auto* pair = std::get_if<data::Completion>(&read))
    return pair->prompt + "|" + pair->completion;
  const auto& chat = std::get<data::Dialogue>(read);
  std::string text;
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    Json rest = chat.messages[i];
    text += fmt::format("{}{}:{}", i > 0 && i == chat.first_scored ? "| " : "",
                        rest["role"].get<std::string>(), rest["content"].dump());
    rest.erase("role");
    rest.erase("content");
    text += rest.empty() ? " " : rest.dump() + " ";
  }
  for (const Json& more : {chat.tools, chat.template_kwargs})
    text += more.is_null() ? "" : more.dump();
  return std::string(trimmed(text));
}

std::string with_turns(const std::string& answer, const std::string& more = "") {
  return R"({"messages": [{"role": "user", "content": "Q"}, )" + answer + "]" + more + "}";
}

const std::string kAnswerTurn = R"({"role": "assistant", "content": "A"})";

TEST(Records, EveryLayoutOfOneDialogueComesToTheSameForm) {
  for (
      const char* record :
      {R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\nI"}, {"role": "assistant", "content": "A"}]})",
       R"({"system": "S", "messages": [{"role": "User", "content": "Q\nI"}, {"role": " ASSISTANT ", "content": "A", "tool_calls": [], "name": null}], "tools": "", "images": []})",
       R"({"system": "S", "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": [{"type": "text", "text": "Q\n", "image": null}, "I"]}, {"role": "model", "content": [{"type": "output_text", "text": "A"}]}]})",
       R"({"conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}], "messages": null, "text": ""})",
       R"({"system": "S", "conversations": "[{\"from\": \"human\", \"value\": \"Q\\nI\"}, {\"from\": \"gpt\", \"value\": \"A\"}]", "tools": "[]"})",
       R"({"system": "S", "instruction": "Q", "input": "I", "output": "A", "history": []})",
       R"({"system_prompt": "S", "instruction": "Q", "context": "I", "response": "A", "input": NaN})",
       R"({"system": "S", "prompt": "Q\nI", "completion": "A", "label": "geography"})"}) {
    EXPECT_EQ(normal_form(record), R"(system:"S" user:"Q\nI" assistant:"A")") << record;
  }
}

TEST(Records, EachPartReachesTheNormalForm) {
  const std::pair<std::string, const char*> cases[] = {
      {R"({"instruction": "Q", "input": "", "output": "A", "history": [["q", "a"]]})",
       R"(user:"q" assistant:"a" user:"Q" assistant:"A")"},
      {R"({"system": "S", "prompt": [{"role": "user", "content": "Q"}], "completion": "A"})",
       R"(system:"S" user:"Q" | assistant:"A")"},
      {R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 2.0}}"}, {"from": "observation", "value": "7"}, {"from": "gpt", "value": "A"}], "tools": "[{\"name\": \"f\"}]"})",
       R"(user:"Q" assistant:null{"tool_calls":[{"type":"function","function":{"name":"f","arguments":{"x":2.0}}}]} tool:"7" assistant:"A" [{"type":"function","function":{"name":"f"}}])"},
      {with_turns(
           R"({"from": "function_call", "value": "<think>T</think>[{\"name\": \"f\"}, {\"name\": \"g\"}]"})"),
       R"(user:"Q" assistant:"<think>T</think>"{"tool_calls":[{"type":"function","function":{"name":"f"}},{"type":"function","function":{"name":"g"}}]})"},
      {with_turns(
           R"({"role": "assistant", "function_call": {"name": "f"}}, {"role": "function", "name": "f", "content": {"a": [1, "é"]}})",
           R"(, "functions": [{"name": "f", "parameters": "{}"}])"),
       R"(user:"Q" assistant:null{"tool_calls":[{"type":"function","function":{"name":"f"}}]} tool:"{\"a\": [1, \"é\"]}"{"name":"f"} [{"type":"function","function":{"name":"f","parameters":{}}}])"},
      {with_turns(R"({"role": "assistant", "content": "A", "train": false})"),
       R"(user:"Q" assistant:"A"{"train":false,"weight":0})"},
      {with_turns(R"({"role": "assistant", "content": [{"text": "A", "weight": 0}]})"),
       R"(user:"Q" assistant:"A"{"weight":0})"},
      {with_turns(kAnswerTurn, R"(, "chat_template_kwargs": {"effort": "high", "other": null})"),
       R"(user:"Q" assistant:"A" {"effort":"high"})"},
      {with_turns(kAnswerTurn, R"(, "documents": [{"title": null, "text": "D"}])"),
       R"(user:"Q" assistant:"A" {"documents":[{"text":"D"}]})"},
      {R"({"prompt": "Q", "input": "I", "response": "A"})", R"(user:"Q\nI" assistant:"A")"},
      {R"({"prompt": "Q", "completion": "[{\"role\": 1}]"})", R"(Q|[{"role": 1}])"},
      {R"({"instruction": "Q", "output": 4.50})", R"(user:"Q" assistant:"4.50")"},
      {R"({"prompt": "Q", "completion": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})",
       R"(user:"Q" assistant:"A")"},
      {with_turns(R"({"role": "tool", "content": [{"text": "T", "url": "U"}]})"),
       R"(user:"Q" tool:"[{\"text\": \"T\", \"url\": \"U\"}]")"},
      // One example in two layouts.
      {with_turns(kAnswerTurn, R"(, "prompt": "Q", "completion": " A")"),
       R"(user:"Q" assistant:"A")"},
      {R"({"instruction": "Q", "output": "A", "text": "### Q ### A"})", "### Q ### A"},
      // Beside a text, these are metadata.
      {R"({"text": "T", "label": 0, "image": "a.png", "segments": [1], "conversation": 3})", "T"}};
  for (const auto& [record, expected] : cases) EXPECT_EQ(normal_form(record), expected);
}

TEST(Records, FieldsNameWhereThePartsAre) {
  const std::tuple<const char*, std::string, const char*> cases[] = {
      {R"({"prompt": "q", "completion": "a"})",
       R"({"q": "Q", "a": "A", "text": "T", "prompt": "P"})", "Q|A"},
      {R"({"prompt": "q", "completion": "a"})", R"({"prompt": "P", "completion": "C"})", "P|C"},
      {R"({"instruction": "q", "output": "a"})", R"({"q": "Q", "a": "A"})",
       R"(user:"Q" assistant:"A")"},
      {R"({"completion": "chosen"})", R"({"prompt": "Q", "chosen": "A", "rejected": "B"})", "Q|A"},
      {R"({"label": null})", R"({"prompt": "Q", "completion": "A", "label": true})", "Q|A"},
      {R"({"messages": "turns", "role": "who", "content": "says", "user": "Client", "assistant": ["agent"], "other_roles": ["Note"]})",
       R"({"turns": [{"who": "note", "says": "N"}, {"who": "client", "says": "Q"}, {"who": "Agent", "says": "A"}]})",
       R"(Note:"N" user:"Q" assistant:"A")"}};
  for (const auto& [fields, record, expected] : cases)
    EXPECT_EQ(normal_form(record, Json::parse(fields)), expected);
}

TEST(Records, WhatWouldBeLostIsRefusedByName) {
  const std::pair<std::string, const char*> cases[] = {
      {R"({"prompt": "Q", "completion": "A", "label": false})",
       "preference record, since its 'label' is false"},
      {R"({"prompt": "Q", "completion": "A", "label": "True"})", "preference record"},
      {R"({"instruction": "Q", "output": "A", "kto_tag": true})", "its 'kto_tag'"},
      {R"({"prompt": "Q", "chosen": "A", "rejected": "B"})",
       "preference record, since it has 'chosen'"},
      {with_turns(kAnswerTurn, R"(, "chosen": [{}], "rejected": [{}])"), "preference record"},
      {R"({"input": {}, "preferred_output": [{}], "non_preferred_output": [{}]})",
       "'preferred_output'"},
      {R"({"prompt": "Q", "completions": ["a"], "labels": [true]})", "'completions'"},
      {with_turns(kAnswerTurn, R"(, "images": ["a.png"])"), "has 'images'"},
      {with_turns(R"({"role": "user", "content": [{"type": "input_audio"}]})"),
       R"(type "input_audio")"},
      {with_turns(kAnswerTurn, R"(, "image": {"path": "a.png"})"), "has 'image'"},
      {with_turns(R"({"role": "user", "content": [{"type": "video", "url": "a.mp4"}]})"),
       R"(type "video")"},
      {with_turns(R"({"role": "user", "content": [{"text": "Q", "image": "a.png"}]})"),
       "a part of its content has 'image'"},
      {with_turns(R"({"role": "tool", "content": [1, {"type": "audio", "audio": "a.wav"}]})"),
       R"(type "audio")"},
      {with_turns(R"({"role": "tool", "content": {"type": "image", "data": "AA", "size": 1}})"),
       R"(type "image")"},
      {with_turns(R"({"role": "asistant", "content": "A"})"),
       R"(message 2 of 'messages': the role "asistant")"},
      {with_turns(R"({"role": "assistant"})"), "it has no content"},
      {with_turns(R"({"role": "user", "content": "A", "train": true})"),
       "only the assistant's turns"},
      {with_turns(R"({"role": "assistant", "content": "A", "train_detail": [{}]})"),
       "'train_detail'"},
      {with_turns(R"({"role": "assistant", "content": [{"text": "a", "train": false}, "b"]})"),
       "only a part"},
      {with_turns(R"({"role": "user", "content": "Q"})", R"(, "response": "A")"),
       "'response' would be lost"},
      {with_turns(kAnswerTurn, R"(, "instruction": "q", "output": "other")"), "fits two layouts"},
      {R"({"text": "a passage", "instruction": "Q", "output": "A"})",
       "{text: text} or {instruction: instruction, output: output}"},
      {R"({"system": "S", "messages": [{"role": "system", "content": "T"}]})", "differs from it"},
      {R"({"prompt": "[{'role': 'user'}]", "completion": "A"})", "'prompt' is not valid JSON"},
      {R"({"context": "C", "prompt": "Q", "completion": "A"})", "its 'context' would be lost"},
      {R"({"prompt": "Q", "messages": [{"role": "assistant", "content": "A"}]})",
       "its 'prompt' would be lost"},
      {with_turns(kAnswerTurn, R"(, "history": [["q", "a"]])"), "its 'history' would be lost"},
      {R"({"text": "A passage", "instruction": "Q", "output": "A"})", "fits two layouts"},
      {R"({"instruction": "Q", "output": {"name": "A"}})", "'output' must be text"},
      {R"({"instruction": "Q", "output": null})", "the field 'output' is null"},
      {R"({"input_ids": [1, 2], "labels": [2, 3]})", "labels are not shifted"},
      {R"({"input_ids": [1, 2], "completion_mask": [1]})", "'completion_mask' has 1 entries"}};
  for (const auto& [record, message] : cases)
    EXPECT_THAT(rejection([&] { normal_form(record); }), HasSubstr(message)) << record;
}

TEST_F(Corpora, TokenisedRecordsAndSegmentsScoreWhatTheySay) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"input_ids": [97, 98, 99]})", "bc.."},
      {R"({"input_ids": [97, 98, 99], "labels": [-100, -100, 99], "text": "abc"})", ".c.."},
      {R"({"input_ids": [0, 97, 98, 0], "attention_mask": [0, 1, 1, 0]})", "b..."},
      {R"({"input_ids": [97, 98, 99, 100], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]})",
       ".c.."},
      {R"({"input_ids": [97, 98, 99, 100], "seq_lengths": [2, 2]})", "b.d."},
      {R"({"input_ids": [97, 98, 99, 100], "position_ids": [0, 1, 0, 1]})", "b.d."},
      {R"({"segments": [{"label": false, "text": "ab"}, {"label": true, "text": "C"}, {"label": false, "text": "d"}]})",
       ".C.."}};
  for (const auto& [record, labels] : cases) {
    EXPECT_THAT(spell(all_windows(open({scratch.write("a.jsonl", record)}, 4)).labels_BS),
                ElementsAre(labels))
        << record;
  }
  EXPECT_THAT(rejection([&] { open({scratch.write("a.jsonl", R"({"input_ids": [1, 257]})")}); }),
              HasSubstr("a.jsonl:1: 'input_ids' has token id 257"));
}

TEST_F(Corpora, ATextThatSpellsItsEndTokenGetsNoSecond) {
  const fs::path file = scratch.write("a.jsonl", as_lines({"a<|endoftext|>", "b"}));
  EXPECT_EQ(stream_of(open({file})), ids_of({"a", "b"}));
}

TEST_F(Corpora, ARecordThatCannotBeTrainedOnWholeStopsTheJobOrIsSkipped) {
  const fs::path first = scratch.write("a.jsonl", completions({{"a", "B"}}));
  const fs::path second = scratch.write("b.jsonl", completions({{"c", "D"}, {"e", "FGHIJ"}}));
  EXPECT_THAT(rejection([&] { open({first, second}, 3); }),
              AllOf(HasSubstr("1 of 3 records are too long"), HasSubstr("b.jsonl:2, with 7 tokens"),
                    HasSubstr("raise training.seq_len to 6, or set data.on_bad_record")));
  const fs::path unscored = scratch.write("c.jsonl",
                                          "\n"
                                          R"({"segments": [{"label": false, "text": "xy"}]})");
  EXPECT_THAT(rejection([&] { open({first, unscored}, 3); }),
              AllOf(HasSubstr("1 of 2 records have nothing to score"), HasSubstr("c.jsonl:2")));
  EXPECT_THAT(rejection([&] { open({first, scratch.write("d.txt", "x")}, 3); }),
              HasSubstr("do not fill a sequence"));

  settings.on_bad_record = data::OnBadRecord::kSkip;
  const Corpus skipping = open({first, second, unscored}, 3);
  EXPECT_THAT(spell(all_windows(skipping).labels_BS), ElementsAre("B$.", "D$."));
  settings.on_bad_record = data::OnBadRecord::kTruncate;
  EXPECT_NE(open({first, second, unscored}, 3).fingerprint(), skipping.fingerprint());
  settings = {.purpose = data::Purpose::kCalibration, .cache_dir = settings.cache_dir};
  EXPECT_EQ(stream_of(open({second}, 3)), ids_of({"cD", "eFGHIJ"}));
}

TEST_F(Corpora, SkippingLosesOnlyTheBadRecordsAndSaysSoAtEveryStart) {
  const std::string whole = R"({"id": [1, {"a": 2}], "text": "cut"})";
  const std::vector<std::string> documents = random_documents(std::ssize(whole) - 1, 9);
  std::string lines;
  for (size_t size = 1; size < whole.size(); ++size)
    lines += whole.substr(0, size) + "\n" + as_lines({documents[size - 1]});
  const fs::path file = scratch.write("a.jsonl", lines);
  settings.on_bad_record = data::OnBadRecord::kSkip;
  settings.chunk_bytes = 100;
  for (int start = 0; start < 2; ++start) {
    EXPECT_THAT(
        log_of([&] { EXPECT_EQ(stream_of(open({file})), ids_of(documents)); }),
        AllOf(HasSubstr("skipped 35 bad records of 70"), HasSubstr("a.jsonl:1: not valid")));
  }
  EXPECT_THAT(rejection([&] { open({scratch.write("b.jsonl", "{}")}); }),
              HasSubstr("no record can be used"));
  vocabulary.chat_template = []() -> const data::ChatTemplate& { reject("no template"); };
  EXPECT_THAT(rejection([&] { open({file, scratch.write("c.jsonl", with_turns(kAnswerTurn))}); }),
              HasSubstr("no template"));
  settings.on_bad_record = data::OnBadRecord::kStop;
  EXPECT_THAT(rejection([&] { open({file}); }), HasSubstr("a.jsonl:1: not valid JSON"));
}

TEST_F(Corpora, PairsOfWhichOnlySomeNeedTheTemplateAreRefused) {
  const data::ChatTemplate format("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}",
                                  json::object(), "t");
  vocabulary.chat_template = [&]() -> const data::ChatTemplate& { return format; };
  const fs::path file =
      scratch.write("a.jsonl", completions({{"a", "B"}}) +
                                   R"({"system": "s", "prompt": "c", "completion": "D"})");
  EXPECT_THAT(rejection([&] { open({file}, 9); }), HasSubstr("a.jsonl:2 needs the chat template"));
  settings.fields = {{"instruction", "prompt"}, {"output", "completion"}};
  EXPECT_EQ(stream_of(open({file}, 9)), ids_of({"a", "B", "s", "c", "D"}));
}

TEST_F(Corpora, AFieldThatNoRecordHasIsRefused) {
  settings.fields = {{"system", "sytem"}};
  EXPECT_THAT(rejection([&] { open({scratch.write("a.jsonl", completions({{"a", "B"}}))}); }),
              HasSubstr("data.fields names the field 'sytem', but no record has it"));
}

}  // namespace
}  // namespace switchyard::test::corpora
