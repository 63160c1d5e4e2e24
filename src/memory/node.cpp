#include "memory/node.hpp"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "core/collective.hpp"
#include "core/require.hpp"

namespace expertway {
namespace {

// What a sandbox hides stays empty, and so equal. Ranks that are apart after all then fail to connect.
Place this_place() {
  constexpr size_t kLongest = sizeof(Place::Text) - 1;
  Place place;
  if (const char* variable = std::getenv("EXPERTWAY_NODE")) {
    const std::string_view node = variable;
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

}  // namespace

std::vector<Place> gather_places(const Group& group) {
  Place mine;
  together(group, [&] { mine = this_place(); });
  return gather(group, mine);
}

void require_one_node(const std::vector<Place>& places, bool fabric) {
  for (int rank = 1; rank < std::ssize(places); ++rank) {
    if (!places[0].same_node(places[rank], fabric)) raise_unreachable(0, rank, difference(places[0], places[rank]));
  }
}

void raise_unreachable(int rank, int peer, std::string_view reason) {
  raise(ErrorCode::kSystem,
        "ranks {} and {} cannot map each other's memory: {}. There is no network transport yet, so all ranks must be "
        "on one node",
        rank, peer, reason);
}

}  // namespace expertway
