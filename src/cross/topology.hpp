// One rank's view of the ranks on other nodes.
//
// A site is the ranks that share one copy of a token: a node in relay mode, or one rank in direct mode. Each remote
// home sends that copy to one of the site's ranks, its relay, and is that rank's guest.
#pragma once

#include <cstdint>
#include <vector>

#include "core/portable.hpp"
#include "expertway/options.hpp"

namespace expertway {

/// Parcels go outward from a home to its relays, and homeward from those.
enum Direction : uint8_t { kOutward, kHomeward };

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.
struct Topology {
  struct alignas(8) Peer {
    int16_t window;  // `Call::control`'s index for the window that holds this home's tokens on our node.
    uint8_t relay;   // The rank of that window.
    uint8_t seat;    // Within its own node.
    uint8_t leader;  // The lowest rank of its site, by which the site's sum is ordered.
    uint8_t guest;   // If remote: among its relay's guests.
    uint8_t site;    // If remote: among our sites.
    bool remote;
  };

  /// Another rank that this one writes to.
  struct Link {
    uint8_t rank;
    uint8_t index_there;  // Of the same link, in that rank's list for the other direction.
  };

  Peer peers[kMaxRanks];
  uint8_t neighbours[kMaxRanks];  // The ranks of this node, by seat.
  uint8_t partners[kMaxRanks];    // The ranks of all links, once each.
  Link links[2][kMaxRanks];       // By the direction in which this rank sends: its sites' relays, and its guests.
  int link_count[2];
  int neighbour_count;
  int partner_count;
  bool relays;  // This rank's site has other ranks.
};
// NOLINTEND(*-avoid-c-arrays)

/// The largest sizes on any rank. Buffers are laid out by these, so that their offsets are the same everywhere.
struct Extent {
  int sites = 1;  // Even for a rank that is alone, so that sizes can be divided by them.
  int guests = 1;
  int site_ranks = 0;
  int node_ranks = 0;
};

/// `nodes` gives each rank's node, numbered from zero in the order of their first ranks.
Topology plan_topology(const std::vector<int>& nodes, Mode mode, int rank);
Extent extent_of(const std::vector<int>& nodes, Mode mode);

}  // namespace expertway
