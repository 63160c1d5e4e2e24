// The host's state of an exchange that spans nodes or carries on: the layout of the region, and the proxy.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "core/members.hpp"
#include "cross/crossing.hpp"
#include "net/proxy.hpp"

namespace expertway {

inline constexpr int64_t kMostNetworkBytes = int64_t{4000} << 20U;
static_assert(kMostNetworkBytes <= net::kMostRegionBytes);

class Network {
 public:
  /// `config` has its mode, rank and size. Nothing is allocated yet.
  Network(const Members& members, const Config& config);

  [[nodiscard]] int64_t region_bytes() const { return 2 * crossing_.lane_bytes; }
  /// With the desk, and the region unless that is apart.
  [[nodiscard]] int64_t window_bytes() const { return desk_end_ + (crossing_.carries_on() ? 0 : region_bytes()); }
  [[nodiscard]] int node_ranks() const { return extent_.node_ranks; }

  /// All that rejoining replaces.
  struct Connection {
    std::vector<int> ranks;         // By their number in the proxy.
    std::shared_ptr<void> mapping;  // Outlasts the proxy, whose last writes may still be reading it.
    std::unique_ptr<net::Proxy> proxy;
    std::unique_ptr<Desk> desk;  // As it begins.
  };

  /// Collective, once the backend has its windows.
  [[nodiscard]] Connection connect(const Group& group, const Members& members, Backend& backend) const;
  /// While no launch is running.
  void adopt(Connection connection, Backend& backend, std::byte* window);
  /// Adds the scratch memory that every launch needs.
  void reserve(Launch& launch);

  /// Null if all that are connected share a node.
  [[nodiscard]] net::Proxy* proxy() const { return connection_.proxy.get(); }
  /// The proxy's. Any thread may call this at any time.
  [[nodiscard]] std::string breakage() const;
  /// One entry per rank.
  [[nodiscard]] std::vector<NetworkTraffic> traffic() const;
  /// For a call that moves no rows.
  [[nodiscard]] const Crossing& crossing() const { return crossing_; }

  /// Sets the call's geometry, with rounds that fit both the lane and the region, and lays out its parcels.
  void plan(Crossed<DispatchCall>& call, Demand demand) const;
  void plan(Crossed<CombineCall>& call, Demand demand) const;

 private:
  struct Cargo;
  void plan(Call& call, Crossing& crossing, Demand demand, const Cargo& cargo) const;
  [[nodiscard]] int manifests() const;
  [[nodiscard]] int64_t manifests_bytes() const;
  [[nodiscard]] std::unique_ptr<net::Proxy> start_proxy(const Group& group, const Members& members,
                                                        const Directory& directory,
                                                        std::shared_ptr<net::Gpu> gpu) const;

  std::vector<int> nodes_;  // As the protocol sees them.
  int rank_;
  Mode mode_;
  bool on_cpu_;
  double timeout_seconds_;
  Extent extent_;
  int64_t desk_end_;  // In a window.
  Crossing crossing_;
  Connection connection_;
  mutable std::mutex swapping_;
};

/// A rank has a manifest of its own, and one for each guest.
int64_t least_network_bytes(int manifests);

/// The configured mode or, if that is `kAuto`, the environment's.
Mode choose_mode(const Config& config);

}  // namespace expertway
