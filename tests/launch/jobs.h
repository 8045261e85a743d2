// Jobs that run in the background, under each launcher, for a test to watch and to disturb.
#pragma once

#include <fmt/ranges.h>

#include "base/process.h"
#include "tests/support.h"
#include "tests/words.h"

namespace switchyard::test {

std::string program();  // `switchyard`, beside the tests' own program.
std::string own_program();
Words this_test();  // The command that runs the current test alone.
bool has_mpi();
inline constexpr const char* kNoMpi = "this build has no MPI";
Words mpirun();
int free_port();

// Polls, for long enough that only a hang makes it false.
bool eventually(const std::function<bool()>& condition);

enum class Launcher : uint8_t {
  kLaunch,    // switchyard launch, over MPI if the build has it.
  kTwoNodes,  // Two of them on this machine, over Gloo.
  kMpirun,
  kSrun,  // Only its variables, without PMIx: nothing watches over the ranks.
};

// Some commands and all that they start. What is left of them is killed with this object.
class Job {
 public:
  Job() = default;
  // `command` is a program and its arguments. `flags` are for `switchyard launch`.
  Job(Launcher launcher, int ranks, const Words& command, const Words& flags = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  void start(const Words& command);

  pid_t command(size_t index) const { return commands_.at(index); }
  pid_t rank(int number) const;
  std::vector<pid_t> processes() const;

  std::string output(size_t index) const;
  std::string output() const;  // Of all commands.
  // Waits until the output has `text` that many times.
  ::testing::AssertionResult prints(const std::string& text, int times = 1) const;
  // Waits for the commands, and returns their statuses: -1 for one that hangs.
  std::vector<int> wait();
  ::testing::AssertionResult leaves_nothing() const;

 private:
  Scratch logs_;
  std::string mark_ = "SWITCHYARD_TEST_JOB=" + (logs_ / "").string();
  std::vector<pid_t> commands_;
  std::vector<int> statuses_;
};

int occurrences(std::string_view text, std::string_view part);

}  // namespace switchyard::test
