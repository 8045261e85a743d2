#include "trainer/step_log.h"

#include <unistd.h>

#include <fstream>

namespace switchyard::trainer {

StepLog::StepLog(fs::path path)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae"), std::fclose) {
  check(file_ != nullptr);
}

void StepLog::append(const Json& row) {
  check(std::fputs((row.dump() + "\n").c_str(), file_.get()) >= 0 && std::fflush(file_.get()) == 0);
}

void StepLog::sync() { check(fsync(fileno(file_.get())) == 0); }

void StepLog::check(bool ok) const {
  if (!ok)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
}

void StepLog::keep_until(const fs::path& path, int64_t step) {
  if (!fs::exists(path)) return;
  constexpr std::string_view kKey = "\"step\":";
  std::ifstream lines(path, std::ios::binary);
  if (!lines)
    throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
  uintmax_t read = 0;
  uintmax_t kept = 0;
  for (std::string line; std::getline(lines, line);) {
    read += line.size() + 1;
    const size_t key = line.find(kKey);
    if (key == std::string::npos) continue;
    if (std::strtoll(&line[key + kKey.size()], nullptr, 10) > step) break;
    if (!lines.eof() || Json::accept(line)) kept = read;
  }
  const uintmax_t size = fs::file_size(path);
  if (kept < size) fs::resize_file(path, kept);
  if (kept > size) std::ofstream(path, std::ios::app) << '\n';  // An editor has dropped it.
}

}  // namespace switchyard::trainer
