#include "cross/topology.hpp"

#include <algorithm>

namespace expertway {
namespace {

using Ranks = std::vector<int>;

/// The sites of all nodes, and who is whose relay.
class Sites {
 public:
  Sites(const std::vector<int>& nodes, Mode mode) : nodes_(nodes), members_(std::ranges::max(nodes) + 1) {
    for (int rank = 0; rank < std::ssize(nodes); ++rank) members_[nodes[rank]].push_back(rank);
    for (const Ranks& node : members_) {
      if (mode == Mode::kRelay) {
        sites_.push_back(node);
      } else {
        for (const int rank : node) sites_.push_back({rank});
      }
    }
  }

  [[nodiscard]] const std::vector<Ranks>& all() const { return sites_; }
  [[nodiscard]] const Ranks& neighbours(int rank) const { return members_[nodes_[rank]]; }
  [[nodiscard]] bool apart(int rank, int other) const { return nodes_[rank] != nodes_[other]; }

  /// The ranks on other nodes than `rank`'s, node by node.
  [[nodiscard]] Ranks remote(int rank) const {
    Ranks ranks;
    for (const Ranks& node : members_) {
      if (apart(rank, node[0])) ranks.insert(ranks.end(), node.begin(), node.end());
    }
    return ranks;
  }

  /// A site deals its remote homes to its ranks in turn. Between equal nodes that pairs ranks of the same seat, whose
  /// NICs are on the same rail. Returns the relay, and the home's number among its guests.
  [[nodiscard]] std::pair<int, int> relay(const Ranks& site, int home) const {
    const int turn = position(remote(site[0]), home);
    const auto size = static_cast<int>(site.size());
    return {site[turn % size], turn / size};
  }

  /// Among the sites on other nodes than `home`'s.
  [[nodiscard]] int number(const Ranks& site, int home) const {
    const auto* const first = sites_.data();
    return static_cast<int>(std::count_if(first, &site, [&](const Ranks& other) { return apart(home, other[0]); }));
  }

  static int position(const Ranks& ranks, int rank) {
    return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
  }

 private:
  std::vector<int> nodes_;
  std::vector<Ranks> members_;
  std::vector<Ranks> sites_;
};

uint8_t byte(int value) { return static_cast<uint8_t>(value); }

void add_link(Topology& topology, Direction direction, int rank, int index_there) {
  topology.links[direction][topology.link_count[direction]++] = {byte(rank), byte(index_there)};
  const uint8_t* first = &topology.partners[0];
  if (std::count(first, first + topology.partner_count, rank) == 0) {
    topology.partners[topology.partner_count++] = byte(rank);
  }
}

}  // namespace

Topology plan_topology(const std::vector<int>& nodes, Mode mode, int rank) {
  const Sites sites(nodes, mode);
  const auto seat = [&](int peer) { return Sites::position(sites.neighbours(peer), peer); };
  const Ranks& own =
      *std::ranges::find_if(sites.all(), [&](const Ranks& site) { return std::ranges::count(site, rank); });
  Topology topology{};
  topology.relays = own.size() > 1;
  for (const int neighbour : sites.neighbours(rank)) topology.neighbours[topology.neighbour_count++] = byte(neighbour);

  for (const Ranks& site : sites.all()) {
    const bool remote = sites.apart(rank, site[0]);
    for (const int peer : site) {
      const auto [relay, guest] = remote ? sites.relay(own, peer) : std::pair(peer, 0);
      topology.peers[peer] = {.window = static_cast<int16_t>(rank + seat(relay) - seat(rank)),
                              .relay = byte(relay),
                              .seat = byte(seat(peer)),
                              .leader = byte(site[0]),
                              .guest = byte(guest),
                              .site = byte(topology.link_count[kOutward]),
                              .remote = remote};
      if (remote && relay == rank) add_link(topology, kHomeward, peer, sites.number(own, peer));
    }
    if (!remote) continue;
    const auto [relay, guest] = sites.relay(site, rank);
    add_link(topology, kOutward, relay, guest);
  }
  return topology;
}

Extent extent_of(const std::vector<int>& nodes, Mode mode) {
  const Sites sites(nodes, mode);
  Extent extent;
  for (const Ranks& site : sites.all()) {
    const auto size = static_cast<int>(site.size());
    const auto apart = [&](const Ranks& other) { return sites.apart(site[0], other[0]); };
    extent.sites = std::max(extent.sites, static_cast<int>(std::ranges::count_if(sites.all(), apart)));
    extent.guests = std::max(extent.guests, divide_up(static_cast<int>(sites.remote(site[0]).size()), size));
    extent.site_ranks = std::max(extent.site_ranks, size);
    extent.node_ranks = std::max(extent.node_ranks, static_cast<int>(sites.neighbours(site[0]).size()));
  }
  return extent;
}

}  // namespace expertway
