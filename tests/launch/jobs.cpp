#include "tests/launch/jobs.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>

#include <fstream>
#include <random>
#include <thread>

#include "base/log.h"

namespace switchyard::test {
namespace {

std::string contents(const fs::path& path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

bool has_variable(pid_t process, const std::string& entry) {
  const std::string entries = '\0' + contents(fmt::format("/proc/{}/environ", process));
  return entries.find('\0' + entry + '\0') != std::string::npos;
}

}  // namespace

std::string own_program() { return fs::read_symlink("/proc/self/exe"); }
std::string program() { return fs::path(own_program()).replace_filename("switchyard"); }

Words this_test() {
  const auto* test = ::testing::UnitTest::GetInstance()->current_test_info();
  return {own_program(),
          fmt::format("--gtest_filter={}.{}", test->test_suite_name(), test->name())};
}

bool has_mpi() { return !std::string_view(SWITCHYARD_MPIRUN).empty(); }

Words mpirun() {
  return {SWITCHYARD_MPIRUN, "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"};
}

// From below the ports that Linux hands out, so that no connection takes it meanwhile.
int free_port() {
  for (std::random_device source;;) {
    const auto port = static_cast<uint16_t>(10000 + source() % 10000);
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    const bool free = bind(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
    ::close(probe);
    if (free) return port;
  }
}

bool eventually(const std::function<bool()>& condition) {
  for (const log::Stopwatch watch; !condition();) {
    if (watch.seconds() > 90) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

Job::Job(Launcher launcher, int ranks, const Words& command, const Words& flags) {
  const auto launch = [&](int per_node, const Words& more) {
    start(Words{command[0], "launch", fmt::format("--nproc-per-node={}", per_node)} + more + flags +
          Words(command.begin() + 1, command.end()));
  };
  const std::string port = std::to_string(free_port());
  switch (launcher) {
    case Launcher::kLaunch:
      launch(ranks, {});
      break;
    case Launcher::kTwoNodes:
      for (const char* node : {"0", "1"}) {
        launch(ranks / 2, {"--nnodes", "2", "--node-rank", node, "--master-port", port});
      }
      break;
    case Launcher::kMpirun:
      start(mpirun() + Words{"-n", std::to_string(ranks)} + command);
      break;
    case Launcher::kSrun:
      for (int rank = 0; rank < ranks; ++rank) {
        start(Words{fmt::format("SLURM_PROCID={}", rank),
                    fmt::format("SLURM_STEP_NUM_TASKS={}", ranks), "SLURM_STEP_NUM_NODES=1",
                    "MASTER_PORT=" + port} +
              command);
      }
  }
}

Job::~Job() {
  for (const pid_t process : processes()) {
    // A launcher's shell removes its shared memory, and then ends by itself.
    const std::string name = contents(fmt::format("/proc/{}/comm", process));
    if (name != "sh\n" && name != "rm\n") kill(process, SIGKILL);
  }
  wait();
}

void Job::start(const Words& command) {
  const Words words = Words{"env", "-u", "OMP_NUM_THREADS", mark_} + command;
  const std::vector<char*> argv = argv_of(words);
  const fs::path log = logs_ / std::to_string(commands_.size());
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  TORCH_CHECK(error == 0, "cannot start env");
  commands_.push_back(child);
  statuses_.push_back(-1);
}

std::vector<pid_t> Job::processes() const {
  std::vector<pid_t> found;
  for (const fs::path& entry : fs::directory_iterator("/proc")) {
    const auto process = static_cast<pid_t>(std::strtol(entry.filename().c_str(), nullptr, 10));
    if (process > 0 && has_variable(process, mark_)) found.push_back(process);
  }
  return found;
}

pid_t Job::rank(int number) const {
  for (const pid_t process : processes()) {
    for (const char* name : {"RANK", "PMIX_RANK", "SLURM_PROCID"}) {
      if (has_variable(process, fmt::format("{}={}", name, number))) return process;
    }
  }
  throw std::runtime_error(fmt::format("rank {} is not running:\n{}", number, output()));
}

std::string Job::output(size_t index) const { return contents(logs_ / std::to_string(index)); }

std::string Job::output() const {
  std::string all;
  for (size_t index = 0; index < commands_.size(); ++index) all += output(index);
  return all;
}

::testing::AssertionResult Job::prints(const std::string& text, int times) const {
  return ::testing::AssertionResult(
             eventually([&] { return occurrences(output(), text) >= times; }))
         << output();
}

std::vector<int> Job::wait() {
  eventually([&] {
    for (size_t i = 0; i < commands_.size(); ++i) {
      int state = 0;
      if (statuses_[i] >= 0 || waitpid(commands_[i], &state, WNOHANG) <= 0) continue;
      statuses_[i] = WIFEXITED(state) ? WEXITSTATUS(state) : 128 + WTERMSIG(state);
    }
    return std::ranges::count(statuses_, -1) == 0;
  });
  return statuses_;
}

::testing::AssertionResult Job::leaves_nothing() const {
  const bool gone = eventually([&] { return processes().empty(); });
  return ::testing::AssertionResult(gone) << fmt::format("left: {}", processes());
}

}  // namespace switchyard::test
