#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace expertway {

/// How a rank reaches other nodes.
struct Transport {
  std::string provider;           ///< libfabric's name for it, such as "tcp" or "verbs;ofi_rxm".
  std::vector<std::string> nics;  ///< The devices or interfaces in use.
  std::string reason;             ///< Why those were chosen.
  bool staged = false;            ///< The NICs see only a buffer in host memory, which the kernels reach too.
};

/// What this rank has sent to one peer over the network.
struct NetworkTraffic {
  uint64_t bytes = 0;    ///< Of the writes.
  uint64_t writes = 0;   ///< As posted to the provider.
  uint64_t signals = 0;  ///< Small messages that raise a counter: one after each command's writes, and the credits.
};

}  // namespace expertway
