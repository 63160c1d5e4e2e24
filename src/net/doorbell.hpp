// Lets a thread sleep until its NICs or another thread have something for it.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "memory/system.hpp"

namespace expertway::net {

class Doorbell {
 public:
  Doorbell() : event_(check_system(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd")) {}

  /// It makes a system call only if the thread sleeps.
  void ring() {
    // Publishes what the caller has posted. Partner: the exchanges below, so a sleeper either sees it or is woken.
    if (state_.exchange(State::kRung, std::memory_order_acq_rel) == State::kAsleep) eventfd_write(event_.number(), 1);
  }

  /// Returns whether it has rung since the last call, in which case it does not sleep.
  bool sleep(std::vector<pollfd>& descriptors, std::chrono::nanoseconds longest) {
    bool rung = state_.exchange(State::kAsleep, std::memory_order_acq_rel) == State::kRung;
    if (!rung) {
      descriptors.push_back({event_.number(), POLLIN, 0});
      const timespec timeout{0, longest.count()};
      ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr);
      if (eventfd_t rings = 0; descriptors.back().revents != 0) eventfd_read(event_.number(), &rings);
    }
    rung |= state_.exchange(State::kAwake, std::memory_order_acq_rel) == State::kRung;
    return rung;
  }

 private:
  enum class State : uint8_t { kAwake, kAsleep, kRung };

  Descriptor event_;
  alignas(128) std::atomic<State> state_ = State::kAwake;
};

}  // namespace expertway::net
