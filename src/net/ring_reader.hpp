// The proxy's end of one command ring.
#pragma once

#include <cstdint>

#include "net/port.hpp"

namespace expertway::net {

class RingReader {
 public:
  /// Before anything is posted. The ring is made to look as if `first_ticket` commands had been through it.
  RingReader(Board::Ring& ring, uint64_t first_ticket) : ring_(&ring), taken_(first_ticket) {
    for (uint64_t ticket = first_ticket - kRingCommands; ticket != first_ticket; ++ticket) {
      place_of(ticket).control = Command::lap_of(ticket) << Command::kLapShift;
    }
    ring.taken = first_ticket;
  }

  /// Passes a batch of commands to `consume`, in order, and returns how many.
  template <class Consume>
  int take(Consume&& consume) {
    int count = 0;
    for (; count < kRingCommands / 4; ++count, ++taken_) {
      const uint64_t control = control_of(taken_);
      if (!is_for(control, taken_)) break;
      consume(Command{load_word(&place_of(taken_).offsets), control}.unpack());
    }
    // Gives the places back, once for the batch since posters read this word. Partner: `Port::has_room`.
    if (count > 0) store_release(&ring_->taken, taken_);
    return count;
  }

  [[nodiscard]] uint64_t taken() const { return taken_; }

  /// One past the last published ticket, which may lie behind some that are only claimed.
  [[nodiscard]] uint64_t published() const {
    uint64_t end = taken_ + kRingCommands;
    while (end != taken_ && !is_for(control_of(end - 1), end - 1)) --end;
    return end;
  }

 private:
  static bool is_for(uint64_t control, uint64_t ticket) {
    return control >> Command::kLapShift == Command::lap_of(ticket);
  }
  [[nodiscard]] Command& place_of(uint64_t ticket) const { return ring_->commands[ticket % kRingCommands]; }
  // Acquires the offsets and the bytes that they name. Partner: `Port::publish`.
  [[nodiscard]] uint64_t control_of(uint64_t ticket) const { return load_acquire(&place_of(ticket).control); }

  Board::Ring* ring_;
  uint64_t taken_;
};

}  // namespace expertway::net
