#include "queries.hpp"

#include <nanobind/stl/pair.h>

#include <utility>

#include "core/require.hpp"
#include "cross/network.hpp"
#include "gil.hpp"

#ifdef EXPERTWAY_WITH_NETWORK
#include "net/provider.hpp"
#endif

namespace expertway::python {
namespace {

namespace nb = nanobind;

std::pair<int64_t, int64_t> network_memory(int ranks, int ranks_per_node, bool relay, int64_t window_bytes) {
  require(ranks >= 1 && ranks <= kMaxRanks, "ranks is {}; expected 1 to {}", ranks, kMaxRanks);
  require(ranks_per_node >= 1, "ranks_per_node is {}; expected 1 or more", ranks_per_node);
  if (ranks <= ranks_per_node) return {0, 0};
  Members members;
  for (int rank = 0; rank < ranks; ++rank) members.nodes.push_back(rank / ranks_per_node);
  Config config;
  config.size = ranks;
  config.mode = relay ? Mode::kRelay : Mode::kDirect;
  config.window_bytes = window_bytes;
  const Network network(members, config);
  return {network.region_bytes(), network.window_bytes() - network.region_bytes() - window_bytes};
}

bool has_network_device() {
#ifdef EXPERTWAY_WITH_NETWORK
  return without_gil([] { return net::has_device(net::read_settings()); });
#else
  return false;
#endif
}

}  // namespace

void bind_queries(nb::module_& module) {
  using nb::literals::operator""_a;
  module.def("network_memory", network_memory, "ranks"_a, "ranks_per_node"_a, "relay"_a, "window_bytes"_a);
  module.def("has_network_device", has_network_device);
}

}  // namespace expertway::python
