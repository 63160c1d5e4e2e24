// A libfabric for tests, between the processes and threads of one machine. It has the registration and addressing
// rules of a real provider, and the weakest ordering that the provider allows: bytes are read late, and land late, in
// pieces and out of order. Nothing moves unless both ends read their completion queues. A broken rule is printed,
// and fails the call.
//
// Each `fi_getinfo` reads these:
//   MOCK_FABRIC        verbs (the default), efa, efa-direct or cxi.
//   MOCK_FABRIC_SEED   Draws the cuts and delays (1). With an odd one, optional modes are demanded if they are offered.
//   MOCK_FABRIC_NICS   How many NICs there are (1).
//   MOCK_FABRIC_GPU    none (the default): GPU memory cannot be registered.
//                      direct: it can, and is taken to be memory that the host can reach.
//                      flush: likewise, but what is written to it stays out of sight until `mock_fabric_flush`.
//   MOCK_FABRIC_LACKS  rma, delivery-complete or send-after-write: a feature to take away.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mock_fabric {

enum class Stage : uint8_t {
  kSource,  // The bytes have not been read.
  kTarget,  // The target's NIC has them, but its memory does not.
};

}  // namespace mock_fabric

// These act on the calling process.
extern "C" {

/// Shows what has been written to this range of GPU memory.
void mock_fabric_flush(const void* begin, size_t bytes);

/// Stops at `stage` every piece of a write that contains the word `marker`. A marker of zero lets them go on.
void mock_fabric_hold(mock_fabric::Stage stage, uint64_t marker);
/// Whether the last `mock_fabric_hold` has stopped anything.
bool mock_fabric_holding();

uint64_t mock_fabric_broken_rules();
}
