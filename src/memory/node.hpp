// Which ranks are near enough to map each other's memory.
#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "expertway/options.hpp"

namespace expertway {

/// Where a rank runs. The fields are zero-terminated text.
struct Place {
  using Text = std::array<char, 128>;
  Text node{};  // EXPERTWAY_NODE, if it is set.
  Text host{};  // Only for messages: containers of one machine can have different host names.
  Text boot_id{};
  Text network_namespace{};

  /// Whether the two can pass descriptors to each other.
  [[nodiscard]] bool same_host(const Place& other) const {
    return boot_id == other.boot_id && network_namespace == other.network_namespace;
  }
  /// A `fabric` is NVLink between hosts.
  [[nodiscard]] bool same_node(const Place& other, bool fabric) const {
    return node == other.node && (fabric || same_host(other));
  }
};

/// Collective.
std::vector<Place> gather_places(const Group& group);

/// Collective. Each rank's node, numbered from zero in the order of their first ranks.
std::vector<int> find_nodes(const Group& group, Device device);

/// Collective. Runs `step` with the ranks of this one's node as a group. If it throws on any rank, all throw.
void within_node(const Group& group, const std::vector<int>& nodes, const std::function<void(const Group&)>& step);

/// Throws unless all ranks are on one node.
void require_one_node(const std::vector<Place>& places, bool fabric);

[[noreturn]] void raise_unreachable(int rank, int peer, std::string_view reason);

}  // namespace expertway
