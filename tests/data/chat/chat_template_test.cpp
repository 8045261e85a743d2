// What becomes of each part of a conversation. tests/compare has the published templates.
#include "data/chat/chat_template.h"

#include <cstdlib>
#include <ctime>
#include <random>

#include "data/chat/chat_formats.h"
#include "tests/support.h"

namespace switchyard::test::chats {
namespace {

Json turn(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}
Json user(const std::string& content) { return turn("user", content); }
Json answer(const std::string& content, const Json& more = Json::object()) {
  Json message = turn("assistant", content);
  message.update(more);
  return message;
}
Json thought(const std::string& reasoning, const std::string& content) {
  return answer(content, {{"reasoning_content", reasoning}});
}
Json call(const Json& arguments) {
  const Json function = {{"name", "move"}, {"arguments", arguments}};
  return answer(
      "", {{"content", nullptr}, {"tool_calls", Json::array({Json{{"function", function}}})}});
}

// Each turn is <ROLE>, then `body`, then <|end|>.
std::string turns(const std::string& body, const std::string& cue = "") {
  return "{% for m in messages %}<{{ m.role[0] }}>" + body +
         "<|end|>{% endfor %}{% if add_generation_prompt %}<a>" + cue + "{% endif %}";
}

data::ChatTemplate format_of(const std::string& jinja) {
  return {jinja, {{"bos_token", "<bos>"}}, "t.jinja"};
}

// With [ and ] around the answers, and a line for each text.
std::string shown(const std::vector<data::RenderedChat>& chats) {
  std::vector<std::string> lines;
  for (auto [text, answers] : chats) {
    std::ranges::reverse(answers);
    for (const auto& [begin, end] : answers) text.insert(end, "]").insert(begin, "[");
    lines.push_back(text);
  }
  return fmt::to_string(fmt::join(lines, "\n"));
}

std::string shown(const std::string& jinja, const Json& messages, const Json& kwargs = nullptr) {
  return shown(format_of(jinja).render(messages, nullptr, 0, kwargs));
}

constexpr const char* kLastThought =
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}";

TEST(ChatTemplate, RefusesByNameWhatItWouldDropOrRepeat) {
  const std::string plain = turns("{{ m.content }}");
  const std::string first_argument = turns(
      "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
      "{{ c.function.arguments.values() | first }}{% endfor %}");
  const std::tuple<std::string, Json, const char*> cases[] = {
      {plain, thought("a", "a"), "leaves out the reasoning_content of message 2"},
      {plain, answer("a", {{"thinking", "b"}}), "leaves out the thinking of message 2"},
      {plain, answer("a", {{"thinking", "b"}, {"reasoning_content", ""}}), "at \"b\""},
      {plain, call({{"to", 7}}), "leaves out the tool_calls of message 2"},
      {first_argument, call({{"from", 7}, {"to", 7}}), "at \"a number\""},
      {turns("{{ m.content if m.role != 'tool' }}"), turn("tool", "a"), "whose role is \"tool\""},
      {turns("{{ m.content if m.role != 'system' }}"), turn("system", "a"), "is \"system\""},
      {turns("{{ m.content[:16] }}"), answer("0123456789abcdefgh"), "at \"gh\""},
      {turns("{{ m.content }}{{ m.content if m.name }}"), answer("a", {{"name", "n"}}), "repeats"}};
  for (const auto& [jinja, message, cause] : cases) {
    EXPECT_THAT(rejection([&] { shown(jinja, {user("a"), message}); }),
                AllOf(HasSubstr("t.jinja"), HasSubstr(cause)));
  }
  EXPECT_THAT(rejection([&] {
                format_of(plain).render({user("a"), answer("b")},
                                        Json::parse(R"([{"name": "a"}])"));
              }),
              HasSubstr("leaves out the tools"));
}

TEST(ChatTemplate, MayTrimEscapeAndConsumeItsOwnSwitches) {
  EXPECT_EQ(
      shown(turns("{{ m.content.replace('/no_think', '').replace('&', '&amp;') | trim | tojson }}"),
            {user(" a\n\"b\" & /no_think"), answer("é")}),
      R"(<u>"a\n\"b\" &amp;"<|end|><a>["é"<|end|>])");
}

TEST(ChatTemplate, ReasoningThatOnlyTheLastAnswerKeepsGetsATextOfItsOwn) {
  const data::ChatTemplate format = format_of(turns(kLastThought));
  const Json messages = {user("1"),   thought("x", "2"), user("3"),
                         answer("4"), user("5"),         thought("y", "6")};
  const std::string last =
      "<u>1<|end|><a>2<|end|><u>3<|end|><a>[4<|end|>]<u>5<|end|><a>[<think>y</think>6<|end|>]";
  EXPECT_EQ(shown(format.render(messages)), "<u>1<|end|><a>[<think>x</think>2<|end|>]\n" + last);
  EXPECT_EQ(shown(format.render(messages, nullptr, 2)), last);
}

TEST(ChatTemplate, ReasoningThatNoAnswerKeepsFollowsThePrompt) {
  const std::string strips = "{{ m.content.split('</think>')[-1] }}";
  const Json messages = {user("1"), answer("<think>\nx</think>2")};
  EXPECT_EQ(shown(turns(strips), messages), "<u>1<|end|><a>[<think>\nx</think>2<|end|>]");
  EXPECT_EQ(shown(turns(strips, "<think>\n"), messages),
            "<u>1<|end|><a><think>\n[x</think>2<|end|>]");
  const Json reasoned = {user("1"), thought("x", "2")};
  EXPECT_EQ(shown(turns(strips), reasoned), "<u>1<|end|><a>[<think>\nx\n</think>\n\n2<|end|>]");
  EXPECT_EQ(
      shown(turns("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"), reasoned),
      "<u>1<|end|><a>[<think>x</think>2<|end|>]");
  EXPECT_THAT(rejection([&] { shown(turns(strips, "</think>"), messages); }),
              HasSubstr("turns thinking off"));
}

TEST(ChatTemplate, EveryWordOfEveryAnswerIsScoredOnce) {
  const std::string jinjas[] = {
      turns(kLastThought), turns("{{ m.content.split('</think>')[-1] }}"),
      data::built_in_template("chatml", "").value_or(data::BuiltInTemplate()).jinja};
  std::mt19937 random(3);
  for (int round = 0; round < 60; ++round) {
    Json messages;
    std::string expected;
    for (int count = 1 + static_cast<int>(random() % 4); count > 0; --count) {
      const std::string reasoning = random() % 2 == 0 ? "" : std::to_string(random());
      const std::string content = std::to_string(random());
      const int weight = random() % 4 != 0;
      messages.push_back(user(std::to_string(random())));
      messages.push_back(answer(content, {{"reasoning", reasoning}, {"weight", weight}}));
      if (weight == 1) expected += reasoning + content;
    }
    std::string scored;
    for (const auto& [text, answers] : format_of(jinjas[round % 3]).render(messages)) {
      for (const auto& [begin, end] : answers) {
        EXPECT_THAT(text.substr(0, end), ::testing::EndsWith("end|>"));
        scored += text.substr(begin, end - begin);
      }
    }
    std::erase_if(scored, [](char letter) { return letter < '0' || letter > '9'; });
    EXPECT_EQ(scored, expected) << messages;
  }
}

TEST(ChatTemplate, InstructionsReachATemplateThatWouldSkipThem) {
  EXPECT_EQ(shown(turns("{{ m.content if m.role != 'developer' }}"),
                  {turn("developer", "S"), user("1"), answer("2")}),
            "<s>S<|end|><u>1<|end|><a>[2<|end|>]");
  const std::string in_last_question =
      "{% for m in messages if m.role != 'system' %}"
      "{{ messages[0].content + '\\n\\n' if loop.last and m.role == 'user' and messages[0].role == "
      "'system' }}"
      "{{ m.content }}{{ '?' if m.role == 'user' else '.' }}{% endfor %}";
  EXPECT_EQ(shown(in_last_question,
                  {turn("system", "S"), user("1"), answer("2"), user("3"), answer("4")}),
            "S\n\n1?[2.]\n1?2.S\n\n3?[4.]");
}

TEST(ChatTemplate, ArgumentsAreEncodedOnceWhicheverFormTheTemplateTakes) {
  for (const std::string arguments :
       {"c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"}) {
    const std::string jinja =
        turns("{{ '' + m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ " +
              arguments + " }}{% endfor %}");
    const char* text = R"({"to": "é\n", "a": 2.0})";
    for (const Json& given : {Json(text), Json::parse(text)}) {
      EXPECT_EQ(shown(jinja, {user("1"), call(given)}),
                fmt::format("<u>1<|end|><a>[move{}<|end|>]", text))
          << arguments;
    }
  }
}

TEST(ChatTemplate, APreambleBeforeAnOpeningAnswerIsNotScored) {
  EXPECT_EQ(shown("{% for m in messages %}{{ '<s>Be kind.<|end|>' if loop.first }}"
                  "<{{ m.role[0] }}>{{ m.content }}<|end|>{% endfor %}",
                  {answer("1"), user("2"), answer("3")}),
            "<s>Be kind.<|end|><a>[1<|end|>]<u>2<|end|><a>[3<|end|>]");
}

TEST(ChatTemplate, AMarkerThatARecordSpellsIsNotDoubled) {
  EXPECT_EQ(
      shown("{{ bos_token }}" + turns("{{ m.content }}"), {user("<bos>1"), answer("2<|end|>\n")}),
      "<bos><u>1<|end|><a>[2<|end|>]");
}

TEST(ChatTemplate, SettingsReachItAndWhatTheyPutInThePromptIsNotScored) {
  const std::string skip = "{{ '<quick>' if quick }}";
  EXPECT_EQ(shown(turns("{{ '<quick>' if quick and m.role != 'user' }}{{ m.content }}", skip),
                  {user("1"), answer("2")}, {{"quick", true}}),
            "<u>1<|end|><a><quick>[2<|end|>]");
}

TEST(ChatTemplate, AnswersAreFoundHoweverTheTemplateReachesThem) {
  const Json messages = {user("1"), answer("2"), user("3"), answer("4")};
  const std::string cue = "{{ '<a>' if add_generation_prompt }}";
  const std::string jinjas[] = {
      // The last answer comes after the loop.
      "{% set last = messages[-1].role == 'assistant' %}{% for m in (messages[:-1] if last else "
      "messages) %}"
      "<{{ m.role[0] }}>{{ m.content }}<|end|>{% endfor %}{{ '<a>' + messages[-1].content + "
      "'<|end|>' if last }}" +
          cue,
      // The loop is over copies, and the text is written at once.
      "{% set n = namespace(text='') %}{% for m in messages %}{% set c = dict(m) %}"
      "{% set n.text = n.text + '<{}>{}<|end|>'.format(c.role[0], c.content) %}{% endfor %}{{ "
      "n.text }}" +
          cue,
      turns("{{ m.content[0].text }}"), "{{ tools | length or '' }}" + turns("{{ m.content }}")};
  for (const std::string& jinja : jinjas)
    EXPECT_EQ(shown(jinja, messages), "<u>1<|end|><a>[2<|end|>]<u>3<|end|><a>[4<|end|>]") << jinja;
}

TEST(ChatTemplate, AnAnswerWithoutAnEndMarkerEndsWithTheNextTurnsToken) {
  const data::ChatTemplate format = format_of(
      "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.tool_calls[0].function | tojson "
      "if m.tool_calls }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}");
  EXPECT_EQ(shown(format.render({user("1"), answer("2"), user("3"), answer("4")})),
            "<|user|>1<|assistant|>[2<|user|>]3<|assistant|>[4<|user|>]");
  EXPECT_THAT(shown(format.render({user("1"), call(Json::object())})), HasSubstr("}<|tool|>]"));
  EXPECT_THAT(format.stop_markers(), ElementsAre("<|user|>", "<|tool|>"));
}

TEST(ChatTemplate, AMarkerThatAlsoEndsReasoningIsNoPlaceToStop) {
  const std::string end = "{{ m.content }}{{ '<last>' if loop.last else '<end>' }}{% endfor %}";
  const std::string loop = "{% for m in messages %}";
  EXPECT_THAT(format_of(loop + end).stop_markers(), ElementsAre("<last>", "<end>"));
  EXPECT_THAT(format_of(loop + "{{ m.thinking + '<end>' if m.thinking }}" + end).stop_markers(),
              ElementsAre("<last>"));
}

TEST(ChatTemplate, ToolsChooseTheTemplateForThem) {
  const std::string plain = turns("{{ m.content }}");
  const Json messages = {user("1"), answer("2")};
  const Json tools = Json::parse(R"([{"name": "move"}])");
  const data::ChatTemplate both(plain, nlohmann::json::object(), "t",
                                "{% for t in tools %}{{ t.name }}{% endfor %}" + plain);
  EXPECT_EQ(shown(both.render(messages, tools)),
            "move" + shown(both.render(messages, Json::array())));
  const data::ChatTemplate broken(plain, nlohmann::json::object(), "t", "{% if %}");
  EXPECT_EQ(shown(broken.render(messages)), shown(plain, messages));
  EXPECT_THAT(rejection([&] { broken.render(messages, tools); }), HasSubstr("tool_use"));
}

TEST(ChatTemplate, TrainingDataHasAFixedDateAndAPromptHasTodays) {
  const Json messages = {user("1"), answer("a2"), user("3"), answer("4")};
  const auto format = [](const std::string& head) {
    return data::ChatTemplate(head + "{% for m in messages %}{{ m.content }}.{% endfor %}",
                              nlohmann::json::object(), "t");
  };
  const char* dated = "{{ strftime_now('%F') }} ";
  unsetenv("SOURCE_DATE_EPOCH");
  const data::ChatTemplate usual = format(dated);
  const uint64_t undated = format("").fingerprint();
  EXPECT_EQ(usual.render(messages)[0].text, "2025-01-01 1.a2.3.4.");
  const std::time_t before = std::time(nullptr);
  EXPECT_GE(std::stoll(format("{{ strftime_now('%s') }} ").prompt(messages)), before);

  setenv("SOURCE_DATE_EPOCH", "86400", 1);
  EXPECT_EQ(format(dated).render(messages)[0].text, "1970-01-02 1.a2.3.4.");
  EXPECT_NE(format(dated).fingerprint(), usual.fingerprint());
  EXPECT_EQ(format("").fingerprint(), undated);
  setenv("SOURCE_DATE_EPOCH", "2025-01-01", 1);
  EXPECT_THAT(rejection([&] { format(dated); }), HasSubstr("SOURCE_DATE_EPOCH must be"));
  unsetenv("SOURCE_DATE_EPOCH");
}

TEST(ChatTemplate, RefusesByNameWhatItCannotHonourAndAlwaysEnds) {
  const std::pair<std::string, const char*> cases[] = {
      {"\n{% include 'other' %}", "line 2: the tag include"},
      {"\n\n{{ messages | wordwrap }}", "line 3: the filter wordwrap"},
      {"{{ 'a'.zfill(3) }}", "the method zfill"},
      {"{{ lipsum() }}", "the function lipsum"},
      {"{{ bos_token + 'a' }}", "the undefined name bos_token"},
      {"{% if true %}", "expected endif"},
      {"{{ messages[-1].content }}", "leaves out the content of message 1"},
      {"{{ raise_exception('No.') }}", "the template objects: No."},
      {"{% for i in range(10000) %}{% for j in range(10000) %}{% endfor %}{% endfor %}",
       "too many steps"},
      {"{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor "
       "%}",
       "too much text"},
      {"{% set n = namespace(s=1) %}{% for i in range(99) %}{% set n.s = [n.s] %}{% endfor %}",
       "nested more than"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"},
      {"{{" + std::string(100'000, '(') + "}}", "nested more than"}};
  for (const auto& [jinja, message] : cases) {
    EXPECT_THAT(rejection([&] { data::ChatTemplate(jinja, nlohmann::json::object(), "t.jinja"); }),
                AllOf(HasSubstr("t.jinja"), HasSubstr(message)));
  }
}

}  // namespace
}  // namespace switchyard::test::chats
