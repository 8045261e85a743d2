// Starting, joining, stopping and restarting a job, under each launcher.
#include <sys/wait.h>

#include <csignal>

#include "base/log.h"
#include "parallel/bootstrap/placement.h"
#include "parallel/bootstrap/tcp_store.h"
#include "tests/launch/jobs.h"
#include "tests/launch/launchers.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::Not;

// Far more than it takes, and far less than any limit that would end the job by other means.
constexpr double kPromptly = 20;

TEST_F(Launchers, EveryGroupOperationWorksOverGloo) {
  Job ranks(Launcher::kSrun, 4, {own_program(), "--gtest_filter=Ranks.Groups*:Ranks.World*"});
  EXPECT_THAT(ranks.wait(), Each(0)) << ranks.output();
  EXPECT_EQ(occurrences(ranks.output(), "OK ] Ranks.GroupsSum"), 4);
}

// Gloo works in the background, so tokens travel in chunks and gradients while others are computed.
TEST_F(Launchers, LayoutsMatchOneProcessOverGloo) {
  for (const char* tests :
       {"Layouts.Tied*", "Layouts.Pipelines*:Layouts.ACapacity*", "Ranks.ARankThat*"}) {
    Job ranks(Launcher::kSrun, 4, {own_program(), fmt::format("--gtest_filter={}", tests)});
    EXPECT_THAT(ranks.wait(), Each(0)) << ranks.output();
    EXPECT_GE(occurrences(ranks.output(), "  OK ] "), 4);
  }
}

TEST_F(Launchers, MpiAndGlooGiveTheSameLossesDivideTheCoresAndEndQuietly) {
  for (const auto& [launcher, folder] :
       {std::pair(Launcher::kLaunch, "mpi"), {Launcher::kSrun, "gloo"}}) {
    Job run(launcher, 2, train(folder));
    ASSERT_THAT(run.wait(), Each(0)) << run.output();
    EXPECT_THAT(run.output(), HasSubstr(fmt::format("threads per rank: {} ",
                                                    std::max(1, available_cores() / 2))));
    EXPECT_THAT(run.output(), ::testing::EndsWith((scratch / folder / "model\n").string()));
    EXPECT_TRUE(run.leaves_nothing());
  }
  expect_the_same_losses("mpi", "gloo");
}

TEST_F(Launchers, TwoJobsShareAMachine) {
  const Job first(Launcher::kLaunch, 2, train_for_long());
  Job second(Launcher::kLaunch, 2, train("second"));
  EXPECT_THAT(second.wait(), Each(0)) << second.output();
  EXPECT_TRUE(first.prints(kFirstStep));
}

TEST_F(Launchers, ABuildWithoutMpiRefusesMpirun) {
  if (has_mpi()) GTEST_SKIP() << "this build has MPI";
  const ProcessResult result =
      run_process(Words{"env", "OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=0"} + train());
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.output, ::testing::StartsWith("error: this build has no MPI"));
}

TEST_F(Launchers, ADeathEndsTheJobAndEveryNodeNamesTheRank) {
  struct Case {
    Launcher launcher;
    int ranks;
    int victim;
    const char* message;
  };
  for (const auto& [launcher, ranks, victim, message] :
       {Case{Launcher::kLaunch, 2, 1, "error: rank 1 was killed by SIGKILL"},
        {Launcher::kMpirun, 2, 1, "rank 1 with PID"},
        {Launcher::kSrun, 2, 0, "error: rank 0 died"},
        {Launcher::kTwoNodes, 4, 3, "error: rank 3 on node 1 was killed by SIGKILL"}}) {
    if (launcher == Launcher::kMpirun && !has_mpi()) continue;
    SCOPED_TRACE(message);
    Job run(launcher, ranks, train_for_long());
    ASSERT_TRUE(run.prints(kFirstStep));
    kill(run.rank(victim), SIGKILL);
    const log::Stopwatch watch;
    EXPECT_THAT(run.wait(), Each(::testing::Gt(0)));
    EXPECT_LT(watch.seconds(), kPromptly);
    EXPECT_EQ(occurrences(run.output(), message), launcher == Launcher::kTwoNodes ? 2 : 1)
        << run.output();
    EXPECT_THAT(run.output(), Not(ContainsRegex(fmt::format("rank [^{}]", victim))));
    EXPECT_TRUE(run.leaves_nothing());
  }
}

