// The host's state of an exchange across nodes: the layout of the region, and the proxy.
#pragma once

#include <memory>
#include <vector>

#include "core/backend.hpp"
#include "cross/crossing.hpp"
#include "net/proxy.hpp"

namespace expertway {

class Network {
 public:
  /// `config.mode` has been chosen. Nothing is allocated yet.
  Network(const std::vector<int>& nodes, const Config& config);

  [[nodiscard]] int64_t region_bytes() const { return 2 * crossing_.lane_bytes; }
  /// With the desk and the region.
  [[nodiscard]] int64_t window_bytes() const { return crossing_.region + region_bytes(); }
  [[nodiscard]] int node_ranks() const { return extent_.node_ranks; }

  /// Collective, once the backend has mapped the windows.
  void connect(const Group& group, Backend& backend, std::byte* window);

  [[nodiscard]] net::Proxy& proxy() const { return *proxy_; }
  /// For a call that moves no rows.
  [[nodiscard]] const Crossing& crossing() const { return crossing_; }

  /// Sets the call's geometry, with rounds that fit both the lane and the region, and lays out its parcels.
  void plan(Crossed<DispatchCall>& call, Demand demand) const;
  void plan(Crossed<CombineCall>& call, Demand demand) const;

 private:
  struct Cargo;
  void plan(Call& call, Crossing& crossing, Demand demand, const Cargo& cargo) const;
  [[nodiscard]] int64_t manifests_bytes() const;

  std::vector<int> nodes_;
  Mode mode_;
  bool on_cpu_;
  double timeout_seconds_;
  Extent extent_;
  Crossing crossing_;
  std::shared_ptr<void> mapping_;  // Outlasts the proxy, whose last writes may still be reading it.
  std::unique_ptr<net::Proxy> proxy_;
};

/// The configured mode or, if that is `kAuto`, the environment's.
Mode choose_mode(Mode configured);

}  // namespace expertway
