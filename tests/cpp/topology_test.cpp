// Each rank works out its own links. These check that the ranks' answers fit together.
#include "cross/topology.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace expertway::test {
namespace {

std::vector<Topology> plan_all(const std::vector<int>& nodes, Mode mode) {
  std::vector<Topology> all(nodes.size());
  for (int rank = 0; rank < std::ssize(nodes); ++rank) all[rank] = plan_topology(nodes, mode, rank);
  return all;
}

std::vector<int> random_nodes(std::mt19937& random, int ranks) {
  std::vector<int> nodes{0, 1};
  const auto most = 2 + (random() % ranks);
  while (std::ssize(nodes) < ranks) {
    nodes.push_back(std::min(static_cast<int>(random() % most), std::ranges::max(nodes) + 1));
  }
  return nodes;
}

void check_links(const std::vector<Topology>& all, int rank, const Extent& extent) {
  const Topology& own = all[rank];
  EXPECT_LE(own.link_count[kOutward], extent.sites);
  EXPECT_LE(own.link_count[kHomeward], extent.guests);
  for (const auto& [there, back] : {std::pair(kOutward, kHomeward), std::pair(kHomeward, kOutward)}) {
    for (int index = 0; index < own.link_count[there]; ++index) {
      const Topology::Link link = own.links[there][index];
      const Topology& other = all[link.rank];
      ASSERT_LT(link.index_there, other.link_count[back]);
      EXPECT_EQ(other.links[back][link.index_there].rank, rank);
      EXPECT_EQ(other.links[back][link.index_there].index_there, index);
      EXPECT_EQ(std::count(&own.partners[0], &own.partners[own.partner_count], link.rank), 1);
    }
  }
}

TEST(Topology, EveryRankLooksForATokenWhereItsHomeSendsIt) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed, cert-*): the same cases every time.
  for (const int ranks : {2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 72, kMaxRanks}) {
    for (const Mode mode : {Mode::kRelay, Mode::kDirect}) {
      const std::vector<int> nodes = random_nodes(random, ranks);
      SCOPED_TRACE(testing::PrintToString(nodes));
      const std::vector<Topology> all = plan_all(nodes, mode);
      const Extent extent = extent_of(nodes, mode);
      for (int home = 0; home < ranks; ++home) {
        check_links(all, home, extent);
        for (int owner = 0; owner < ranks; ++owner) {
          const Topology::Peer seen = all[owner].peers[home];
          ASSERT_EQ(seen.remote, nodes[home] != nodes[owner]);
          ASSERT_EQ(all[owner].neighbours[seen.window - owner + all[owner].peers[owner].seat], seen.relay);
          if (!seen.remote) continue;
          const Topology::Link link = all[home].links[kOutward][all[home].peers[owner].site];
          ASSERT_EQ(link.rank, seen.relay);
          ASSERT_EQ(link.index_there, seen.guest);
          ASSERT_TRUE(mode == Mode::kRelay || seen.relay == owner);
        }
      }
    }
  }
}

TEST(Topology, EqualNodesRelayWithinARail) {
  for (const std::vector<int>& nodes : {std::vector{0, 0, 0, 1, 1, 1, 2, 2, 2}, {0, 1, 2, 0, 1, 2, 0, 1, 2}}) {
    const std::vector<Topology> all = plan_all(nodes, Mode::kRelay);
    for (int rank = 0; rank < std::ssize(nodes); ++rank) {
      const Topology& own = all[rank];
      ASSERT_EQ(own.partner_count, 2);
      for (const int partner : {own.partners[0], own.partners[1]}) {
        EXPECT_EQ(own.peers[partner].seat, own.peers[rank].seat);
      }
    }
  }
}

}  // namespace
}  // namespace expertway::test
