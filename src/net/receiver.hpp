// Checks the messages that reach one thread, and turns them into counters and notices on the board.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "net/hub.hpp"
#include "net/message.hpp"

namespace expertway::net {

class Receiver {
 public:
  explicit Receiver(Hub& hub)
      : hub_(hub),
        flushes_(hub.config.gpu && !hub.staged() && hub.config.gpu->visibility() == Visibility::kAfterFlush) {}

  /// Returns the sender if the message is its goodbye.
  std::optional<int> accept(const Message& message);
  /// Raises the counters whose bytes have landed, after one flush if the GPU needs that. Returns whether there were
  /// any.
  bool raise_counters();

 private:
  struct Arrival {
    uint64_t* counter;
    uint64_t amount;
  };

  void accept_signal(uint32_t sender, const Signal& signal);

  Hub& hub_;
  bool flushes_;
  std::map<std::pair<uint32_t, uint64_t>, uint32_t> pieces_seen_;  // By sender and command.
  std::vector<Arrival> arrivals_;
};

}  // namespace expertway::net
