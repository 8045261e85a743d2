#include "launch/launcher/pmix_server.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>

#include "base/error.h"
#include "base/files.h"
#include "base/process.h"
#include "launch/launcher/pmix.h"
#include "parallel/backends/shared_memory.h"

namespace switchyard::launch {
namespace {

using namespace pmix;

void check(Status status, std::string_view action) {
  if (status == kSuccess || status == kDoneAlready) return;
  throw std::runtime_error(fmt::format("PMIx cannot {}: {}", action, PMIx_Error_string(status)));
}

// Keys and values as the library takes them. The keys are the standard's.
class Settings {
 public:
  Settings() = default;
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;
  ~Settings() {
    if (array_.items != nullptr) PMIx_Data_array_destruct(&array_);
    PMIx_Info_list_release(list_);
  }

  void add(const char* key, const void* value, Type type) {
    check(PMIx_Info_list_add(list_, key, value, type), "take a setting");
  }
  void add(const char* key, const std::string& value) { add(key, value.c_str(), kString); }
  void add(const char* key, uint16_t value) { add(key, &value, kUint16); }
  void add(const char* key, uint32_t value) { add(key, &value, kUint32); }

  const Array& finish() {
    check(PMIx_Info_list_convert(list_, &array_), "list its settings");
    return array_;
  }

 private:
  void* list_ = PMIx_Info_list_start();
  Array array_{};
};

// There is no other machine to wait for or to exchange data with.
Status fence(const Process*, size_t, const void*, size_t, char*, size_t, FenceDone done,
             void* context) {
  done(kSuccess, nullptr, 0, context, nullptr, nullptr);
  return kSuccess;
}

Variables admit(const Process& process) {
  check(PMIx_server_register_client(&process, geteuid(), getegid(), nullptr, nullptr, nullptr),
        "register a rank");
  char** entries = nullptr;
  check(PMIx_server_setup_fork(&process, &entries), "prepare a rank");
  Variables variables;
  for (char** entry = entries; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string text = *entry;
    variables[text.substr(0, text.find('='))] = text.substr(text.find('=') + 1);
    std::free(*entry);
  }
  std::free(static_cast<void*>(entries));
  return variables;
}

// A folder that is removed even if this process is killed.
class SessionFolder {
 public:
  explicit SessionFolder(const fs::path& parent);
  SessionFolder(const SessionFolder&) = delete;
  SessionFolder& operator=(const SessionFolder&) = delete;
  ~SessionFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  int lifeline_ = -1;
  pid_t janitor_ = 0;
};

SessionFolder::SessionFolder(const fs::path& parent) {
  std::string name = parent / "switchyard.XXXXXX";
  std::array<int, 2> ends{};
  if (mkdtemp(name.data()) == nullptr || pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot create " + name);
  }
  path_ = name;
  lifeline_ = ends[1];

  // The janitor reads until this process closes the pipe or dies. In a process group of its own,
  // it is spared what the terminal or a script sends to ours.
  const char* argv[] = {"sh", "-c", R"(read -r _; exec rm -rf -- "$0")", name.c_str(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  if (posix_spawn(&janitor_, "/bin/sh", &actions, &attributes, const_cast<char**>(argv), environ)) {
    janitor_ = 0;
  }
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[0]);
}

SessionFolder::~SessionFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  close(lifeline_);
  if (janitor_ == 0) return;
  kill(janitor_, SIGKILL);
  waitpid(janitor_, nullptr, 0);
}

class Server final : public PmixServer {
 public:
  explicit Server(const fs::path& parent);
  ~Server() override { PMIx_server_finalize(); }

  std::vector<Variables> add_job(int64_t size) override;

 private:
  SessionFolder folder_;
  int jobs_ = 0;
};

Server::Server(const fs::path& parent) : folder_(parent) {
  // Those of a launcher around this one would lead the ranks to its server.
  for (const auto& [name, value] : own_variables()) {
    if (name.starts_with("PMIX_") && !name.starts_with("PMIX_MCA_")) unsetenv(name.c_str());
  }
  setenv("PMIX_MCA_gds", "hash", 1);  // The others map files, and can fail to.
  static Callbacks callbacks{.fence = fence};
  Settings settings;
  settings.add("pmix.srvr.tmpdir", folder_.path());
  settings.add("pmix.sys.tmpdir", folder_.path());
  const Array& array = settings.finish();
  check(PMIx_server_init(&callbacks, array.items, array.size), "start its server");
}

std::vector<Variables> Server::add_job(int64_t size) {
  // Open MPI's shared memory is in files, which a rank that is killed leaves behind.
  const std::string name = fmt::format("switchyard-{}@{}", getpid(), ++jobs_);
  const fs::path folder = folder_.path() / std::to_string(jobs_);
  fs::remove_all(folder_.path() / std::to_string(jobs_ - 1));
  fs::create_directory(folder);

  std::vector<uint32_t> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  Settings job;
  for (const char* key : {"pmix.univ.size", "pmix.job.size", "pmix.max.size", "pmix.local.size"}) {
    job.add(key, static_cast<uint32_t>(size));
  }
  job.add("pmix.lpeers", fmt::format("{}", fmt::join(ranks, ",")));
  job.add("pmix.tmpdir", folder);
  job.add("pmix.nsdir", folder);
  for (const uint32_t rank : ranks) {
    Settings own;
    own.add("pmix.rank", &rank, kRank);
    own.add("pmix.lrank", static_cast<uint16_t>(rank));
    own.add("pmix.nrank", static_cast<uint16_t>(rank));
    job.add("pmix.pdata", &own.finish(), kArray);
  }
  const Array& array = job.finish();
  check(PMIx_server_register_nspace(name.c_str(), static_cast<int>(size), array.items, array.size,
                                    nullptr, nullptr),
        "register the job");

  std::vector<Variables> all;
  for (const uint32_t rank : ranks) {
    Process process{.rank = rank};
    name.copy(process.job, sizeof process.job - 1);
    Variables& variables = all.emplace_back(admit(process));
    variables["LOCAL_RANK"] = "";  // It would mean torchrun.
    variables["OMPI_COMM_WORLD_RANK"] = std::to_string(rank);
    variables["OMPI_COMM_WORLD_SIZE"] = variables["OMPI_COMM_WORLD_LOCAL_SIZE"] =
        std::to_string(size);
    variables["OMPI_MCA_btl_sm_backing_directory"] = folder;
    // Open MPI 4 has another name for that, and starts alone under a launcher that it does not
    // know.
    variables["OMPI_MCA_btl_vader_backing_directory"] = folder;
    variables["OMPI_MCA_schizo"] = "ompi";
    // Ranks of one machine need no RDMA, whose hooks take UCX 0.4 s to install.
    variables["UCX_MEM_EVENTS"] = environment("UCX_MEM_EVENTS").value_or("no");
    if (size > available_cores()) variables["OMPI_MCA_mpi_yield_when_idle"] = "1";
  }
  return all;
}

}  // namespace

std::unique_ptr<PmixServer> start_pmix_server(int64_t ranks) {
  const auto folder = parallel::shared_memory_folder(ranks);
  return folder ? std::make_unique<Server>(*folder) : nullptr;
}

}  // namespace switchyard::launch
