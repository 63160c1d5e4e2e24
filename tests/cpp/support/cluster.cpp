#include "cluster.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "expertway/exchange.hpp"
#include "memory/node.hpp"
#include "ranks.hpp"
#include "round_trip.hpp"

namespace expertway::test {
namespace {

/// Threads share an environment, so a rank's EXPERTWAY_NODE is filled in as it tells the others its place.
Group on_node(const Group& group, int node) {
  const auto all_gather = [&group, node, here = gather_places({})[0]](const void* mine, void* all, size_t bytes) {
    if (bytes != sizeof(Place) || std::memcmp(mine, &here, bytes) != 0) return group.all_gather(mine, all, bytes);
    Place named = here;
    named.node = {static_cast<char>('a' + node)};
    group.all_gather(&named, all, bytes);
  };
  return {group.rank, group.size, all_gather};
}

}  // namespace

std::vector<Cluster> clusters() {
  if (!built_with_network()) return {};
  return {{"TwoSingles", {0, 1}, Mode::kRelay},
          {.name = "TwoPairsStaged", .nodes = {0, 0, 1, 1}, .mode = Mode::kRelay, .staged = true},
          {"TwoPairsDirect", {0, 0, 1, 1}, Mode::kDirect},
          {"Unequal", {0, 1, 0, 2, 0}, Mode::kRelay},
          {.name = "UnequalDirectStaged", .nodes = {0, 1, 1}, .mode = Mode::kDirect, .staged = true},
          {"CarryingOn", {0, 1, 0}, Mode::kDirect, true}};
}

void run_cluster(const Cluster& cluster, const std::function<void(const Group&)>& body) {
  setenv("EXPERTWAY_PROVIDER", "tcp", 1);
  setenv("EXPERTWAY_STAGED", cluster.staged ? "1" : "0", 1);
  run_ranks(Launch::kThreads, static_cast<int>(cluster.nodes.size()), [&](const Group& group) {
    SCOPED_TRACE(cluster.name);
    const Group placed = on_node(group, cluster.nodes[group.rank]);
    EXPECT_EQ(find_nodes(placed, kCpu), cluster.nodes);
    body(placed);
  });
}

void run_scenarios(const Cluster& cluster) {
  const std::vector<Cluster> all = clusters();
  size_t turn = std::ranges::find(all, cluster.name, &Cluster::name) - all.begin();
  for (Scenario scenario : scenarios()) {
    if (++turn % 3 != 0 && kThreadSanitizer) continue;
    scenario.mode = cluster.mode;
    scenario.carry_on = cluster.carry_on;
    scenario.seeds = {scenario.seeds[turn % scenario.seeds.size()]};
    run_cluster(cluster, [&](const Group& group) { run_round_trips(group, scenario); });
  }
}

}  // namespace expertway::test
