#pragma once

#include <optional>
#include <string>
#include <vector>

namespace switchyard {

// An environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

// The words as exec and spawn take them. It points into `command`.
std::vector<char*> argv_of(const std::vector<std::string>& command);

struct ProcessResult {
  int status = 0;      // The exit status; 128 + N after signal N; 127 if it could not start.
  std::string output;  // Standard output and standard error together.
};

// Runs a program, found on PATH, and waits for it. No shell reads the arguments.
ProcessResult run_process(const std::vector<std::string>& command);

// The usual soft limit is too low for the sockets of a few hundred ranks.
void allow_most_open_files();

int available_cores();  // Those that this process may run on.
double peak_rss_mb();

}  // namespace switchyard
