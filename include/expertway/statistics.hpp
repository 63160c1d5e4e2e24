#pragma once

#include <cstdint>
#include <vector>

namespace expertway {

/// What one rank has counted about one peer, or about itself as a peer.
struct PeerStatistics {
  uint64_t dispatch_bytes = 0;    ///< Of this rank's tokens for the peer's experts, with their scales and weights.
  uint64_t combine_bytes = 0;     ///< Of the rows that those experts returned.
  uint64_t dispatch_wait_ns = 0;  ///< For the peer to begin a dispatch.
  uint64_t combine_wait_ns = 0;   ///< For the peer to begin a combine.
  uint64_t link_wait_ns = 0;      ///< Across nodes: for the peer's rows, once every rank had begun.
};

/// One rank's totals since the exchange was created or rejoined.
struct Statistics {
  double seconds = 0;
  uint64_t calls = 0;  ///< Dispatches, combines and barriers.
  /// By expert, and zero for other ranks' experts. Without `Config::experts` it ends at the last that got a token.
  std::vector<uint64_t> expert_tokens;
  std::vector<PeerStatistics> peers;
};

}  // namespace expertway
