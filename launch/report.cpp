#include "trainer/report.h"

#include "base/error.h"
#include "launch/commands.h"
#include "trainer/run.h"

namespace switchyard::launch {
namespace {

struct ReportFlags {
  std::optional<std::string> output;

  Options options() {
    Options options;
    options.add("output", output, "The page to write; if unset, report.html in the first folder.");
    return options;
  }
};

}  // namespace

void report(Arguments arguments, parallel::World& world) {
  trainer::run_alone(world, "report on fewer runs", [&] {
    ReportFlags flags;
    std::vector<fs::path> folders;
    for (const std::string& word : take_own_flags(arguments, flags.options())) {
      require(!word.starts_with("--"), "report has no option {}; it takes --output", word);
      folders.emplace_back(word);
    }
    require(!folders.empty(), "report needs a run: switchyard report RUN_FOLDER...");
    const std::string page = trainer::report_page(folders);
    const fs::path file = flags.output.value_or(folders[0] / "report.html");
    require(file.extension() == ".html" || file.extension() == ".htm",
            "--output must end in .html, so that it replaces nothing else; it is {}",
            file.string());
    const fs::path folder = fs::absolute(file).parent_path();
    require_writable_folder(folder, "--output");
    fs::create_directories(folder);
    write_file(file, page);
    fmt::print("{}\n", file.string());
  });
}

std::string report_options() { return ReportFlags().options().help(); }

}  // namespace switchyard::launch
