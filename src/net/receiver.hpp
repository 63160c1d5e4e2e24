// Checks the messages that reach one thread, and turns them into counters and notices on the board.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "net/hub.hpp"
#include "net/message.hpp"
#include "net/staging.hpp"

namespace expertway::net {

class Receiver {
 public:
  Receiver(Hub& hub, Staging& staging) : hub_(hub), staging_(staging) {}

  /// Returns the sender if the message is its goodbye.
  std::optional<int> accept(const Message& message);
  /// Raises the counters whose bytes are visible, or can be made so. Returns whether there were any.
  bool raise_counters();

 private:
  struct Arrival {
    uint64_t* counter;
    uint64_t amount;
    uint64_t copies;  // That must have ended.
  };

  void accept_signal(uint32_t sender, const Signal& signal);

  Hub& hub_;
  Staging& staging_;
  std::map<std::pair<uint32_t, uint64_t>, uint32_t> pieces_seen_;  // By sender and command.
  std::deque<Arrival> arrivals_;
};

}  // namespace expertway::net
