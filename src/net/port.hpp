// The network as a kernel sees it. It has one operation: write these bytes, and raise this counter once they are
// visible. Writes may land in any order, and a counter vouches only for its own write.
#pragma once

#include <cstdint>

#include "core/atomics.hpp"
#include "expertway/options.hpp"

namespace expertway::net {

inline constexpr int kRings = 8;
inline constexpr int kRingCommands = 1024;
inline constexpr int kCounters = 64;  // That each rank has for each other.
/// Nothing more will come from that rank. It says so itself, or a proxy that survives broken links does.
inline constexpr int kLostCounter = kCounters - 1;
inline constexpr int kWriteUnit = 16;
inline constexpr int kMostAmount = 15;
inline constexpr int64_t kMostRegionBytes = (int64_t{kWriteUnit} << 28U) - kWriteUnit;

/// Offsets are in the two ranks' regions. They and `bytes` are multiples of `kWriteUnit`. No bytes is a bare signal.
struct Write {
  int peer;
  int counter;
  int amount = 1;
  int64_t from = 0;
  int64_t to = 0;
  int64_t bytes = 0;
};

/// A `Write` in a ring. The lap in `control` tells it from the place's last command, so nothing is ever cleared.
struct alignas(16) Command {
  uint64_t offsets;
  uint64_t control;

  static constexpr unsigned kLapShift = 48;
  static_assert(kMaxRanks <= 1024 && kCounters <= 64);

  /// Never equal to the lap before, nor zero on the first.
  EXPERTWAY_SHARED static uint64_t lap_of(uint64_t ticket) { return (ticket / kRingCommands + 1) % (1U << 16U); }

  EXPERTWAY_SHARED static Command pack(const Write& write, uint64_t ticket) {
    const auto units = [](int64_t bytes) { return static_cast<uint64_t>(bytes) / kWriteUnit; };
    return {units(write.from) << 32U | units(write.to),
            lap_of(ticket) << kLapShift | static_cast<uint64_t>(write.amount) << 44U |
                static_cast<uint64_t>(write.counter) << 38U | static_cast<uint64_t>(write.peer) << 28U |
                units(write.bytes)};
  }

  [[nodiscard]] Write unpack() const {
    const auto field = [](uint64_t word, unsigned first, unsigned bits) {
      return static_cast<int64_t>(word >> first & ((uint64_t{1} << bits) - 1));
    };
    return {.peer = static_cast<int>(field(control, 28, 10)),
            .counter = static_cast<int>(field(control, 38, 6)),
            .amount = static_cast<int>(field(control, 44, 4)),
            .from = field(offsets, 32, 32) * kWriteUnit,
            .to = field(offsets, 0, 32) * kWriteUnit,
            .bytes = field(control, 0, 28) * kWriteUnit};
  }
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.

/// Why a rank gave up. The network carries it without reading it.
struct Notice {
  uint64_t words[8];
};

/// The values of `Board::heard`.
enum Heard : uint8_t { kNothing, kNotice, kBrokenLink };

/// Zero-filled host memory that the kernels share with the proxy.
struct Board {
  struct alignas(128) Ring {
    Command commands[kRingCommands];
    alignas(128) uint64_t taken;  // Commands that the proxy has copied out, in order.
  };

  Ring rings[kRings];
  // By sender. The proxy adds with a release. The owner may store zero when nothing is on its way to a counter.
  alignas(128) uint64_t counters[kMaxRanks][kCounters];

  // Released once `outgoing` is complete. The proxy then sends that to every rank on another node.
  alignas(128) uint64_t raised;
  Notice outgoing;
  // The proxy releases it at most once, after `incoming` or `broken_peer`.
  alignas(128) uint64_t heard;
  Notice incoming;
  int32_t broken_peer;
};

/// Zero-filled memory of the posting device, so that a post seldom has to read the host's.
struct Tickets {
  struct alignas(128) Ring {
    uint64_t claimed;
    uint64_t known_taken;
  };

  Ring rings[kRings];
};
// NOLINTEND(*-avoid-c-arrays)

/// Any thread may post to any ring: `claim` a ticket, wait until `has_room`, then `publish`.
struct Port {
  Board* board;
  Tickets* tickets;

  [[nodiscard]] EXPERTWAY_SHARED uint64_t claim(int ring) const { return fetch_add(&tickets->rings[ring].claimed, 1); }

  [[nodiscard]] EXPERTWAY_SHARED bool has_room(int ring, uint64_t ticket) const {
    uint64_t* known = &tickets->rings[ring].known_taken;
    if (ticket < load_word(known) + kRingCommands) return true;
    // The proxy has read the place's last command. Partner: the proxy's store to `taken`.
    const uint64_t taken = load_acquire(&board->rings[ring].taken);
    store_word(known, taken);  // A slower thread may store an older value, which only costs another look.
    return ticket < taken + kRingCommands;
  }

  EXPERTWAY_SHARED void publish(int ring, uint64_t ticket, const Write& write) const {
    const Command command = Command::pack(write, ticket);
    Command& place = board->rings[ring].commands[ticket % kRingCommands];
    store_word(&place.offsets, command.offsets);
    // Publishes the command, and at system scope the bytes that it names. Partner: the proxy's load of `control`.
    store_release(&place.control, command.control);
  }

  /// Once this has been raised, the bytes of the writes that raised it may be read.
  [[nodiscard]] EXPERTWAY_SHARED uint64_t* counter(int sender, int index) const {
    return &board->counters[sender][index];
  }
};

}  // namespace expertway::net
