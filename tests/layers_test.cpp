#include <fstream>

#include "tests/support.h"

namespace switchyard::test {
namespace {

TEST(Layers, EachFolderIncludesOnlyFromRowsBelowIt) {
  const std::map<std::string, int> rows = {
      {"base", 0},    {"nn", 1},   {"kernels", 1}, {"formats", 1},  {"hub", 1},     {"parallel", 2},
      {"compile", 2}, {"data", 2}, {"models", 3},  {"quantize", 4}, {"trainer", 5}, {"launch", 6}};
  constexpr std::string_view kInclude = "#include \"";
  int includes = 0;
  for (const auto& [folder, row] : rows) {
    for (const fs::path& path : fs::recursive_directory_iterator(folder)) {
      std::ifstream file(path);
      for (std::string line; std::getline(file, line);) {
        EXPECT_NE(line, "#include <torch/torch.h>") << path << ": it adds 20 s to the build";
        if (!line.starts_with(kInclude)) continue;
        const std::string other = line.substr(kInclude.size(), line.find('/') - kInclude.size());
        EXPECT_TRUE(other == folder || rows.at(other) < row) << path << ": " << line;
        ++includes;
      }
    }
  }
  EXPECT_GT(includes, 100);
}

}  // namespace
}  // namespace switchyard::test