TEST_F(Launchers, ASuspendedRankEndsTheJobAfterTheTimeoutAndIsNamed) {
  // Under srun rank 0 serves the store; on two nodes, rank 1 is alone on its node.
  for (const auto& [launcher, victim] :
       {std::pair(Launcher::kLaunch, 1), {Launcher::kSrun, 0}, {Launcher::kTwoNodes, 1}}) {
    Job run(launcher, 2, train_for_long() + Words{"--comm.train_timeout_seconds=1.5"});
    ASSERT_TRUE(run.prints(" 3/100000 "));
    kill(run.rank(victim), SIGSTOP);
    const log::Stopwatch watch;
    EXPECT_THAT(run.wait(), Each(::testing::Gt(0)));
    EXPECT_THAT(watch.seconds(), AllOf(::testing::Gt(1.5), ::testing::Lt(kPromptly)));
    EXPECT_THAT(run.output(),
                ContainsRegex(fmt::format("error: rank {} stalled .* 1.5 s in [a-z-]+;", victim)));
    if (launcher == Launcher::kTwoNodes) {
      EXPECT_THAT(run.output(1), HasSubstr("rank 1 stalled"));
    }
    EXPECT_TRUE(run.leaves_nothing());
  }
}

TEST_F(Launchers, ASignalStopsEveryNodeEvenASuspendedRankAndIsNotRestarted) {
  Job run(Launcher::kTwoNodes, 2, train_for_long() + Words{"--checkpoint.enable"},
          {"--max-restarts=1"});
  ASSERT_TRUE(run.prints(kFirstStep));
  kill(run.rank(1), SIGSTOP);
  kill(run.command(1), SIGTERM);
  EXPECT_THAT(run.wait(), Each(75)) << run.output();
  EXPECT_THAT(run.output(0), HasSubstr("stopping the job on SIGTERM to node 1\n"));
  EXPECT_THAT(run.output(1), HasSubstr("stopping the job on SIGTERM\n"));
  EXPECT_THAT(run.output(), Not(HasSubstr("restarting")));
  EXPECT_TRUE(run.leaves_nothing());
}

TEST_F(Launchers, ASignalThatReachesARankOnlyAfterItHasSavedDoesNotKillIt) {
  if (const auto job = environment("SWITCHYARD_TEST_JOB_FILE")) {
    const Words flags{"--training.steps=100000", "--compile.enable=false"};
    const trainer::Inputs inputs(trainer::read_job(*job, flags), 2, 2, at::kCPU);
    EXPECT_THROW(trainer::run_job(inputs, world()), JobError);
    if (world().rank() == 0) std::raise(SIGTERM);
    return;
  }
  Job run(Launcher::kSrun, 2,
          Words{"SWITCHYARD_TEST_JOB_FILE=" + write_tiny_job(scratch).string()} + this_test());
  ASSERT_TRUE(run.prints(kFirstStep));
  kill(run.rank(1), SIGTERM);
  EXPECT_THAT(run.wait(), Each(0)) << run.output();
}

TEST_F(Launchers, AKilledLauncherLeavesNoProcessAndNoSharedMemory) {
  if (!has_mpi()) GTEST_SKIP() << kNoMpi;
  Job run(Launcher::kLaunch, 2, train_for_long());
  ASSERT_TRUE(run.prints(kFirstStep));
  const std::string maps = run_process({"cat", fmt::format("/proc/{}/maps", run.rank(0))}).output;
  const size_t end = maps.find("/sm_segment");
  ASSERT_NE(end, std::string::npos);
  const size_t start = maps.rfind(" /", end) + 1;
  const fs::path memory = maps.substr(start, end - start);
  ASSERT_TRUE(fs::exists(memory));

  kill(run.rank(1), SIGSTOP);
  kill(run.command(0), SIGKILL);
  EXPECT_TRUE(run.leaves_nothing());
  EXPECT_FALSE(fs::exists(memory));
}

TEST_F(Launchers, ANodeEndsWhenAnothersLauncherIsKilled) {
  Job run(Launcher::kTwoNodes, 2, train_for_long(), {"--max-restarts=1"});
  ASSERT_TRUE(run.prints(kFirstStep));
  kill(run.command(0), SIGKILL);
  EXPECT_THAT(run.wait(), ElementsAre(128 + SIGKILL, 1));
  EXPECT_THAT(run.output(1), AllOf(HasSubstr("rank 0 died"), HasSubstr("launcher has gone")));
  EXPECT_TRUE(run.leaves_nothing());
}

