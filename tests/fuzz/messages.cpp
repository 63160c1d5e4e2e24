// Any run of messages reaches a proxy, whose board must then agree with a plain model of the rules.
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <vector>

#include "core/fault.hpp"
#include "net/receiver.hpp"
#include "target.hpp"

namespace expertway::fuzz {
namespace {

using net::Kind;
using net::Message;
using net::Signal;

// This is rank 0 of five. Ranks 1 and 2 are its partners, 3 is on their node, and 4 on its own.
constexpr uint32_t kRanks = 5;
constexpr uint64_t kBytes = 240;

struct Model {
  /// Returns whether the message is a goodbye that counts.
  bool accept(const Message& message) {
    const Signal& signal = message.signal;
    if (message.sender < 1 || message.sender > 3 || static_cast<uint32_t>(message.kind) > 3) return refuse();
    if (message.kind == Kind::kNotice && heard == net::kNothing) heard = net::kNotice;
    if (message.kind != Kind::kSignal) return message.kind == Kind::kGoodbye;

    if (message.sender == 3 || signal.counter > 63 || signal.amount > 15 || signal.pieces == 0) return refuse();
    if (signal.to > kBytes || signal.bytes > kBytes || signal.to + signal.bytes > kBytes) return refuse();
    if (signal.bytes > 0 && signal.pieces > 1) {
      uint32_t& seen = pieces[{message.sender, signal.command}];
      if (++seen < signal.pieces) return false;
      seen = 0;
    }
    counters[message.sender][signal.counter] += signal.amount;
    total += signal.amount;
    return false;
  }

  bool refuse() {
    if (heard == net::kNothing) heard = net::kBrokenLink;
    refused = true;
    return false;
  }

  net::Heard heard = net::kNothing;
  bool refused = false;
  std::array<std::array<uint64_t, net::kCounters>, kMaxRanks> counters{};
  std::map<std::pair<uint32_t, uint64_t>, uint32_t> pieces;
  uint64_t total = 0;
};

net::Notice next_notice(Input& input) {
  auto notice = input.any<net::Notice>();
  if (input.one_in(2)) return notice;
  using Limits = std::numeric_limits<int64_t>;
  constexpr auto kNumbers = std::to_array<int64_t>({0, 1, -1, 20, Limits::min(), Limits::max()});
  const Fault fault{static_cast<Problem>(input.below(9)), input.below(kRanks), input.below(kFieldCount + 2) - 1,
                    input.among(kNumbers), input.among(kNumbers)};
  std::memcpy(&notice, &fault, sizeof(fault));
  return notice;
}

/// Mostly valid, since a wholly random message never gets past the first check.
Message next_message(Input& input, uint64_t token) {
  Message message{token, Kind::kSignal, static_cast<uint32_t>(1 + input.below(2)), {}};
  if (input.one_in(8)) {
    message.kind = static_cast<Kind>(input.below(5));
    message.sender = input.below(kRanks + 1);
    message.notice = next_notice(input);
    return message;
  }
  Signal& signal = message.signal = {};
  signal.command = input.below(3);
  signal.to = input.below(kBytes + 1);
  signal.bytes = input.below(kBytes + 1 - signal.to);
  signal.pieces = 1 + input.below(3);
  signal.counter = static_cast<uint16_t>(input.below(net::kCounters));
  signal.amount = static_cast<uint16_t>(input.below(net::kMostAmount + 1));
  if (input.one_in(16)) signal.to = input.among(std::array{kBytes + 1 - signal.bytes, 0 - signal.bytes});
  while (input.one_in(8)) {
    auto* bytes = reinterpret_cast<uint8_t*>(&message);
    const int place = input.below(offsetof(Message, signal) + sizeof(Signal));
    bytes[place] ^= input.any<uint8_t>();
  }
  return message;
}

/// The kernels pass a notice on unread, and the host words it.
void describe_notice(const net::Notice& notice) {
  Failure failure{};
  std::memcpy(&failure, &notice, sizeof(failure));
  const ErrorCode code = describe(failure, 0).code();
  insist(code != ErrorCode::kInvalidArgument && code != ErrorCode::kSystem, "a notice ends the exchange");
}

}  // namespace

bool try_input(Input input) {
  std::vector<std::byte> region(kBytes);
  net::Hub hub({0, kRanks}, {region.data(), kBytes, nullptr, {1, 2}, {1, 2, 3}, std::chrono::seconds(1)});
  net::Receiver receiver(hub);

  const net::Board& board = hub.board();
  Model model;
  while (!input.empty()) {
    const Message message = next_message(input, hub.token);
    const bool goodbye = message.token == hub.token && model.accept(message);
    insist(receiver.accept(message) == (goodbye ? std::optional<int>(message.sender) : std::nullopt),
           "only a peer's goodbye is reported");
    receiver.raise_counters();
    uint64_t total = 0;
    for (const auto& counters : std::span(board.counters).first(kRanks)) {
      total = std::reduce(std::begin(counters), std::end(counters), total);
    }
    insist(total == model.total, "a counter is raised when its last piece has landed");
  }

  insist(std::memcmp(&board.counters, &model.counters, sizeof(board.counters)) == 0,
         "each whole, valid command raises its counter once");
  insist(board.heard == model.heard, "the first notice or bad message reaches the board");
  insist(hub.breakage().empty() != model.refused, "a bad message is given as the cause");
  insist(static_cast<uint32_t>(board.broken_peer) < kRanks, "the broken link is to a rank");
  if (board.heard == net::kNotice) describe_notice(board.incoming);
  return !model.refused;
}

}  // namespace expertway::fuzz
