#include "net/receiver.hpp"

#include <fmt/format.h>

#include <atomic>

namespace expertway::net {
namespace {

void raise_counter(uint64_t* counter, uint64_t amount) {
  // Publishes the written bytes. Partner: a kernel's acquire of `Port::counter`.
  std::atomic_ref(*counter).fetch_add(amount, std::memory_order_release);
}

}  // namespace

std::optional<int> Receiver::accept(const Message& message) {
  if (message.token != hub_.token) return {};
  const auto sender = static_cast<int>(message.sender);
  if (message.sender >= kMaxRanks || !hub_.peers[message.sender] || message.kind > Kind::kGoodbye) {
    hub_.break_link(sender, fmt::format("a bad message arrived, of kind {} from rank {}",
                                        static_cast<uint32_t>(message.kind), message.sender));
    return {};
  }
  if (message.kind == Kind::kSignal) accept_signal(message.sender, message.signal);
  if (message.kind == Kind::kNotice) hub_.hear(message.notice);
  return message.kind == Kind::kGoodbye ? std::optional(sender) : std::nullopt;
}

void Receiver::accept_signal(uint32_t sender, const Signal& signal) {
  if (!hub_.is_partner(sender) || signal.counter >= kCounters || signal.amount > kMostAmount || signal.pieces == 0 ||
      !hub_.holds(signal.to, signal.bytes)) {
    hub_.break_link(
        static_cast<int>(sender),
        fmt::format("rank {} sent a bad signal: {} for counter {}, after {} bytes at {} as one of {} pieces", sender,
                    signal.amount, signal.counter, signal.bytes, signal.to, signal.pieces));
    return;
  }
  uint64_t* counter = &hub_.board().counters[sender][signal.counter];
  if (signal.bytes == 0) {
    raise_counter(counter, signal.amount);
    return;
  }
  if (signal.pieces > 1) {
    const std::pair command(sender, signal.command);
    if (++pieces_seen_[command] < signal.pieces) return;
    pieces_seen_.erase(command);
  }
  arrivals_.push_back({counter, signal.amount});
}

bool Receiver::raise_counters() {
  if (arrivals_.empty()) return false;
  if (flushes_) hub_.config.gpu->flush();
  for (const Arrival& arrival : arrivals_) raise_counter(arrival.counter, arrival.amount);
  arrivals_.clear();
  return true;
}

}  // namespace expertway::net