TEST_F(Launchers, AFailedJobStartsAgainAsOftenAsAllowed) {
  for (const Launcher launcher : {Launcher::kLaunch, Launcher::kTwoNodes}) {
    Job run(launcher, 2, train_for_long(), {"--max-restarts=1"});
    for (const int attempt : {1, 2}) {
      ASSERT_TRUE(run.prints(kFirstStep, attempt));
      kill(run.rank(attempt % 2), SIGKILL);
    }
    const std::vector<int> statuses = run.wait();
    EXPECT_THAT(statuses, Each(::testing::Gt(0)));
    EXPECT_EQ(occurrences(run.output(), "restarting the job (1 of 1)"), statuses.size());
    EXPECT_EQ(occurrences(run.output(), kFirstStep), 2);
    EXPECT_TRUE(run.leaves_nothing());
  }
}

TEST_F(Launchers, BadInputIsOneLinePerLauncherAndIsNotRestarted) {
  for (const Launcher launcher : {Launcher::kLaunch, Launcher::kTwoNodes, Launcher::kSrun}) {
    Job run(launcher, 2, train() + Words{"--optimizer.lr=fast"}, {"--max-restarts=3"});
    EXPECT_THAT(run.wait(), Each(2));
    const int lines = launcher == Launcher::kTwoNodes ? 2 : 1;
    EXPECT_EQ(occurrences(run.output(), "optimizer.lr must be"), lines);
    EXPECT_EQ(occurrences(run.output(), "\n"), lines) << run.output();
  }
}

TEST_F(Launchers, NodesThatDisagreeAreAllRefused) {
  const auto refused = [](const std::vector<Words>& commands, const std::string& message) {
    Job nodes;
    for (const Words& command : commands) nodes.start(command);
    EXPECT_THAT(nodes.wait(), Each(2)) << nodes.output();
    for (size_t i = 0; i < commands.size(); ++i) EXPECT_THAT(nodes.output(i), HasSubstr(message));
  };
  refused({node(0), node(1, {"--nnodes=3"})}, "has --nnodes");
  refused({node(0), node(1, {"--nproc-per-node=2"})}, "has --nproc-per-node");
  const Words three{"--nnodes=3"};
  refused({node(0, three), node(1, three), node(1, three)}, "two nodes have --node-rank 1");
  const auto occupant = parallel::Store::serve("localhost", port, "");
  refused({node(0)}, fmt::format("cannot listen on port {}: Address already in use", port));
}

TEST_F(Launchers, ANodeThatIsEarlyForTheNextJobOnAPortWaitsForIt) {
  const Words flags{"--master-addr=127.0.1.1"};
  Job first;
  for (const int rank : {0, 1}) first.start(node(rank, flags, kForLong));
  ASSERT_TRUE(first.prints(kFirstStep));
  Job second;
  second.start(node(1, flags));
  ASSERT_TRUE(second.prints("the job that has a node 1 already to end"));
  kill(first.command(0), SIGTERM);
  first.wait();
  second.start(node(0, flags));
  EXPECT_THAT(second.wait(), Each(0)) << second.output();
}

TEST_F(Launchers, TakesTorchrunsSpellingsAndMoreFilesThanTheSoftLimit) {
  const auto launch = [&](const Words& flags) {
    return Words{program(), "launch"} + flags + arguments();
  };
  const ProcessResult done =
      run_process(Words{"sh", "-c", R"(ulimit -Sn 10 && exec "$@")", "sh"} +
                  launch({"--no-python", "--nnodes", "1:1", "--nproc_per_node=2"}));
  EXPECT_EQ(done.status, 0) << done.output;
  EXPECT_THAT(run_process(launch({"--nproc-per-node", "auto", "--nnodes=1:4"})).output,
              HasSubstr("is a range"));
  EXPECT_THAT(
      run_process(Words{"env", "CUDA_VISIBLE_DEVICES="} + launch({"--nproc-per-node=gpu"})).output,
      HasSubstr("needs a GPU"));
  EXPECT_THAT(run_process(launch({"--rdzv_backend", "c10d"})).output,
              HasSubstr("nodes meet by --master-addr"));
}

TEST_F(Launchers, WithNothingToSaveAnInterruptEndsTheLauncherAsItWouldARank) {
  const Job run(Launcher::kLaunch, 2, train_for_long());
  ASSERT_TRUE(run.prints(kFirstStep));
  kill(run.command(0), SIGINT);
  siginfo_t end{};
  ASSERT_EQ(waitid(P_PID, run.command(0), &end, WEXITED | WNOWAIT), 0);
  EXPECT_EQ(std::pair(end.si_code, end.si_status), std::pair(int{CLD_KILLED}, SIGINT));
  EXPECT_TRUE(run.leaves_nothing());
}

