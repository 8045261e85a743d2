// Jobs that are killed, signalled or moved to other ranks, and then go on.
#include <ATen/Parallel.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <random>
#include <thread>

#include "base/log.h"
#include "base/stop_signals.h"
#include "kernels/peak_flops.h"
#include "tests/launch/jobs.h"
#include "tests/trainer/runs.h"
#include "trainer/checkpoint/checkpoint_directory.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using ::testing::Each;
using ::testing::Not;

void nap(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

class Recovery : public ::testing::Test {
 protected:
  Words flags(int64_t steps, const std::string& folder = "out") const {
    return {"--compile.enable=false",
            "--moe.load_balance_coeff=0.02",
            "--validation.steps=1",
            "--lr_scheduler.total_steps=100000",
            fmt::format("--training.steps={}", steps),
            "--job.dump_folder=" + (scratch / folder).string()};
  }
  Words train(int64_t steps, const std::string& folder = "out") const {
    return Words{program(), "train", job} + flags(steps, folder);
  }
  int64_t newest() const {
    const std::vector<int64_t> steps = trainer::CheckpointDirectory(scratch / "out").steps();
    return steps.empty() ? 0 : steps.back();
  }
  // Those of the saves that are under way, or that were cut short.
  Words partials() const {
    Words names = names_in(scratch / "out/checkpoint");
    std::erase_if(names, [](const std::string& name) { return !name.starts_with(".step-"); });
    return names;
  }

  Scratch scratch;
  std::string job = write_tiny_job(scratch);
};

// A copy of this process that runs a job. That saves loading LibTorch, but it is sound only if this
// one has never computed on several threads.
class Fork {
 public:
  Fork(const trainer::Job& job, const fs::path& log) : child_(fork()) {
    if (child_ != 0) return;
    dup2(open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600), STDERR_FILENO);
    alarm(90);
    try {
      trainer::run_job(job, world());
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
      _exit(1);
    }
    _exit(0);
  }

  void await(const std::function<bool()>& condition) const {
    for (siginfo_t end{}; end.si_pid == 0 && !condition(); nap(1e-4))
      waitid(P_PID, child_, &end, WEXITED | WNOHANG | WNOWAIT);
  }
  int end(int signal = 0) const {
    int state = 0;
    kill(child_, signal);
    waitpid(child_, &state, 0);
    return WIFEXITED(state) ? WEXITSTATUS(state) : 128 + WTERMSIG(state);
  }

 private:
  pid_t child_;
};

TEST_F(Recovery, FiftyKillsAtRandomMomentsLoseNothing) {
  if (!environment("SWITCHYARD_TEST_FORKS")) {
    const ProcessResult result =
        run_process(Words{"env", "SWITCHYARD_TEST_FORKS=1", "OMP_NUM_THREADS=1"} + this_test());
    EXPECT_EQ(result.status, 0);
    return fmt::print("{}", result.output);
  }
  at::set_num_threads(1);
  kernels::cpu_peak_flops(at::kFloat);  // No copy then has to measure it.
  const auto start = [&](int64_t steps, const char* folder, const Words& more) {
    const Words small{"--training.global_batch_size=2", "--validation.freq=3"};
    return Fork(trainer::read_job(job, flags(steps, folder) + small + more), scratch / "log");
  };
  std::mt19937 random(6);
  const auto nap_up_to = [&](double seconds) {
    nap(std::uniform_real_distribution(0., seconds)(random));
  };

  int in_saves = 0;
  double seconds_to_save = 0.1;    // From the start, as last measured.
  double seconds_of_save = 0.004;  // It follows the disk, so that most kills land before the end.
  for (int kills = 0; kills < 50; ++kills) {
    const int64_t before = newest();
    const Words left = partials();
    const auto is_saving = [&] { return !std::ranges::includes(left, partials()); };
    const log::Stopwatch watch;
    const Fork run = start(100'000, "out",
                           {"--checkpoint={interval: 1, keep_latest_k: 1}",
                            "--checkpoint.async_mode", kills % 2 == 0 ? "disabled" : "async"});
    if (kills % 5 == 4) {
      nap_up_to(1.2 * seconds_to_save);  // While it starts, loads or computes.
    } else {
      if (kills % 5 < 2) run.await([&] { return newest() > before; });
      run.await(is_saving);
      seconds_to_save = watch.seconds();
      nap_up_to(seconds_of_save);
    }
    ASSERT_EQ(run.end(SIGKILL), 128 + SIGKILL) << bytes_of(scratch / "log");
    ASSERT_THAT(bytes_of(scratch / "log"), Not(HasSubstr("damaged")));
    ASSERT_GE(newest(), before);
    in_saves += is_saving();
    if (kills % 5 != 4) seconds_of_save *= is_saving() ? 1.3 : 0.4;
  }
  fmt::print("{} kills were inside saves, and the run reached step {}\n", in_saves, newest());
  EXPECT_GE(in_saves, 15);
  EXPECT_GE(newest(), 20);

  const int64_t steps = newest() + 2;
  for (const char* folder : {"out", "whole"})
    ASSERT_EQ(start(steps, folder, {}).end(), 0) << bytes_of(scratch / "log");
  expect_the_same_run(scratch / "out", scratch / "whole");
  EXPECT_THAT(partials(), ElementsAre());
}

