// Memory that every rank of a node can read and write.
#pragma once

#include <cstddef>
#include <memory>

#include "expertway/options.hpp"

namespace expertway {

/// Every rank's zero-filled window, side by side in this process: rank r's starts at `base + r * stride`.
/// The mappings outlive the ranks that made the memory, and releasing them waits for nobody.
struct Windows {
  std::byte* base = nullptr;
  size_t stride = 0;
  std::shared_ptr<void> mapping;
};

// Both are collective, and throw on every rank if they fail on one. On return every rank has mapped every window.
Windows map_host_windows(const Group& group, size_t bytes);
/// `device` is current. With `for_nic`, a NIC can reach this rank's window if the GPU allows that.
Windows map_cuda_windows(const Group& group, Device device, size_t bytes, bool for_nic = false);

}  // namespace expertway
