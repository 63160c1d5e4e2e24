// The host's side of the network: threads that carry out the commands of `Port` over libfabric.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "expertway/network.hpp"
#include "expertway/options.hpp"
#include "net/gpu.hpp"
#include "net/port.hpp"

namespace expertway::net {

struct ProxyConfig {
  /// All that peers can write to, and that writes can come from. Page-aligned, and equally long on every rank.
  std::byte* region = nullptr;
  size_t region_bytes = 0;
  std::shared_ptr<Gpu> gpu;   // Null if the region is host memory.
  std::vector<int> partners;  // The ranks that commands may name. The relation is symmetric.
  std::vector<int> remote;    // The ranks on other nodes, which all get a notice.
  std::chrono::nanoseconds timeout{};
  uint64_t first_ticket = 0;  // Where `Tickets` and request ids start, so that tests can cross their wraps.
  bool survives = false;      // A link that breaks raises its peer's `kLostCounter`, and the others go on.
};

/// Any thread may call. Destruction drains, and never waits for a peer's program.
class Proxy {
 public:
  Proxy() = default;
  Proxy(const Proxy&) = delete;
  Proxy(Proxy&&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  Proxy& operator=(Proxy&&) = delete;
  virtual ~Proxy() = default;

  [[nodiscard]] virtual Board* board() const = 0;
  /// What the offsets of this rank's commands and signals refer to: the region or, if staged, a mirror in host memory.
  /// The kernels must then move the bytes. The proxy cannot: its CUDA calls would wait behind the caller's, and those
  /// can be waiting for a kernel that waits for the proxy.
  [[nodiscard]] virtual std::byte* exposed() const = 0;

  /// Says that there is, or soon will be, something on the board. Without it a sleeping proxy looks within 1 ms.
  virtual void wake() = 0;
  /// Where a CPU has too few cores for the proxy's threads, does their pending work on this one and returns true. They
  /// then stand back until `wake`, for as long as such calls keep coming.
  virtual bool help() = 0;

  /// Waits until every command published so far, in any ring, has been delivered and has had its signal sent, and
  /// likewise a raised notice. This is no barrier: it does not wait for any peer to look.
  /// Returns false if a link broke first, or if nothing moved for two seconds.
  virtual bool drain() = 0;

  /// After `kBrokenLink`: what went wrong.
  [[nodiscard]] virtual std::string breakage() const = 0;
  [[nodiscard]] virtual Transport transport() const = 0;
  /// One entry per rank.
  [[nodiscard]] virtual std::vector<NetworkTraffic> traffic() const = 0;
};

/// Collective, and throws on every rank if it fails on one. On return every pair of partners has been connected.
std::unique_ptr<Proxy> connect(const Group& group, const ProxyConfig& config);

}  // namespace expertway::net