TEST_F(Recovery, ARunSavedOnFourRanksGoesOnWithTwoAndWithOne) {
  for (const auto& [ranks, steps] : {std::pair(4, 2), {2, 4}}) {
    Job run(Launcher::kLaunch, ranks,
            train(steps) + Words{"--parallelism.expert_parallel_degree=2"});
    ASSERT_THAT(run.wait(), Each(0)) << run.output();
  }
  for (const char* folder : {"out", "whole"})
    trainer::run_job(trainer::read_job(job, flags(6, folder)), world());
  expect_a_close_run(scratch / "out", scratch / "whole");
}

TEST_F(Recovery, LaunchRestartsFromTheLastCheckpointAndASignalToAnyoneSavesAndExitsWith75) {
  const auto stop = [&](Job& run, pid_t process, int signal) {
    kill(process, signal);
    EXPECT_THAT(run.wait(), Each(kSavedStatus)) << run.output();
    EXPECT_EQ(read_json_lines(scratch / "out/metrics.jsonl").back()["step"], newest());
    EXPECT_THAT(run.output(), AllOf(HasSubstr(fmt::format("saved step {} and stopped", newest())),
                                    HasSubstr(signal_name(signal))));
    EXPECT_TRUE(run.leaves_nothing());
  };
  Job launched(Launcher::kLaunch, 2,
               train(100'000) + Words{"--checkpoint={interval: 3, async_mode: async}"},
               {"--max-restarts=2"});
  ASSERT_TRUE(launched.prints(" 7/100000 "));
  kill(launched.rank(0), SIGKILL);
  ASSERT_TRUE(launched.prints("resuming from"));
  stop(launched, launched.command(0), SIGINT);
  EXPECT_EQ(occurrences(launched.output(), " 1/100000 "), 1);
  EXPECT_EQ(occurrences(launched.output(), "restarting"), 1);

  Job unwatched(Launcher::kSrun, 2, train(100'000));
  ASSERT_TRUE(unwatched.prints("resuming from"));
  stop(unwatched, unwatched.rank(1), SIGTERM);
  EXPECT_THAT(unwatched.output(), Not(HasSubstr("error")));
  if (has_mpi()) {
    Job over_mpi(Launcher::kMpirun, 2, train(100'000));
    ASSERT_TRUE(over_mpi.prints("resuming from"));
    stop(over_mpi, over_mpi.command(0), SIGUSR1);
  }

  const int64_t steps = newest() + 1;
  Job resumed(Launcher::kLaunch, 2, train(steps));
  Job whole(Launcher::kLaunch, 2, train(steps, "whole"));
  for (Job* run : {&resumed, &whole}) ASSERT_THAT(run->wait(), Each(0)) << run->output();
  expect_the_same_run(scratch / "out", scratch / "whole");
}

TEST_F(Recovery, LaunchSavesOnSighupAndSigusr2Too) {
  std::signal(SIGHUP, SIG_DFL);  // The tests may run under nohup.
  Job hung_up(Launcher::kLaunch, 1, train(100'000));
  Job warned(Launcher::kLaunch, 1, train(100'000, "other"));
  for (const auto& [run, signal] : {std::pair(&warned, SIGUSR2), {&hung_up, SIGHUP}}) {
    ASSERT_TRUE(run->prints(" 1/100000 "));
    kill(run->command(0), signal);
    EXPECT_THAT(run->wait(), Each(kSavedStatus)) << run->output();
  }
  EXPECT_EQ(read_json_lines(scratch / "out/metrics.jsonl").back()["step"], newest());
}

TEST_F(Recovery, ASignalSavesEvenIfTheLogsReaderHasGone) {
  const std::string pipe = scratch / "log";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const int reader = open(pipe.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  Job run;
  run.start(Words{"/bin/sh", "-c", R"(exec "$@" 2>"$0")", pipe, program(), "launch",
                  "--nproc-per-node=1", "train", job, "--metrics.log_freq=100000",
                  "--validation.freq=100000", "--checkpoint.interval=100000"} +
            flags(100'000));
  std::string said;
  ASSERT_TRUE(eventually([&] {
    for (char c = 0; read(reader, &c, 1) == 1;) said += c;
    return said.find(" 1/100000 ") != std::string::npos;
  })) << said;
  ::close(reader);
  kill(run.command(0), SIGINT);
  EXPECT_THAT(run.wait(), Each(kSavedStatus));
  EXPECT_GT(newest(), 0);
}

TEST_F(Recovery, ASecondSignalEndsARankAtOnceButAnEchoDoesNot) {
  Job run(Launcher::kSrun, 2, train(100'000));
  ASSERT_TRUE(run.prints(" 2/100000 "));
  kill(run.rank(1), SIGSTOP);  // So that the step cannot end.
  for (const int signal : {SIGINT, SIGUSR1}) kill(run.rank(0), signal);
  nap(1.5 * kSecondsOfOneSignal);
  kill(run.rank(0), SIGTERM);
  kill(run.rank(1), SIGCONT);
  EXPECT_EQ(run.wait()[0], 128 + SIGTERM) << run.output();
}

TEST_F(Recovery, ASignalWhileQuantizingExitsWith75) {
  Job run(Launcher::kLaunch, 2,
          train(1) + Words{"--quantize={enable: true, iters: 1000000, nsamples: 8}"});
  ASSERT_TRUE(run.prints("quantizing to"));
  kill(run.rank(1), SIGUSR1);
  EXPECT_THAT(run.wait(), Each(kSavedStatus)) << run.output();
  EXPECT_TRUE(fs::exists(scratch / "out/model/config.json"));
}

TEST_F(Recovery, RanksThatSeeDifferentFoldersAreRefusedUnlessTheyDoNotSave) {
  const auto start = [&](Job& ranks, const char* saving) {
    const std::string port = fmt::format("MASTER_PORT={}", free_port());
    for (const std::string rank : {"0", "1"}) {
      ranks.start(Words{"RANK=" + rank, "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", port} +
                  train(1, saving + rank) + Words{"--checkpoint.enable", saving});
    }
  };
  Job refused;
  Job accepted;
  start(refused, "true");
  start(accepted, "false");
  EXPECT_THAT(refused.wait(), Each(2));
  EXPECT_THAT(refused.output(), HasSubstr("a file system that all machines share"));
  EXPECT_THAT(accepted.wait(), Each(0)) << accepted.output();
}

TEST_F(Recovery, TheSlurmTemplateRequeuesAJobThatWasStoppedInTimeAndNoOther) {
  // An srun that ends as it is told, and two others that say what they are asked.
  for (const auto& [name, body] : {std::pair("srun", R"(for last; do :; done; eval "$last")"),
                                   {"scontrol", R"(echo "$@")"},
                                   {"scancel", R"(echo "$@")"}}) {
    fs::permissions(
        scratch.write(fmt::format("bin/{}", name), fmt::format("#!/bin/sh\n{}\n", body)),
        fs::perms::owner_all);
  }
  const auto submit = [&](const char* ending, const char* restarts = "") {
    const ProcessResult result = run_process(
        {"env", fmt::format("PATH={}:{}", (scratch / "bin").string(), *environment("PATH")),
         "SLURM_JOB_ID=12", fmt::format("SLURM_RESTART_COUNT={}", restarts), "bash",
         "launch/slurm.sbatch", ending});
    return fmt::format("{}{}", result.output, result.status);
  };
  EXPECT_EQ(submit("exit 75"), "requeue 12\n75");
  EXPECT_EQ(submit("exit 75", "19"), "requeue 12\n75");
  EXPECT_THAT(
      submit("exit 75", "20"),
      AllOf(HasSubstr("max_requeues=20"), Not(HasSubstr("requeue 12")), ::testing::EndsWith("75")));
  EXPECT_EQ(submit("exit 0"), "0");
  EXPECT_EQ(submit("exit 1"), "1");
  EXPECT_EQ(submit("kill -USR1 $PPID; sleep 0.2; exit 137"), "--signal=USR1 12\nrequeue 12\n137");
  EXPECT_EQ(submit("kill -TERM $PPID; sleep 0.2; exit 75"), "75") << "as after scancel";
}

}  // namespace
}  // namespace switchyard::test
