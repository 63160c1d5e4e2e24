// Ranks that are threads of one process, and yet on several nodes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "expertway/options.hpp"

namespace expertway::test {

#ifdef __SANITIZE_THREAD__
inline constexpr bool kThreadSanitizer = true;
#else
inline constexpr bool kThreadSanitizer = false;
#endif

struct Cluster {
  std::string name;
  std::vector<int> nodes;  // Each rank's.
  Mode mode = Mode::kAuto;
  bool carry_on = false;
  bool staged = false;
};

/// Those with several nodes, or none if this build has no network.
std::vector<Cluster> clusters();

/// `run_ranks` with threads. Nodes talk over tcp on loopback.
void run_cluster(const Cluster& cluster, const std::function<void(const Group&)>& body);

/// Runs every scenario with one of its seeds or, under ThreadSanitizer, a third of them. Clusters differ in which.
void run_scenarios(const Cluster& cluster);

}  // namespace expertway::test
