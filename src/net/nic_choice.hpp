// Which of a machine's NICs a rank uses.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "net/gpu.hpp"
#include "net/settings.hpp"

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

/// Reads the machine's topology with hwloc. Throws if the settings cannot be followed.
NicChoice choose_nics(const std::vector<Nic>& offered, const NicUser& user, const Settings& settings);

}  // namespace expertway::net
