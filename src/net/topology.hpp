// Where a machine's PCI devices sit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "net/gpu.hpp"

namespace expertway::net {

struct PciDevice {
  PciAddress address;
  bool is_gpu = false;   // One of NVIDIA's.
  float link_speed = 0;  // In GB/s. Zero if unknown.
  /// What lies above it, from the top down: its package and NUMA node where those are known, then PCI bridges. The
  /// longer the start that two paths share, the nearer the devices.
  std::vector<uint64_t> path;
  size_t cpu_steps = 0;            // How many of the path's steps are parts of a CPU.
  std::vector<std::string> names;  // The kernel's, such as "mlx5_0" and "eth0".
};

/// In PCI order.
using Topology = std::vector<PciDevice>;

/// The whole machine, whatever this process is confined to. Empty if it cannot be read. Names take longer to find.
Topology read_topology(bool with_names);

}  // namespace expertway::net
