// Round trips on the CPU. The ranks are threads, so that ThreadSanitizer sees both ends of the protocol.
#include "support/round_trip.hpp"

#include <gtest/gtest.h>

#include "support/ranks.hpp"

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

}  // namespace
}  // namespace expertway::test
