// What a proxy makes of the messages that reach it. No network is involved.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "core/fault.hpp"
#include "net/receiver.hpp"

namespace expertway::test {
namespace {

using net::Kind;
using net::Message;
using net::Signal;

/// Rank 0 of four. Ranks 1 and 2 are its partners.
class Receiver : public testing::Test {
 protected:
  static constexpr uint64_t kBytes = 4096;

  [[nodiscard]] Message signal_from(uint32_t sender, const Signal& signal) const {
    Message message{hub.token, Kind::kSignal, sender, {}};
    message.signal = signal;
    return message;
  }

  void deliver(const Message& message) {
    receiver.accept(message);
    receiver.raise_counters();
  }

  [[nodiscard]] uint64_t total_count() const {
    uint64_t total = 0;
    for (const auto& of_sender : hub.board().counters) {
      for (const uint64_t count : of_sender) total += count;
    }
    return total;
  }

  std::array<std::byte, kBytes> region{};
  net::Hub hub{{0, 4}, {region.data(), kBytes, nullptr, {1, 2}, {1, 2, 3}, std::chrono::seconds(1)}};
  net::Receiver receiver{hub};
};

TEST_F(Receiver, RaisesACounterOnceAfterAllPieces) {
  // Two senders use the same number, which lies past 32 bits.
  const Signal piece{
      .command = uint64_t{1} << 40U, .to = kBytes - 16, .bytes = 16, .pieces = 3, .counter = 63, .amount = 5};
  Signal of_another_command = piece;
  of_another_command.command = 0;
  for (int round = 0; round < 2; ++round) {
    for (const Message& message : {signal_from(1, piece), signal_from(2, piece), signal_from(1, of_another_command)}) {
      deliver(message);
    }
  }
  EXPECT_EQ(total_count(), 0);
  deliver(signal_from(1, piece));
  EXPECT_EQ(hub.board().counters[1][63], 5);
  EXPECT_EQ(total_count(), 5);
}

TEST_F(Receiver, IgnoresWhatWasMeantForAnotherExchange) {
  Message stray = signal_from(1, {.pieces = 1, .amount = 1});
  ++stray.token;
  deliver(stray);
  stray.kind = Kind::kNotice;
  deliver(stray);
  stray.kind = Kind::kGoodbye;
  EXPECT_FALSE(receiver.accept(stray));
  EXPECT_EQ(total_count(), 0);
  EXPECT_EQ(hub.board().heard, net::kNothing);
}

TEST(Notice, IsWordedWithoutOverflow) {
  constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
  const auto words = [](const Fault& fault) { return std::string(describe({fault, 1, CallKind::kCombine}, 0).what()); };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "from -1 to -1", words({Problem::kBadId, 0, 0, 0, kLeast}));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "call -1", words({Problem::kMismatch, 0, kBatch, kLeast, 1}));
}

struct BadField {
  const char* name;
  void (*spoil)(Message&);
};

class BadMessage : public Receiver, public testing::WithParamInterface<BadField> {};

TEST_P(BadMessage, BreaksTheLinkAndRaisesNothing) {
  Message message = signal_from(1, {.bytes = 16, .pieces = 1, .amount = 1});
  deliver(message);
  ASSERT_EQ(hub.board().heard, net::kNothing);
  GetParam().spoil(message);
  deliver(message);
  EXPECT_EQ(total_count(), 1);
  EXPECT_EQ(hub.board().heard, net::kBrokenLink);
  EXPECT_EQ(hub.board().broken_peer, message.sender < 4 ? message.sender : 0);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "bad", hub.breakage());
}

INSTANTIATE_TEST_SUITE_P(
    Receiver, BadMessage,
    testing::Values(BadField{"Kind", [](Message& m) { m.kind = Kind{4}; }},
                    BadField{"Sender", [](Message& m) { m.sender = std::numeric_limits<uint32_t>::max(); }},
                    BadField{"NoPartner", [](Message& m) { m.sender = 3; }},
                    BadField{"NoticeFromItself", [](Message& m) { m = {m.token, Kind::kNotice, 0, {}}; }},
                    BadField{"Counter", [](Message& m) { m.signal.counter = net::kCounters; }},
                    BadField{"Amount", [](Message& m) { m.signal.amount = net::kMostAmount + 1; }},
                    BadField{"Pieces", [](Message& m) { m.signal.pieces = 0; }},
                    BadField{"End", [](Message& m) { m.signal.to = 4081; }},
                    BadField{"WrappingEnd", [](Message& m) { m.signal.to = ~uint64_t{7}; }}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace expertway::test
