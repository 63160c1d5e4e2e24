#include "net/topology.hpp"

#include <hwloc.h>

#include <algorithm>
#include <memory>
#include <mutex>

namespace expertway::net {
namespace {

constexpr unsigned kNvidia = 0x10de;
constexpr unsigned kDisplayClass = 0x03;  // NVSwitches have the same vendor, but are bridges.

/// Failures are ignored: they only make the loading slower.
void narrow_down(hwloc_topology_t machine, bool with_names) {
  // Linux alone knows enough. x86 would move this thread to every core, and the others would start GPU drivers.
  for (const char* component : {"x86", "pci", "cuda", "nvml", "opencl", "gl", "rsmi", "levelzero"}) {
    hwloc_topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  // Ranks that are confined to different cores must still see the same machine.
  unsigned long flags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED;
#if HWLOC_API_VERSION >= 0x00020800
  flags |= HWLOC_TOPOLOGY_FLAG_NO_DISTANCES | HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS | HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS;
#endif
  hwloc_topology_set_flags(machine, flags);
  hwloc_topology_set_cache_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_type_filter(machine, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_io_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (!with_names) hwloc_topology_set_type_filter(machine, HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_NONE);
}

PciDevice describe(const hwloc_obj& object) {
  const auto& pci = object.attr->pcidev;
  PciDevice device;
  device.address = {pci.domain, pci.bus, pci.dev, pci.func};
  device.is_gpu = pci.vendor_id == kNvidia && pci.class_id >> 8U == kDisplayClass;
  device.link_speed = pci.linkspeed;
  for (const hwloc_obj* above = object.parent; above->parent != nullptr; above = above->parent) {
    const bool bridge = above->type == HWLOC_OBJ_BRIDGE;
    // Traffic between a host bridge's ports crosses the CPU, so sharing one is no nearer than sharing a NUMA node.
    if (bridge && above->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST) continue;
    device.path.push_back(above->gp_index);
    if (!bridge) ++device.cpu_steps;
  }
  std::ranges::reverse(device.path);
  for (const hwloc_obj* child = object.io_first_child; child != nullptr; child = child->next_sibling) {
    if (child->name != nullptr) device.names.emplace_back(child->name);
  }
  return device;
}

}  // namespace

Topology read_topology(bool with_names) {
  // Ranks can be threads, and hwloc calls libudev, which is not thread-safe.
  static std::mutex loading;
  const std::scoped_lock lock(loading);
  hwloc_topology_t machine = nullptr;
  if (hwloc_topology_init(&machine) != 0) return {};
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(machine, hwloc_topology_destroy);
  narrow_down(machine, with_names);
  if (hwloc_topology_load(machine) != 0) return {};

  Topology devices;
  for (hwloc_obj_t object = nullptr; (object = hwloc_get_next_pcidev(machine, object)) != nullptr;) {
    devices.push_back(describe(*object));
  }
  std::ranges::sort(devices, {}, &PciDevice::address);
  return devices;
}

}  // namespace expertway::net
