// The proxy over the mock fabric, which has each provider's rules and the weakest ordering that they allow.
#include <gtest/gtest.h>

#include <array>
#include <future>
#include <random>
#include <string>

#include "over_mock.hpp"

namespace expertway::test {
namespace {

using mock_fabric::Stage;
using namespace std::chrono_literals;

constexpr uint64_t kMarker = 0xfeed'face'cafe'f00d;
constexpr int64_t kSplitBytes = 200 << 10;  // Enough to be split among three NICs, and too much for cxi.
/// For a proxy to show a fault while something is held. A correct one passes however long this is.
constexpr auto kChance = 5ms;

class MockFabric : public OverMock {
 protected:
  /// Posts new bytes, and arranges for the word at `offset` to be stopped on its way.
  void post_held(Stage stage, int ring, int64_t bytes, int64_t offset) {
    sender->fill(0, bytes, ++fills_);
    sender->words(offset, sizeof(kMarker))[0] = kMarker;
    sent_.assign(sender->words(0, bytes).begin(), sender->words(0, bytes).end());
    mock_fabric_hold(stage, kMarker);
    sender->post_to(1, ring, bytes);
  }

  void expect_arrival(int ring, uint64_t count) const {
    receiver->await_count(0, ring, count);
    EXPECT_TRUE(std::ranges::equal(receiver->words(kInbox, std::ssize(sent_) * 8), sent_));
    EXPECT_EQ(receiver->count(0, ring), count);
  }

  void expect_counter_to_wait_for_each_piece() {
    for (uint64_t count = 0; const Stage stage : {Stage::kSource, Stage::kTarget}) {
      for (const int64_t offset : {int64_t{0}, kSplitBytes / 2, kSplitBytes - 8}) {
        SCOPED_TRACE(testing::Message() << "stage " << static_cast<int>(stage) << ", offset " << offset);
        post_held(stage, 0, kSplitBytes, offset);
        await(mock_fabric_holding);
        std::this_thread::sleep_for(kChance);
        ASSERT_EQ(receiver->count(0, 0), count) << "the counter rose before the bytes landed";
        release();
        expect_arrival(0, ++count);
      }
    }
  }

  /// On each ring in turn, and the source is reused the moment that the drain returns.
  void expect_drain_to_wait_for_each_ring() {
    constexpr int64_t kBytes = 4096;
    for (int ring = 0; ring < net::kRings; ++ring) {
      SCOPED_TRACE(testing::Message() << "ring " << ring);
      // A slower poster's ticket keeps the write in the ring until the drain has begun.
      const uint64_t gap = sender->port.claim(ring);
      post_held(Stage::kSource, ring, kBytes, 0);
      auto drained = std::async(std::launch::async, [&] {
        const bool done = sender->proxy->drain();
        sender->fill(0, kBytes, 0);
        return done;
      });
      EXPECT_EQ(drained.wait_for(kChance), std::future_status::timeout) << "the drain passed over the ring";
      sender->publish(ring, gap, {.peer = 1, .counter = net::kRings});
      await([&] { return mock_fabric_holding() || receiver->count(0, ring) > 0; });
      EXPECT_EQ(drained.wait_for(kChance), std::future_status::timeout) << "the drain did not wait for the write";
      release();
      EXPECT_TRUE(drained.get());
      expect_arrival(ring, 1);
    }
  }

