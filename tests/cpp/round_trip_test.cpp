// Round trips on the CPU. The ranks are threads, so that ThreadSanitizer sees both ends of the protocol.
#include "support/round_trip.hpp"

#include <gtest/gtest.h>

#include "support/cluster.hpp"
#include "support/ranks.hpp"
#include "support/transfers.hpp"

namespace expertway::test {
namespace {

class RoundTrip : public testing::TestWithParam<Scenario> {};

TEST_P(RoundTrip, MatchesTheReference) {
  for (const int ranks : {1, 2, 3}) {
    run_ranks(Launch::kThreads, ranks, [](const Group& group) { run_round_trips(group, GetParam()); });
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, RoundTrip, testing::ValuesIn(scenarios()),
                         [](const auto& scenario) { return scenario.param.name; });

TEST(Transfers, MatchTheReference) {
  for (const int ranks : {1, 3}) run_ranks(Launch::kThreads, ranks, [](const Group& group) { run_transfers(group); });
}

class AcrossNodes : public testing::TestWithParam<Cluster> {};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(AcrossNodes);  // A build may have no network.

TEST_P(AcrossNodes, RoundTripsMatchTheReference) { run_scenarios(GetParam()); }

TEST_P(AcrossNodes, TransfersMatchTheReference) {
  run_cluster(GetParam(), [](const Group& group) { run_transfers(group); });
}

INSTANTIATE_TEST_SUITE_P(Cpu, AcrossNodes, testing::ValuesIn(clusters()),
                         [](const auto& cluster) { return cluster.param.name; });

}  // namespace
}  // namespace expertway::test
