// The proxy's traffic over real tcp, and what it does when peers leave.
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "core/collective.hpp"
#include "support/net_fake_gpu.hpp"
#include "support/net_link.hpp"
#include "support/net_tcp.hpp"
#include "support/ranks.hpp"

namespace expertway::test {
namespace {

using namespace std::chrono_literals;
using net::kRingCommands;
using net::kRings;
using testing::IsSubstring;

class Proxy : public OverTcp {};

/// Every rank sends new bytes to every other, and gives a credit for what it has checked.
void exchange_bytes(const Group& group, const Link& link, int trips) {
  constexpr int kData = 63;
  constexpr int kCredit = 0;
  const int64_t slot = Link::kBytes / 2 / group.size / 4096 * 4096;
  const auto inbox = [&](int sender) { return Link::kBytes / 2 + sender * slot; };
  const auto bytes_of = [&](int trip) { return std::max<int64_t>(slot >> (trip % 16), 16) / 16 * 16; };
  const auto seed = [&](int trip, int from, int to) { return (trip * group.size + from) * group.size + to; };
  for (int trip = 0; trip < trips; ++trip) {
    for (int peer = 0; peer < group.size; ++peer) {
      if (peer == group.rank) continue;
      link.await_count(peer, kCredit, trip);
      link.fill(peer * slot, bytes_of(trip), seed(trip, group.rank, peer));
      link.post(trip % kRings, {peer, kData, net::kMostAmount, peer * slot, inbox(group.rank), bytes_of(trip)});
    }
    for (int peer = 0; peer < group.size; ++peer) {
      if (peer == group.rank) continue;
      link.await_count(peer, kData, uint64_t{net::kMostAmount} * (trip + 1));
      EXPECT_TRUE(link.holds(inbox(peer), bytes_of(trip), seed(trip, peer, group.rank))) << "trip " << trip;
      link.post(trip % kRings, {peer, kCredit});
    }
    EXPECT_TRUE(link.proxy->drain()) << link.proxy->breakage();
  }
  EXPECT_EQ(load_acquire(&link.port.board->heard), net::kNothing);
}

class Trips : public OverTcp, public testing::WithParamInterface<std::tuple<Launch, int, const char*>> {};

TEST_P(Trips, CarryNewBytes) {
  const auto [launch, ranks, threads] = GetParam();
  setenv("EXPERTWAY_PROXY_THREADS", threads, 1);
  run_ranks(launch, ranks, [](const Group& group) { exchange_bytes(group, Link(group), 32); });
}

INSTANTIATE_TEST_SUITE_P(Proxy, Trips,
                         testing::Combine(testing::Values(Launch::kThreads, Launch::kProcesses), testing::Values(2, 3),
                                          testing::Values("1", "3")));

TEST_F(Proxy, CountsOneWriteAndOneSignalPerCommand) {
  run_ranks(Launch::kThreads, 2, [](const Group& group) {
    const Link link(group);
    const int peer = 1 - group.rank;
    link.post(0, {peer, 0, 1, 0, Link::kBytes / 2, Link::kBytes / 2});
    link.post(1, {peer, 0});
    ASSERT_TRUE(link.proxy->drain());
    const std::vector<NetworkTraffic> traffic = link.proxy->traffic();
    ASSERT_EQ(traffic.size(), 2);
    EXPECT_EQ(traffic[peer].bytes, Link::kBytes / 2);
    EXPECT_EQ(traffic[peer].writes, 1);
    EXPECT_EQ(traffic[peer].signals, 2);
    EXPECT_EQ(traffic[group.rank].signals, 0);
    link.await_count(peer, 0, 2);
  });
}

TEST_F(Proxy, FindsCommandsWithoutBeingWoken) {
  run_ranks(Launch::kThreads, 2, [](const Group& group) {
    const Link link(group);
    std::this_thread::sleep_for(20ms);
    link.port.publish(5, link.port.claim(5), {1 - group.rank, 7, 3});
    link.await_count(1 - group.rank, 7, 3);
    EXPECT_EQ(link.count(1 - group.rank, 7), 3);
  });
}

TEST_F(Proxy, AFullRingMakesThePosterWaitAndLosesNothing) {
  run_ranks(Launch::kThreads, 2, [](const Group& group) {
    const Link link(group);
    const net::Write signal{1 - group.rank, 1};
    // The ring cannot be read past a ticket that is claimed and not yet published.
    const uint64_t held = link.port.claim(2);
    for (int ticket = 1; ticket < kRingCommands; ++ticket) link.post(2, signal);
    const uint64_t late = link.port.claim(2);
    std::this_thread::sleep_for(5ms);
    EXPECT_FALSE(link.port.has_room(2, late));
    link.publish(2, held, signal);
    link.publish(2, late, signal);
    {
      std::vector<std::jthread> posters(3);
      for (std::jthread& poster : posters) {
        poster = std::jthread([&] {
          for (int command = 0; command < kRingCommands; ++command) link.post(2, signal);
        });
      }
    }
    EXPECT_TRUE(link.proxy->drain());
    link.await_count(signal.peer, 1, 4 * kRingCommands + 1);
    meet(group);
    EXPECT_EQ(link.count(signal.peer, 1), 4 * kRingCommands + 1);
  });
}

TEST_F(Proxy, TicketsCrossTheWrapOfTheLapAndOf32Bits) {
  constexpr uint64_t kLapZero = uint64_t{0xffff} * kRingCommands;  // Its lap reads like zero-filled memory.
  for (const uint64_t first : {kLapZero - 700, kLapZero, (uint64_t{1} << 32U) - 1500, (uint64_t{1} << 50U) + 5}) {
    run_ranks(Launch::kThreads, 2, [&](const Group& group) {
      const Link link(group, {.first_ticket = first});
      constexpr int kCommands = 2 * kRingCommands + 100;
      for (int command = 0; command < kCommands; ++command) link.post(kRings - 1, {1 - group.rank, 4});
      EXPECT_TRUE(link.proxy->drain()) << link.proxy->breakage();
      EXPECT_EQ(load_acquire(&link.port.board->rings[kRings - 1].taken), first + kCommands);
      EXPECT_EQ(link.proxy->traffic()[1 - group.rank].signals, kCommands);
      link.await_count(1 - group.rank, 4, kCommands);
    });
  }
}

TEST_F(Proxy, ADrainCoversEveryRingOfEveryThread) {
  setenv("EXPERTWAY_PROXY_THREADS", "3", 1);
  run_ranks(Launch::kThreads, 2, [](const Group& group) {
    constexpr int64_t kBytes = 1 << 20;
    const Link link(group);
    for (int ring = 0; ring < kRings; ++ring) {
      if (group.rank == 0) {
        link.fill(0, kBytes, ring);
        link.post(ring, {1, ring, 1, 0, kBytes, kBytes});
        EXPECT_TRUE(link.proxy->drain());
        link.fill(0, kBytes, 99);
      } else {
        link.await_count(0, ring, 1);
        EXPECT_TRUE(link.holds(kBytes, kBytes, ring)) << "ring " << ring;
      }
      meet(group);
    }
  });
}

TEST_F(Proxy, ADrainWaitsForACommandBehindAnUnpublishedTicket) {
  run_ranks(Launch::kThreads, 2, [](const Group& group) {
    const Link link(group);
    const int peer = 1 - group.rank;
    const uint64_t held = link.port.claim(3);
    link.post(3, {peer, 0});
    const std::jthread slow_poster([&] {
      std::this_thread::sleep_for(30ms);
      link.publish(3, held, {peer, 0});
    });
    EXPECT_TRUE(link.proxy->drain());
    EXPECT_EQ(link.proxy->traffic()[peer].signals, 2);
    link.await_count(peer, 0, 2);
  });
}

TEST_F(Proxy, ANoticeReachesRanksThatAreNoPartners) {
  run_ranks(Launch::kProcesses, 4, [](const Group& group) {
    const Link link(group, {.partners = {group.rank ^ 1}});
    net::Board& board = *link.port.board;
    if (group.rank == 2) {
      for (uint64_t index = 0; uint64_t& word : board.outgoing.words) word = 100 + index++;
      store_release(&board.raised, 1);
      return;  // Destruction drains.
    }
    ASSERT_EQ(link.await_heard(), net::kNotice);
    for (uint64_t index = 0; const uint64_t word : board.incoming.words) EXPECT_EQ(word, 100 + index++);
  });
}

TEST_F(Proxy, OnlyTheFirstNoticeIsHeard) {
  run_ranks(Launch::kThreads, 3, [](const Group& group) {
    const Link link(group);
    for (int raiser = 1; raiser < 3; ++raiser) {
      if (group.rank == raiser) {
        link.port.board->outgoing.words[0] = raiser;
        store_release(&link.port.board->raised, 1);
        EXPECT_TRUE(link.proxy->drain());
        link.post(0, {0, 0});
      } else if (group.rank == 0) {
        link.await_count(raiser, 0, 1);
        EXPECT_EQ(link.await_heard(), net::kNotice);
        EXPECT_EQ(link.port.board->incoming.words[0], 1);
      }
      meet(group);
    }
  });
}

TEST_F(Proxy, StagesOnEitherSideOrBoth) {
  for (const int with_gpu : {0b01, 0b11}) {
    run_ranks(Launch::kThreads, 2, [&](const Group& group) {
      const auto gpu = (with_gpu >> group.rank & 1) != 0 ? std::make_shared<FakeGpu>() : nullptr;
      const Link link(group, {.gpu = gpu});
      EXPECT_EQ(link.proxy->transport().staged, gpu != nullptr);
      exchange_bytes(group, link, 16);
      if (!gpu) return;
      EXPECT_EQ(link.port.board, gpu->board);
      EXPECT_EQ(link.proxy->exposed(), gpu->mirror);
      EXPECT_EQ(gpu->flushes_started, 0);
    });
  }
}

TEST_F(Proxy, ABadCommandBreaksTheLinkAndIsNotSent) {
  struct Case {
    net::Write write;
    int blamed;
    const char* cause;
  };
  for (const Case& bad : {Case{{0, 0}, 0, "no partner"}, Case{{1023, 0}, 0, "no partner"},
                          Case{{1, 0, 1, Link::kBytes - 16, 0, 32}, 1, "the region has 4194304 bytes"},
                          Case{{1, 0, 1, 0, Link::kBytes, 16}, 1, "to 4194304"},
                          Case{{1, 0, 1, 0, 0, net::kMostRegionBytes}, 1, "4294967280 bytes"}}) {
    run_ranks(Launch::kThreads, 2, [&](const Group& group) {
      const Link link(group);
      if (group.rank == 1) return;
      link.post(0, bad.write);
      EXPECT_EQ(link.await_heard(), net::kBrokenLink);
      EXPECT_EQ(link.port.board->broken_peer, bad.blamed);
      EXPECT_PRED_FORMAT2(IsSubstring, bad.cause, link.proxy->breakage());
      EXPECT_FALSE(link.proxy->drain());
      EXPECT_EQ(link.proxy->traffic()[1].writes, 0);
    });
  }
}

bool all_threads_are(char state, pid_t process) {
  std::error_code ignored;
  return std::ranges::all_of(std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/task", ignored),
                             [&](const auto& task) {
                               std::string line;
                               std::getline(std::ifstream(task.path() / "stat"), line);
                               return line.empty() || line[line.rfind(')') + 2] == state;
                             });
}

class PeerThatLeaves : public OverTcp, public testing::WithParamInterface<bool> {};

TEST_P(PeerThatLeaves, TakesCreditsAndNoticesButNoBytes) {
  const bool closes = GetParam();
  run_ranks(Launch::kProcesses, 2, [&](const Group& group) {
    const Link link(group, {.timeout = 400ms});
    const pid_t other = gather(group, getpid())[1 - group.rank];
    if (group.rank == 1) {
      link.fill(0, 1 << 20, 5);
      link.post(0, {0, 0, 1, 0, 0, 1 << 20});
      if (!closes) _exit(link.proxy->drain() ? 0 : 1);
      return;
    }
    await([&] { return all_threads_are('Z', other); });
    link.await_count(1, 0, 1);
    EXPECT_TRUE(link.holds(0, 1 << 20, 5));
    store_release(&link.port.board->raised, 1);
    for (int call = 0; call < 20; ++call) {
      for (int credit = 0; credit < 100; ++credit) link.post(credit % kRings, {1, 0});
      EXPECT_TRUE(link.proxy->drain()) << link.proxy->breakage();
    }
    EXPECT_EQ(load_acquire(&link.port.board->heard), net::kNothing);

    link.post(0, {1, 0, 1, 0, 0, 4096});
    EXPECT_FALSE(link.proxy->drain());
    EXPECT_EQ(link.await_heard(), net::kBrokenLink);
    EXPECT_EQ(link.port.board->broken_peer, 1);
    EXPECT_PRED_FORMAT2(IsSubstring, closes ? "has closed" : "a write to rank 1", link.proxy->breakage());
  });
}

INSTANTIATE_TEST_SUITE_P(Proxy, PeerThatLeaves, testing::Bool());

TEST_F(Proxy, AStoppedPeerTimesOutAndHoldsUpNobodyElse) {
  run_ranks(Launch::kProcesses, 3, [](const Group& group) {
    const Link link(group, {.timeout = 1500ms});
    const pid_t stopped = gather(group, getpid())[1];
    if (group.rank == 1) raise(SIGSTOP);
    if (group.rank == 2) {
      link.await_count(0, 0, 1);
      link.post(0, {0, 0});
    }
    if (group.rank == 0) {
      await([&] { return all_threads_are('T', stopped); });
      for (int write = 0; write < 2 * kRingCommands; ++write) link.post(0, {1, 0, 1, 0, 0, 65536});
      link.post(0, {2, 0, 1, 0, 0, 65536});
      link.await_count(2, 0, 1);
      EXPECT_EQ(load_acquire(&link.port.board->heard), net::kNothing);
      EXPECT_EQ(link.await_heard(), net::kBrokenLink);
      EXPECT_EQ(link.port.board->broken_peer, 1);
      EXPECT_PRED_FORMAT2(IsSubstring, "no answer within", link.proxy->breakage());
      kill(stopped, SIGCONT);
    }
    meet(group);
  });
}

}  // namespace
}  // namespace expertway::test