 private:
  uint64_t fills_ = 0;
  std::vector<uint64_t> sent_;
};

/// Each rank keeps a write in flight to each other on every ring, and reuses its buffers as soon as a credit allows.
void stream(const Group& group, const Rank& rank, int rounds) {
  constexpr int64_t kSlot = kInbox / net::kRings / 3 / net::kWriteUnit * net::kWriteUnit;
  const auto slot = [](int peer, int ring) { return (peer * net::kRings + ring) * kSlot; };
  const auto for_each_slot = [&](const auto& step) {
    for (int peer = 0; peer < group.size; ++peer) {
      for (int ring = 0; ring < net::kRings && peer != group.rank; ++ring) step(peer, ring);
    }
  };
  for (int round = 0; round < rounds; ++round) {
    const auto seed_of = [&](int from, int to, int ring) { return ((round * 3 + from) * 3 + to) * net::kRings + ring; };
    const auto bytes_of = [](int seed) {
      std::mt19937 random(seed);
      const int64_t most = random() % 4 == 0 ? kSlot : 2048;
      return static_cast<int64_t>(random() % most) / net::kWriteUnit * net::kWriteUnit;
    };
    for_each_slot([&](int peer, int ring) {
      const int seed = seed_of(group.rank, peer, ring);
      rank.await_count(peer, net::kRings + ring, round);
      rank.fill(slot(peer, ring), bytes_of(seed), seed);
      rank.post(ring, {peer, ring, 1, slot(peer, ring), kInbox + slot(group.rank, ring), bytes_of(seed)});
    });
    for_each_slot([&](int peer, int ring) {
      const int seed = seed_of(peer, group.rank, ring);
      rank.await_count(peer, ring, round + 1);
      EXPECT_TRUE(rank.holds(kInbox + slot(peer, ring), bytes_of(seed), seed))
          << "round " << round << " from rank " << peer << " on ring " << ring;
      rank.post(ring, {.peer = peer, .counter = net::kRings + ring});
    });
  }
  for_each_slot([&](int peer, int ring) { rank.await_count(peer, net::kRings + ring, rounds); });
  EXPECT_TRUE(rank.proxy->drain()) << rank.proxy->breakage();
}

class EachPlacement : public MockFabric, public testing::WithParamInterface<std::tuple<Provider, Placement>> {
 protected:
  EachPlacement() { choose(provider, placement); }

  const Provider provider = std::get<0>(GetParam());
  const Placement placement = std::get<1>(GetParam());
};

TEST_P(EachPlacement, FlagNeverComesBeforeData) {
  connect_pair(placement);
  EXPECT_EQ(sender->proxy->transport().provider, provider.name);
  expect_counter_to_wait_for_each_piece();
}

TEST_P(EachPlacement, StreamsBetweenProcesses) {
  set("MOCK_FABRIC_SEED", "2");
  run_ranks(Launch::kProcesses, 2, [&](const Group& group) {
    const uint64_t broken = mock_fabric_broken_rules();
    stream(group, Rank(group, placement), 20);
    EXPECT_EQ(mock_fabric_broken_rules(), broken);
  });
}

TEST_P(EachPlacement, StreamsOverUnequalNicsAndTwoThreads) {
  use_unequal_nics(provider);
  set("MOCK_FABRIC_SEED", "3");
  set("EXPERTWAY_PROXY_THREADS", "2");
  run_ranks(Launch::kThreads, 3, [&](const Group& group) {
    const Rank rank(group, placement);
    EXPECT_EQ(std::ssize(rank.proxy->transport().nics), 3 - group.rank);
    stream(group, rank, 8);
  });
}

INSTANTIATE_TEST_SUITE_P(Ordering, EachPlacement,
                         testing::Combine(testing::Values(kVerbs, kEfa, kCxi),
                                          testing::Values(kHost, kDirect, kFlushed, kStaged)),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param).setting) + "_" + std::get<1>(test.param).name;
                         });

class EachProvider : public MockFabric, public testing::WithParamInterface<Provider> {
 protected:
  EachProvider() { choose(GetParam(), kHost); }
};

TEST_P(EachProvider, FlagWaitsForEveryNic) {
  use_unequal_nics(GetParam());
  connect_pair(kHost);
  expect_counter_to_wait_for_each_piece();
  EXPECT_GE(sender->proxy->traffic()[1].writes, 3 * sender->proxy->traffic()[1].signals);
}

TEST_P(EachProvider, FlagWaitsForTheFlush) {
  choose(GetParam(), kFlushed);
  connect_pair(kFlushed);
  sender->fill(0, kSplitBytes, 1);
  receiver->gpu->paused = true;
  sender->post_to(1, 0, kSplitBytes);
  await([&] { return receiver->gpu->flushes_started > 0 || receiver->count(0, 0) > 0; });
  std::this_thread::sleep_for(kChance);
  EXPECT_EQ(receiver->count(0, 0), 0) << "the counter rose before the GPU had the bytes";
  receiver->gpu->paused = false;
  receiver->await_count(0, 0, 1);
  EXPECT_TRUE(receiver->holds(kInbox, kSplitBytes, 1));
}

