#include "parallel/communicators.h"

#include "tests/compile/compare.h"
#include "tests/parallel/deferred.h"

namespace switchyard::test {
namespace {

using parallel::Degrees;

// In MiB, for each communicator, on machines of eight GPUs.
std::vector<int64_t> nccl_buffers(const Degrees& degrees, int64_t ranks, bool muon = false) {
  std::vector<int64_t> sizes;
  for (const auto& communicator : parallel::list_communicators(degrees, ranks, muon))
    sizes.push_back(communicator.buffer_bytes(8) >> 20);
  return sizes;
}

TEST(Communicators, HaveSixteenChannelsUnlessTheUserHasChosen) {
  EXPECT_EQ(parallel::nccl_channels(), 16);
  const std::tuple<const char*, const char*, int64_t> cases[] = {
      {"NCCL_MAX_CTAS", "8", 8},        {"NCCL_MAX_CTAS", "999", 64},
      {"NCCL_MAX_CTAS", "-1", 16},      {"NCCL_MIN_CTAS", "24", 24},
      {"NCCL_MAX_NCHANNELS", "32", 32}, {"NCCL_MIN_NCHANNELS", "4", 16},
      {"NCCL_MAX_CTAS", "all", 16}};
  for (const auto& [name, value, channels] : cases) {
    const ScopedVariable chosen(name, value);
    EXPECT_EQ(parallel::nccl_channels(), channels) << name << "=" << value;
  }
}

TEST(Communicators, OnlyThoseWithAllToAllsHaveBuffersForEveryPeer) {
  constexpr int64_t kCollectives = 16 * (3 * 12 + 8 * 2);
  constexpr int64_t kPeers = 7 * 16 * 12;
  EXPECT_THAT(nccl_buffers({}, 1), ElementsAre());
  EXPECT_THAT(nccl_buffers({}, 8), ElementsAre(kCollectives, kCollectives));
  EXPECT_THAT(nccl_buffers({.expert = 8}, 8), ElementsAre(kCollectives + kPeers, kCollectives));
  EXPECT_THAT(nccl_buffers({}, 8, true), ElementsAre(kCollectives, kCollectives + kPeers));
  // Across machines a peer has two channels, and remote peers share their buffers.
  EXPECT_THAT(nccl_buffers({.expert = 64}, 64),
              ElementsAre(kCollectives + 7 * 2 * 12 + 8 * 16 * 4, kCollectives));
}

TEST(Communicators, SmsAreSetAsideOnlyWhereNcclRunsBesideTheExperts) {
  const std::tuple<Degrees, int64_t, int64_t> cases[] = {
      {{}, 1, 0},
      {{.replicate = 8}, 8, 0},
      {{.expert = 8, .expert_chunks = 1}, 8, 0},
      {{.reshard_after_forward = Degrees::Reshard::kNever}, 8, 0},
      {{}, 8, 16},
      {{.expert = 8}, 8, 16},
      {{.expert = 4}, 8, 32},
      {{.pipeline = 4}, 32, 2},
      {{.expert = 8, .pipeline = 4}, 32, 18}};
  for (const auto& [degrees, ranks, sms] : cases)
    EXPECT_EQ(parallel::sms_beside_experts(degrees, ranks, 8), sms) << degrees.describe(ranks);
}

TEST(Communicators, TheCarveoutIsSilentAndEndsWithItsScope) {
  const auto carved = [] { return at::globalContext()._SMCarveout_EXPERIMENTAL(); };
  EXPECT_EQ(log_of([&] {
              const parallel::SmCarveout none(0);
              EXPECT_EQ(carved(), std::nullopt);
              const parallel::SmCarveout outer(16);
              const parallel::SmCarveout inner(4);
              EXPECT_EQ(carved(), 16);
            }),
            "");
  EXPECT_EQ(carved(), std::nullopt);
}

TEST(Deferred, EveryLayoutMakesTheCommunicatorsThatThePlannerCountsAndConnectsTheirPeers) {
  const Degrees interleaved{.pipeline_schedule = Degrees::Schedule::kInterleaved1F1B};
  const parallel::Extents anything{
      .experts = 8, .layers = 16, .vocabulary = 8, .seq_len = 64, .global_batch_size = 8};
  for (const Degrees& degrees : interleaved.alternatives(world().size(), anything)) {
    SCOPED_TRACE(degrees.describe(world().size()));
    const DeferredDevice deferred;
    parallel::connect_peers({world(), degrees}, degrees, /*exchanges_shards=*/true,
                            deferred.device);
    const auto counted = std::ssize(parallel::list_communicators(degrees, world().size(), true));
    EXPECT_LE(open_deferred_backends(), counted);
    if (world().rank() == 0) {
      EXPECT_EQ(open_deferred_backends(), counted);
    }
  }
}

}  // namespace
}  // namespace switchyard::test
