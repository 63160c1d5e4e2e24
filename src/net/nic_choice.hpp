// Which of a machine's NICs a rank uses.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "net/gpu.hpp"
#include "net/settings.hpp"
#include "net/topology.hpp"

namespace expertway::net {

/// One that the chosen provider offers.
struct Nic {
  std::string name;  // libfabric's domain, such as "mlx5_0", "rdmap16s27-rdm" or "eth0".
  std::optional<PciAddress> pci;
};

struct NicUser {
  std::optional<PciAddress> gpu;  // None for CPU tensors.
  int host_rank = 0;              // Among the group's ranks on this machine.
  int host_ranks = 1;
};

struct NicChoice {
  std::vector<int> nics;  // Indices of the offered ones; at least one.
  std::string reason;
};

using TopologyReader = std::function<Topology(bool with_names)>;

/// Each rank decides alone, yet GPUs that are equally near the same NICs get different ones. Of several offers with one
/// name, the first stands for all. The topology is read only if the answer depends on it.
/// Throws if the settings cannot be followed.
NicChoice choose_nics(const std::vector<Nic>& offered, const NicUser& user, const Settings& settings,
                      const TopologyReader& read = read_topology);

}  // namespace expertway::net