// Only what is registered as GPU memory stays out of sight, so this also shows that the other tests need their flush.
TEST_P(EachProvider, GpuMemoryIsRegisteredAsSuch) {
  constexpr Placement kNeverFlushed{"never flushed", "flush", net::Visibility::kAtOnce};
  choose(GetParam(), kNeverFlushed);
  connect_pair(kNeverFlushed);
  sender->fill(0, kSplitBytes, 1);
  sender->post_to(1, 0, kSplitBytes);
  receiver->await_count(0, 0, 1);
  EXPECT_FALSE(receiver->holds(kInbox, kSplitBytes, 1));
  receiver->gpu->flush();
  EXPECT_TRUE(receiver->holds(kInbox, kSplitBytes, 1));
}

TEST_P(EachProvider, AFailingFlushBreaksTheLink) {
  choose(GetParam(), kFlushed);
  connect_pair(kFlushed);
  receiver->gpu->on_flush([] { throw std::runtime_error("the GPU has fallen off the bus"); });
  sender->post_to(1, 0, kSplitBytes);
  EXPECT_EQ(receiver->await_heard(), net::kBrokenLink);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "fallen off the bus", receiver->proxy->breakage());
  EXPECT_EQ(receiver->count(0, 0), 0);
  EXPECT_FALSE(receiver->proxy->drain());
}

TEST_P(EachProvider, DrainWaitsForEveryRing) {
  connect_pair(kHost);
  expect_drain_to_wait_for_each_ring();
}

TEST_P(EachProvider, DrainWaitsForEveryThread) {
  set("EXPERTWAY_PROXY_THREADS", "3");
  connect_pair(kHost);
  expect_drain_to_wait_for_each_ring();
}

// Each ring's tickets pass 2^32 between the start of its drain and the write that is held.
TEST_P(EachProvider, DrainMatchesTicketsWiderThan32Bits) {
  connect_pair(kHost, (uint64_t{1} << 32U) - 1);
  expect_drain_to_wait_for_each_ring();
}

TEST_P(EachProvider, ClosingDeliversWhatWasPosted) {
  connect_pair(kHost);
  sender->fill(0, kInbox, 1);
  sender->post_to(1, net::kRings - 1, kInbox);
  sender.reset();
  receiver->await_count(0, net::kRings - 1, 1);
  EXPECT_TRUE(receiver->holds(kInbox, kInbox, 1));
}

INSTANTIATE_TEST_SUITE_P(Ordering, EachProvider, testing::Values(kVerbs, kEfa, kCxi),
                         [](const auto& test) { return test.param.setting; });

TEST_F(MockFabric, PlainRdmaDeviceServesAGpuThroughHostMemory) {
  constexpr Placement kOutOfReach{"out of reach", "none", net::Visibility::kAtOnce, true};
  choose(kVerbs, kOutOfReach);
  connect_pair(kOutOfReach);
  EXPECT_EQ(sender->proxy->transport().provider, kVerbs.name);
  expect_counter_to_wait_for_each_piece();
}

TEST_F(MockFabric, MissingCapabilityIsRefusedByName) {
  for (const auto& refusal : {std::array{"verbs", "rma", "FI_RMA"},
                              {"verbs", "send-after-write", "FI_ORDER_SAW"},
                              {"cxi", "delivery-complete", "FI_DELIVERY_COMPLETE"},
                              {"efa-direct", "nothing", "FI_DELIVERY_COMPLETE"}}) {
    set("MOCK_FABRIC", refusal[0]);
    set("MOCK_FABRIC_LACKS", refusal[1]);
    run_ranks(Launch::kThreads, 2, [&](const Group& group) {
      expect_error(ErrorCode::kSystem, refusal[2], [&] { const Link link(group); });
    });
  }
}

}  // namespace
}  // namespace expertway::test