TEST_F(Launchers, JoiningHasTheJobsTimeLimitAndSaysWhoIsMissing) {
  const Words hasty{"--comm.init_timeout_seconds=1"};
  const std::string elsewhere = std::to_string(free_port());
  Job lonely;
  lonely.start(node(0, {"--nnodes=3"}, hasty));
  lonely.start(node(1, {"--master-port", elsewhere}, hasty));
  lonely.start(Words{"RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=localhost",
                     fmt::format("MASTER_PORT={}", free_port())} +
               train() + hasty);
  EXPECT_THAT(lonely.wait(), Each(1));
  EXPECT_THAT(lonely.output(0), HasSubstr("waited 1 s for nodes 1 and 2 to join"));
  EXPECT_THAT(lonely.output(1), HasSubstr("waited 1 s for node 0 at 127.0.0.1:" + elsewhere));
  EXPECT_THAT(lonely.output(2), HasSubstr("waited 1 s for rank 1 to join"));
}

TEST(Placement, TheFirstHostOfASlurmList) {
  EXPECT_EQ(parallel::first_host("head"), "head");
  EXPECT_EQ(parallel::first_host("cpu-1,gpu[1-4]"), "cpu-1");
  EXPECT_EQ(parallel::first_host("gpu[07-09,12],cpu1"), "gpu07");
  EXPECT_EQ(parallel::first_host("rack[2,4]-n[10-11].lab"), "rack2-n10.lab");
}

TEST(Placement, TorchrunsThreadCountIsDroppedAndTheUsersKept) {
  if (environment("TORCHELASTIC_RUN_ID")) {
    parallel::forget_torchruns_thread_count();
    return fmt::print("threads: {}\n", environment("OMP_NUM_THREADS").value_or("unset"));
  }
  const Words torchrun{"sh", "-c", R"(export OMP_NUM_THREADS=1 TORCHELASTIC_RUN_ID=x; "$@"; exit)",
                       "sh"};
  Job runs;
  runs.start(torchrun + this_test());
  runs.start(Words{"OMP_NUM_THREADS=1"} + torchrun + this_test());
  runs.wait();
  EXPECT_THAT(runs.output(0), HasSubstr("threads: unset"));
  EXPECT_THAT(runs.output(1), HasSubstr("threads: 1"));
}

TEST(Placement, TheInnermostLauncherCountsAndBadVariablesAreNamed) {
  using Meeting = parallel::Placement::Meeting;
  Words names;
  const auto with = [&](const std::map<std::string, std::string>& variables) {
    for (const auto& [name, value] : variables) {
      setenv(names.emplace_back(name).c_str(), value.c_str(), 1);
    }
    return parallel::find_placement();
  };
  EXPECT_THAT(rejection([&] { with({{"PMI_SIZE", "4"}}); }), HasSubstr("not Open MPI's"));
  auto place = with({{"SLURM_PROCID", "3"},
                     {"SLURM_STEP_NUM_TASKS", "4"},
                     {"SLURM_STEP_NUM_NODES", "2"},
                     {"SLURM_STEP_NODELIST", "n[3-4]"},
                     {"SLURM_STEP_ID", "0"}});
  EXPECT_EQ(std::tuple(place.meeting, place.rank, place.size, place.master_addr),
            std::tuple(Meeting::kStore, 3, 4, "n3"));
  EXPECT_NE(with({{"SLURM_STEP_ID", "1"}}).master_port, place.master_port);
  EXPECT_EQ(with({{"PMIX_RANK", "3"}}).meeting, Meeting::kPmix);
  place = with({{"RANK", "5"},
                {"LOCAL_RANK", "1"},
                {"WORLD_SIZE", "8"},
                {"MASTER_ADDR", "head"},
                {"MASTER_PORT", "29500"}});
  EXPECT_EQ(std::tuple(place.meeting, place.rank, place.size, place.master_addr),
            std::tuple(Meeting::kStore, 5, 8, "head"));
  EXPECT_THAT(rejection([&] { with({{"RANK", "8"}}); }),
              HasSubstr("RANK must be a number from 0 to 7"));
  for (const std::string& name : names) unsetenv(name.c_str());
}

}  // namespace
}  // namespace switchyard::test
