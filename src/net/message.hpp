// The small messages between proxies. Nothing in one that has arrived is trusted until it has been checked.
#pragma once

#include <cstdint>

#include "net/port.hpp"

namespace expertway::net {

enum class Kind : uint32_t {
  kSignal,
  kNotice,
  kHello,    // Makes the provider connect.
  kGoodbye,  // The sender is closing, and wants no more signals.
};

/// Says that one piece of a command has landed.
struct Signal {
  uint64_t command;  // The sender's number for it, which its pieces share.
  uint64_t to;
  uint64_t bytes;
  uint32_t pieces;
  uint16_t counter;
  uint16_t amount;
};

struct Message {
  uint64_t token;  // The receiver's. An address can pass to another exchange while late credits are still sent to it.
  Kind kind;
  uint32_t sender;
  union {
    Notice notice;
    Signal signal;
  };
};

}  // namespace expertway::net
