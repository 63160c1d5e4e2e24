// The layout of a rank's window: a Control block, then two lanes. Call n uses lane n % 2.
// A lane holds tagged words (headers, progress, counts, mailboxes) and then slots for rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/fault.hpp"
#include "core/portable.hpp"
#include "expertway/options.hpp"

namespace expertway {

inline constexpr int kMaxChannels = 256;
inline constexpr int kLineBytes = 128;

enum TrafficKind : uint8_t { kDispatchTraffic, kCombineTraffic, kRoutingTraffic, kTrafficKinds };

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.
struct alignas(kLineBytes) Control {
  // Written by peers.
  uint64_t finished[kMaxRanks];  // That rank has finished this many calls, so their lanes can be used again.
  uint64_t alarm;                // One more than a rank whose entry in `failures` is complete.
  Failure failures[kMaxRanks];

  // This rank's own. Call numbers live here, not in kernel arguments, so that graph replays advance them.
  alignas(kLineBytes) uint64_t started[kMaxChannels];  // Equal copies, so that no channel waits to change its own.
  uint64_t announced;                                  // The last value given to the peers' `finished`.
  uint64_t failed_channels;
  uint64_t traffic[kMaxRanks][kTrafficKinds];
};

/// Host memory through which a running call talks to the host.
struct Report {
  uint64_t failed;
  Failure failure;

  uint64_t counted;  // The serial number of the dispatch that the rest describes.
  int32_t rows;
  int32_t all_tokens;
  int32_t most_tokens;
  int32_t counts[kMaxExperts];
};
// NOLINTEND(*-avoid-c-arrays)

/// The top 16 bits of a tagged word name its call, so the word needs no flag and no clearing after use.
class Tag {
 public:
  static constexpr unsigned kPayloadBits = 48;
  static constexpr uint64_t kPayloadMask = (uint64_t{1} << kPayloadBits) - 1;

  Tag() = default;
  EXPERTWAY_SHARED explicit Tag(uint64_t call) : bits_(static_cast<uint32_t>(kCycle | call / 2 % kCycle)) {}

  [[nodiscard]] EXPERTWAY_SHARED uint64_t seal(uint64_t payload) const {
    return uint64_t{bits_} << kPayloadBits | payload;
  }
  [[nodiscard]] EXPERTWAY_SHARED bool matches(uint64_t word) const { return word >> kPayloadBits == bits_; }

  /// Tags repeat, so a lane's words are wiped twice per cycle: a word that lands just after one wipe meets the next.
  EXPERTWAY_SHARED static bool wipe_after(uint64_t call) { return (call / 2 + 1) % (kCycle / 2) == 0; }

 private:
  static constexpr uint64_t kCycle = 1U << 15U;  // Also the bit that keeps a tag from being zero.

  uint32_t bits_;
};

struct WindowLayout {
  int64_t lane_bytes = 0;
  int tagged_words = 0;

  /// The share of a lane for tagged words, if it is large: every rank has a mailbox in it.
  static int64_t tagged_bytes_for(int ranks) { return int64_t{smaller(larger(ranks, 8), 32)} << 17U; }

  static WindowLayout of(int64_t window_bytes, int ranks) {
    const int64_t lines = (window_bytes - static_cast<int64_t>(sizeof(Control))) / 2 / kLineBytes;
    const int64_t tagged_bytes = smaller(tagged_bytes_for(ranks), lines / 4 * kLineBytes);
    return {lines * kLineBytes, static_cast<int>(tagged_bytes / 8)};
  }

  [[nodiscard]] EXPERTWAY_SHARED int64_t lane_offset(uint64_t call) const {
    return static_cast<int64_t>(sizeof(Control)) + (call % 2 == 0 ? 0 : lane_bytes);
  }
  [[nodiscard]] EXPERTWAY_SHARED int64_t tagged_bytes() const { return int64_t{tagged_words} * 8; }
};

}  // namespace expertway
