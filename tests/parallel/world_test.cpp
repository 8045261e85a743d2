// Groups and the world. These run on 2 and on 4 ranks, over MPI and over Gloo.
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

using parallel::Group;
using parallel::Pending;
using ::testing::ThrowsMessage;

constexpr at::ScalarType kSummable[] = {at::kFloat, at::kDouble, at::kLong};
constexpr at::ScalarType kMovable[] = {at::kFloat, at::kDouble, at::kLong, at::kBFloat16,
                                       at::kShort};

// Whole numbers that every type holds exactly, and that differ with the rank and the position.
Tensor rows_of_rank(int64_t rank, int64_t rows, at::ScalarType dtype = at::kFloat) {
  return ((at::arange(rows * 3) * 7 + rank * 13) % 251).view({rows, 3}).to(dtype);
}

// Calls `check` with all ranks, every other rank, this rank split off, and the default group.
void for_each_group(const std::function<void(const Group&)>& check) {
  static const Group groups[] = {world().all(), world().split(world().rank() % 2),
                                 world().split(world().rank()), Group()};
  for (const Group& group : groups) {
    SCOPED_TRACE(fmt::format("rank {} of a group of {}", group.rank(), group.size()));
    check(group);
  }
}

// With no rows, a few, and more than a back end sends at once.
void for_each_case(std::span<const at::ScalarType> dtypes,
                   const std::function<void(const Group&, int64_t, at::ScalarType)>& check) {
  for_each_group([&](const Group& group) {
    for (const at::ScalarType dtype : dtypes) {
      for (const int64_t rows : {0, 5, 20'000}) {
        SCOPED_TRACE(c10::str(rows, " rows of ", dtype));
        check(group, rows, dtype);
      }
    }
  });
}

TEST(Ranks, GroupsKeepTheOrderOfTheirRanks) {
  const Group half = world().split(world().rank() % 2);
  EXPECT_TRUE(half.all_gather(at::tensor({world().rank()}))
                  .equal(at::arange(world().rank() % 2, world().size(), 2)));
  EXPECT_EQ(half.rank(), world().rank() / 2);
  for_each_group([](const Group& group) {
    EXPECT_EQ(group.works_in_background(), group.size() > 1 && !environment("PMIX_RANK"));
  });
}

TEST(Ranks, GroupsSum) {
  for_each_case(kSummable, [](const Group& group, int64_t rows, at::ScalarType dtype) {
    const Tensor want = at::zeros({rows, 3}, dtype);
    for (int64_t r = 0; r < group.size(); ++r) want.add_(rows_of_rank(r, rows, dtype));
    EXPECT_TRUE(group.all_sum(rows_of_rank(group.rank(), rows, dtype)).equal(want));
  });
}

TEST(Ranks, GroupsBroadcastAndGatherAlsoInPlace) {
  for_each_case(kMovable, [](const Group& group, int64_t rows, at::ScalarType dtype) {
    Tensors parts;
    for (int64_t r = 0; r < group.size(); ++r) parts.push_back(rows_of_rank(r, rows, dtype));
    const Tensor want = at::cat(parts);
    const Tensor out = at::zeros_like(want);
    const auto version = out._version();
    group.start_all_gather(out, parts[group.rank()])();
    EXPECT_TRUE(out.equal(want));
    EXPECT_EQ(out._version(), version);

    const Tensor mine = out.zero_().narrow(0, group.rank() * rows, rows).copy_(parts[group.rank()]);
    group.start_all_gather(out, mine)();
    EXPECT_TRUE(out.equal(want));

    group.broadcast(mine, group.size() - 1);
    EXPECT_TRUE(mine.equal(parts.back()));
  });
}

TEST(Ranks, GroupsAddScatteredPartsInOrderOfRank) {
  for_each_case(kMovable, [](const Group& group, int64_t rows, at::ScalarType dtype) {
    // Thirds are rounded, so another order would give other bits.
    const auto input = [&](int64_t r) {
      return (rows_of_rank(r, rows * group.size()) / 3).to(dtype);
    };
    const Tensor out = rows_of_rank(9, rows, dtype == at::kBFloat16 ? at::kFloat : dtype);
    const Tensor want = out.clone();
    for (int64_t r = 0; r < group.size(); ++r) {
      want.add_(input(r).narrow(0, group.rank() * rows, rows));
    }
    group.start_add_scattered(out, input(group.rank()))();
    EXPECT_TRUE(out.equal(want));
  });
}

TEST(Ranks, GroupsExchangeUnevenRows) {
  for_each_case(kMovable, [](const Group& group, int64_t rows, at::ScalarType dtype) {
    // Rank 1 gets nothing.
    const auto part = [&](int64_t from, int64_t to) {
      return rows_of_rank(from * 5 + to, to == 1 ? 0 : rows * (1 + (from + to) % 2), dtype);
    };
    Tensors sent;
    Tensors want;
    std::vector<int64_t> send_rows;
    std::vector<int64_t> receive_rows;
    for (int64_t r = 0; r < group.size(); ++r) {
      send_rows.push_back(sent.emplace_back(part(group.rank(), r)).size(0));
      receive_rows.push_back(want.emplace_back(part(r, group.rank())).size(0));
    }
    const Tensor out = at::zeros_like(at::cat(want));
    group.start_all_to_all(out, at::cat(sent), send_rows, receive_rows)();
    EXPECT_TRUE(out.equal(at::cat(want)));
    EXPECT_TRUE(group.all_to_all(at::cat(sent), send_rows, receive_rows).equal(out));
  });
}

TEST(Ranks, GroupsDeliverMessagesInOrder) {
  for_each_case(kMovable, [](const Group& group, int64_t rows, at::ScalarType dtype) {
    if (group.size() == 1) return;
    const int64_t next = (group.rank() + 1) % group.size();
    const int64_t previous = (group.rank() + group.size() - 1) % group.size();
    const Tensor got = at::zeros({4, rows, 3}, dtype);
    std::vector<Pending> waits{group.start_receive(got[0], previous)};
    for (int i = 0; i < 4; ++i)
      waits.push_back(group.start_send(rows_of_rank(group.rank() * 4 + i, rows, dtype), next));
    for (int i = 1; i < 4; ++i) waits.push_back(group.start_receive(got[i], previous));
    for (; !waits.empty(); waits.pop_back()) waits.back()();
    for (int i = 0; i < 4; ++i)
      EXPECT_TRUE(got[i].equal(rows_of_rank(previous * 4 + i, rows, dtype)));
  });
}

TEST(Ranks, GroupsHaveManyOperationsInFlightAndEachRankWaitsInItsOwnOrder) {
  std::vector<Pending> waits;
  std::vector<std::pair<Tensor, int64_t>> results;
  for (int64_t round = 1; round <= 6; ++round) {
    for_each_group([&](const Group& group) {
      const auto filled = [&](int64_t parts) { return at::full({parts * 9000}, round, at::kLong); };
      const auto result = [&](const Tensor& x, int64_t want) {
        return results.emplace_back(x, want).first;
      };
      const int64_t n = group.size();
      waits.push_back(group.start_all_sum(result(filled(1), round * n)));
      waits.push_back(group.start_all_gather(result(filled(n) * 0, round), filled(1)));
      waits.push_back(group.start_add_scattered(result(filled(1), round * (n + 1)), filled(n)));
    });
  }
  if (world().rank() % 2 == 1) std::ranges::reverse(waits);
  for (const Pending& wait : waits) wait();
  for (const auto& [tensor, want] : results) EXPECT_TRUE(tensor.eq(want).all().item<bool>());
}

TEST(Ranks, GroupsMoveDataBeforeAnyRankWaits) {
  const Group& all = world().all();
  constexpr int64_t kPart = 1 << 20;  // Far more than a back end sends as it starts.
  const Tensor out = at::zeros({all.size(), kPart}, at::kLong);
  const Pending wait = all.start_all_gather(out, at::ones({kPart}, at::kLong));
  const auto has_arrived = [&] { return out.select(1, kPart - 1).all().item<bool>(); };
  for (const log::Stopwatch watch; !has_arrived() && watch.seconds() < 60;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_TRUE(has_arrived());
  wait();
  EXPECT_TRUE(out.all().item<bool>());
}

TEST(Ranks, GroupsRefuseTensorsThatDoNotFit) {
  const Group& all = world().all();
  const Tensor x = at::ones({2, 3});
  EXPECT_THAT([&] { all.start_all_gather(x, x)(); },
              ThrowsMessage<c10::Error>(HasSubstr("all-gather cannot put")));
  EXPECT_THAT([&] { all.start_all_sum(x.t())(); },
              ThrowsMessage<c10::Error>(HasSubstr("contiguous")));
  EXPECT_THAT([&] { all.start_send(x, all.size())(); },
              ThrowsMessage<c10::Error>(HasSubstr("in a group of")));
  EXPECT_THAT([&] { all.start_receive(x, all.rank())(); },
              ThrowsMessage<c10::Error>(HasSubstr("needs another rank")));
  EXPECT_THAT([&] { all.all_sum(x.to(at::kMeta)); },
              ThrowsMessage<c10::Error>(HasSubstr("no back end for meta")));
}

TEST(Ranks, WorldNumbersTheRanksOfThisMachine) {
  EXPECT_EQ(world().local_rank(), world().rank());
  EXPECT_EQ(world().local_size(), world().size());
}

TEST(Ranks, WorldRefusesADeviceThatItCannotConnect) {
  EXPECT_THAT([] { world().use_device(at::kMeta); },
              ThrowsMessage<JobError>(HasSubstr("ranks cannot communicate on meta")));
}

TEST(Ranks, WorldTellsAllOfOneRanksBadInput) {
  const auto attempt = [] {
    world().together([] { require(world().rank() != 1, "no such file"); });
  };
  EXPECT_THAT(attempt, ThrowsMessage<JobError>(::testing::StrEq("no such file (on rank 1)")));
  const auto fail = [] {
    if (world().rank() == 1) throw JobError("diverged", 3);
  };
  EXPECT_THAT([&] { world().together(fail); },
              ::testing::Throws<JobError>(::testing::Property(&JobError::status, 3)));
}

TEST(Ranks, WorldWaitsForOneRanksWorkAsleepAndUntimed) {
  world().together([] {});
  world().set_timeout(0.01);
  const std::clock_t before = std::clock();
  const log::Stopwatch watch;
  world().together([] {
    if (world().rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
  });
  world().set_timeout(100);
  EXPECT_GT(watch.seconds(), 0.5);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 5);
}

}  // namespace
}  // namespace switchyard::test
