// The network's environment variables.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace expertway::net {

/// Which NICs each GPU uses.
struct NicMap {
  std::string variable;                          // Where it came from, for messages.
  std::map<int, std::vector<std::string>> nics;  // By physical GPU, in PCI order. For CPU tensors, by rank of the host.
};

struct Settings {
  std::string library = "libfabric.so.1";  // EXPERTWAY_LIBFABRIC
  std::string provider;                    // EXPERTWAY_PROVIDER: "verbs", "efa", "cxi", "tcp", or empty to choose.
  std::optional<NicMap> nic_map;           // EXPERTWAY_NIC_MAP, or else DEEP_EP_DEVICE_TO_HCA_MAPPING.
  std::vector<std::string> nics;           // EXPERTWAY_NICS: choose only among these devices or interfaces.
  std::optional<int> traffic_class;        // EXPERTWAY_TRAFFIC_CLASS: the IP header's byte, 0 to 255.
  int threads = 1;                         // EXPERTWAY_PROXY_THREADS: 1 to `kRings`.
  bool staged = false;                     // EXPERTWAY_STAGED: keep the NICs away from the region.
};

/// Throws an error that names the variable and its value.
Settings read_settings();

}  // namespace expertway::net
