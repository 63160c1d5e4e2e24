#include "memory/node.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <string>

#include "core/collective.hpp"
#include "core/environment.hpp"
#include "core/require.hpp"

namespace expertway {
namespace {

// What a sandbox hides stays empty, and so equal. Ranks that are apart after all then fail to connect.
Place this_place() {
  constexpr size_t kLongest = sizeof(Place::Text) - 1;
  Place place;
  if (const auto variable = Variable::read("EXPERTWAY_NODE")) {
    const std::string_view node = variable->value;
    require(node.size() <= kLongest, "EXPERTWAY_NODE has {} characters; the limit is {}", node.size(), kLongest);
    node.copy(place.node.data(), kLongest);
  }
  gethostname(place.host.data(), kLongest);
  std::ifstream("/proc/sys/kernel/random/boot_id").getline(place.boot_id.data(), kLongest);
  [[maybe_unused]] const ssize_t length = readlink("/proc/self/ns/net", place.network_namespace.data(), kLongest);
  return place;
}

std::string difference(const Place& a, const Place& b) {
  if (a.node != b.node) return fmt::format("their EXPERTWAY_NODE is '{}' and '{}'", a.node.data(), b.node.data());
  if (a.boot_id != b.boot_id)
    return fmt::format("they are on different hosts, {} and {}", a.host.data(), b.host.data());
  return fmt::format("they are in different network namespaces, {} and {}", a.network_namespace.data(),
                     b.network_namespace.data());
}

/// One all-gather of every node at once. Ranks that have no more to gather pass no bytes. Returns whether any had.
bool gather_by_node(const Group& group, const std::vector<int>& nodes, const void* mine, void* ours, size_t bytes) {
  const size_t most = std::ranges::max(gather(group, bytes));
  if (most == 0) return false;
  std::vector<std::byte> padded(most);
  std::vector<std::byte> everyones(most * group.size);
  std::copy_n(static_cast<const std::byte*>(mine), bytes, padded.data());
  group.all_gather(padded.data(), everyones.data(), most);
  auto* next = static_cast<std::byte*>(ours);
  for (int rank = 0; rank < group.size; ++rank) {
    if (nodes[rank] == nodes[group.rank]) next = std::copy_n(&everyones[rank * most], bytes, next);
  }
  return true;
}

}  // namespace

std::vector<Place> gather_places(const Group& group) {
  Place mine;
  together(group, [&] { mine = this_place(); });
  return gather(group, mine);
}

std::vector<int> find_nodes(const Group& group, Device device) {
  const std::vector<Place> places = gather_places(group);
  std::vector<int> nodes(group.size);
  int count = 0;
  for (int rank = 0; rank < group.size; ++rank) {
    const Place& place = places[rank];
    // GPUs on several hosts are one node if the user names it.
    const bool fabric = device != kCpu && place.node[0] != '\0';
    const auto first = std::ranges::find_if(places, [&](const Place& other) { return place.same_node(other, fabric); });
    nodes[rank] = &*first == &place ? count++ : nodes[first - places.begin()];
  }
  return nodes;
}

void within_node(const Group& group, const std::vector<int>& nodes, const std::function<void(const Group&)>& step) {
  if (std::ranges::max(nodes) == 0) return step(group);
  const int node = nodes[group.rank];
  const Group ours{static_cast<int>(std::count(nodes.begin(), nodes.begin() + group.rank, node)),
                   static_cast<int>(std::ranges::count(nodes, node)),
                   [&](const void* mine, void* all, size_t bytes) { gather_by_node(group, nodes, mine, all, bytes); }};
  // Nodes take different numbers of steps, so each stays until the last is done.
  const auto see_others_out = [&] {
    while (gather_by_node(group, nodes, nullptr, nullptr, 0)) {
    }
  };
  together(group, [&] {
    try {
      step(ours);
    } catch (const std::exception& error) {
      see_others_out();
      raise(ErrorCode::kSystem, "on node {}, counting only its ranks, {}", node, error.what());
    }
    see_others_out();
  });
}

void require_one_node(const std::vector<Place>& places, bool fabric) {
  for (int rank = 1; rank < std::ssize(places); ++rank) {
    if (!places[0].same_node(places[rank], fabric)) raise_unreachable(0, rank, difference(places[0], places[rank]));
  }
}

void raise_unreachable(int rank, int peer, std::string_view reason) {
  raise(ErrorCode::kSystem,
        "ranks {} and {} cannot map each other's memory: {}. Ranks with different values of EXPERTWAY_NODE use the "
        "network instead",
        rank, peer, reason);
}

}  // namespace expertway
