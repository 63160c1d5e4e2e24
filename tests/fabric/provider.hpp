// What tells one provider from another.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace mock_fabric {

enum class GpuMemory : uint8_t { kNone, kDirect, kFlush };
enum class Delivery : uint8_t { kKept, kIgnored, kRefused };  // What becomes of FI_DELIVERY_COMPLETE.

struct Provider {
  std::string_view name;
  std::string_view fabric;
  std::string_view nic_format;
  uint32_t address_format = 0;
  size_t address_bytes = 0;
  uint64_t caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_WRITE | FI_REMOTE_WRITE | FI_LOCAL_COMM | FI_REMOTE_COMM;
  uint64_t mode = 0;
  uint64_t optional_mode = 0;
  int mr_mode = 0;
  int optional_mr_mode = 0;
  uint64_t orders = 0;  // Each holds only if it is requested.
  Delivery delivery = Delivery::kKept;
  size_t largest_transfer = 0;
  size_t inject_bytes = 0;
  size_t depth = 0;  // Far below a real NIC's, so that small tests fill the queue.
  bool has_wait_descriptor = true;
  bool guards_completion_queue = false;
  bool target_needs_address = false;  // The target of a transfer must have inserted the initiator's address too.

  // From the environment.
  uint64_t seed = 1;
  int nics = 1;
  GpuMemory gpu = GpuMemory::kNone;
};

inline constexpr size_t kKeyBytes = 4;
inline constexpr size_t kLargestQueue = 1024;

/// Those that the environment asks for, in the order of `fi_getinfo`.
std::vector<Provider> read_providers();

}  // namespace mock_fabric
