// What a launch needs in order to reach other nodes.
//
// A rank then has a Desk after its window, and a region, which is all that the network can touch. The region has two
// lanes. Each holds manifests, then outboxes, then inboxes and stand-in slots. Outboxes never share bytes with the
// rest, whatever the call, because a rank can finish a call while its writes are still being read.
//
// An exchange that carries on uses all this within a node too, with every rank as a node of its own.
#pragma once

#include <cstdint>

#include "core/calls.hpp"
#include "cross/topology.hpp"
#include "net/port.hpp"
#include "net/proxy.hpp"

namespace expertway {

/// Rounds of a guest's rows that its relay has slots for.
inline constexpr int kStandInRounds = 2;

/// A call's header, then in a dispatch the home's count for every expert and rank.
struct alignas(kLineBytes) Manifest {
  // NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.
  uint32_t fields[kFieldCount];
  uint32_t counts[kMaxExperts + kMaxRanks];
  // NOLINTEND(*-avoid-c-arrays)
};

/// The network's counters, of which a rank has a set for each partner.
struct Counters {
  static constexpr int kPerLane = 3 + 2 * kWholeRounds;
  static constexpr int kFinished = 2 * kPerLane;  // The partner's finished calls. Not reset from here on.
  static constexpr int kPulses = kFinished + 1;
  static_assert(kPulses < net::kLostCounter);

  int first;  // Of a lane.

  [[nodiscard]] EXPERTWAY_SHARED int manifest() const { return first; }
  [[nodiscard]] EXPERTWAY_SHARED int credits(Direction direction) const { return first + 1 + direction; }
  [[nodiscard]] EXPERTWAY_SHARED int parcels(Direction direction, int place) const {
    return first + 3 + direction * kWholeRounds + place;
  }
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.
/// Where everything is. It changes only when ranks rejoin.
struct alignas(16) Directory {
  Topology topology;
  net::Port port;
  std::byte* regions[kMaxRanks];  // Null unless it is mapped.
  std::byte* exposed;             // `Proxy::exposed`.
  uint8_t in_proxy[kMaxRanks];    // Each rank's number in the group that connected the proxy.
};

/// A rank's own state. It is in the window only because that is the device's memory. All that changes when ranks
/// rejoin is here rather than in a launch's arguments, so that graphs stay valid.
struct Desk {
  /// How one rank's channels find out which is the last to be done with a parcel. That one sets it back to zero.
  struct Tallies {
    uint64_t packed;  // Channels in the upper half, and slots in the lower.
    uint64_t emptied;
  };

  Directory directory;
  uint64_t masked[kMaxRanks];
  uint64_t beat;  // Of the last pulse.
  uint64_t channels_done;
  net::Tickets tickets;
  Tallies tallies[2][kMaxRanks][kWholeRounds];  // By direction, link and place.
};
// NOLINTEND(*-avoid-c-arrays)

/// A parcel is one round of one home for one site: an entry for each of the round's tokens, then the slots in use.
struct ParcelLayout {
  int64_t outboxes = 0;  // Offsets in a lane of the region.
  int64_t inboxes = 0;
  int64_t link_stride = 0;
  int64_t bytes = 0;
  int entry_words = 0;
  int entries_bytes = 0;
  int slot_bytes = 0;
  int slots = 0;
};

struct Crossing {
  net::Proxy* proxy = nullptr;  // For the host alone. Null if every partner is mapped.
  Desk* desk = nullptr;
  int64_t lane_bytes = 0;

  int64_t patience_ns = 0;  // After which a silent partner is masked. Zero unless the exchange carries on.
  Scratch<bool> gone;       // [ranks]
  // A launch that has one of these does nothing else.
  int to_mask = -1;
  int32_t* out_masked = nullptr;

  ParcelLayout parcels[2];  // NOLINT(*-avoid-c-arrays): by direction.
  // Combine: where a site's ranks leave their rows for a guest, in its relay's lane.
  int64_t stand_ins = 0;
  int stand_in_slots = 0;  // Per token.
  bool stand_in_per_rank = false;
  Scratch<int16_t> owners;  // [segment, ranks, topk]

  [[nodiscard]] EXPERTWAY_SHARED bool carries_on() const { return patience_ns != 0; }
};

template <class AnyCall>
struct Crossed : AnyCall {
  Crossing crossing;
};

/// The Team of a launch that has peers on other nodes.
template <class Team>
class CrossingTeam : public Team {
 public:
  static constexpr bool kCrosses = true;

  /// `directory` is the desk's, or a copy that is nearer.
  template <class... Arguments>
  EXPERTWAY_SHARED CrossingTeam(const Crossing& crossing, const Directory& directory, Arguments&... arguments)
      : Team(arguments...), crossing_(crossing), directory_(directory) {}

  [[nodiscard]] EXPERTWAY_SHARED const Crossing& crossing() const { return crossing_; }
  [[nodiscard]] EXPERTWAY_SHARED const Directory& directory() const { return directory_; }
  [[nodiscard]] EXPERTWAY_SHARED const Topology& topology() const { return directory_.topology; }

  EXPERTWAY_SHARED bool pause(uint32_t spins) {
#ifndef __CUDA_ARCH__
    if (crossing_.proxy != nullptr) crossing_.proxy->help();
#endif
    return Team::pause(spins);
  }

 private:
  const Crossing& crossing_;
  const Directory& directory_;
};

}  // namespace expertway
