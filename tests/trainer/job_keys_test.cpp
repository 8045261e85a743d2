// A job's keys: advice on torchtitan's, and the pages of the manual that list them.
#include <ranges>
#include <regex>

#include "base/process.h"
#include "base/text.h"
#include "tests/compile/compare.h"
#include "tests/words.h"
#include "trainer/torchtitan_keys.h"

namespace switchyard::test {
namespace {

TEST(Job, KeepsItsOutputsInItsOwnFolder) {
  const Scratch scratch;
  for (const char* flag :
       {"--metrics.save_tb_folder=/tb", "--profiling.save_traces_folder=a/../.."})
    EXPECT_THAT(rejection([&] { tiny_job(scratch, {flag}); }), HasSubstr("must lie within"));
}

TEST(Job, MayNotHaveTooManyValuesOrKeys) {
  const Scratch scratch;
  const auto refusal = [&](const std::string& value) {
    return rejection([&] { trainer::read_job(scratch.write("a.yaml", "model: " + value), {}); });
  };
  EXPECT_THAT(refusal(fmt::format("{}", std::vector(500'000, 1))), HasSubstr("200000 values"));
  EXPECT_THAT(refusal(fmt::format("{{{}: 1}}", fmt::join(std::views::iota(0, 1001), ": 1, "))),
              HasSubstr("1000 keys"));
}

TEST(Torchtitan, ItsKeysAndFilesGetAdvice) {
  const Scratch scratch;
  const auto refusal = [&](const char* name, const char* text) {
    return rejection([&] { trainer::read_job(scratch.write(name, text), {}); });
  };
  EXPECT_THAT(refusal("a.yaml", "training:\n  dataset: c4"),
              AllOf(HasSubstr("a.yaml:2"), HasSubstr("data.train")));
  EXPECT_THAT(refusal("a.toml", "x = 1"), HasSubstr("is TOML"));
  EXPECT_THAT(refusal("b.yaml", "# Mine.\n[job]\ndump_folder = 'x'"), HasSubstr("is TOML"));
  EXPECT_THAT(rejection([&] { tiny_job(scratch, {"--checkpoint.no-enable"}); }),
              HasSubstr("`--checkpoint.enable false`"));
  const std::string page = read_text("docs/torchtitan.md");
  for (const auto& [keys, advice] : trainer::torchtitan_keys()) {
    for (const auto word : std::views::split(keys, ' ')) {
      const std::string key(word.begin(), word.end());
      EXPECT_THAT(rejection([&] { tiny_job(scratch, {"--" + key + "=1"}); }),
                  HasSubstr(std::string(advice)));
      EXPECT_THAT(page, HasSubstr("`" + key + "`"));
    }
  }
}

// From the text of --help.
std::string key_tables() {
  const std::string help = trainer::Job().options().help();
  const std::regex entry(R"(  --(\w+)\.(\w+)(?: ([^ \n]+))?(?:  \(default (.*)\))?\n +(.*)\n)");
  std::string text;
  std::string section;
  for (std::sregex_iterator at(help.begin(), help.end(), entry), end; at != end; ++at) {
    const std::smatch& match = *at;
    if (std::exchange(section, match.str(1)) != section)
      text += fmt::format("\n### {}\n\n| Key | Default | |\n|---|---|---|\n", section);
    const std::string choices = std::regex_replace(match.str(3), std::regex("\\|"), "`, `");
    text += fmt::format("| `{}` | {} | {}{} |\n", match.str(2),
                        match[4].matched ? "`" + match.str(4) + "`" : "",
                        choices.empty() ? "" : "`" + choices + "`. ", match.str(5));
  }
  return text;
}

TEST(Manual, ListsTheKeysAsTheyAreDeclared) {
  constexpr std::string_view kHeading = "## Keys\n";
  const std::string page = read_text("docs/configuration.md");
  const std::string wanted = page.substr(0, page.find(kHeading) + kHeading.size()) + key_tables();
  if (environment("SWITCHYARD_TEST_REWRITE")) write_file("docs/configuration.md", wanted);
  EXPECT_EQ(page, wanted) << "SWITCHYARD_TEST_REWRITE=1 updates the page";
  size_t keys = 0;
  for (const Json& section : trainer::Job().values()) keys += section.size();
  EXPECT_EQ(std::ranges::count(key_tables(), '\n'), keys + 5 * trainer::Job().values().size());
}

}  // namespace
}  // namespace switchyard::test
