// The protocol as a GPU runs it, with many threads to a channel. See block/scheduler.hpp for what that shows.
// --gtest_random_seed=N gives other schedules.
#include <gtest/gtest.h>

#include "block/backend.hpp"
#include "block/scheduler.hpp"
#include "expertway/exchange.hpp"
#include "support/cluster.hpp"
#include "support/ranks.hpp"
#include "support/round_trip.hpp"
#include "support/transfers.hpp"

namespace expertway::test {
namespace {

using block::Shape;

void use(Shape shape) { block::settings = {shape, static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))}; }

std::vector<Cluster> every_cluster() {
  std::vector<Cluster> all = clusters();
  all.insert(all.begin(), {"OneNode", {0, 0, 0}});
  return all;
}

class Block : public testing::TestWithParam<Cluster> {
 protected:
  void SetUp() override { use(Shape::kSmall); }

  static constexpr int kTokens = 40;
  static constexpr int kExperts = 8;

  /// Runs `body(exchange, x, ids)` on every rank, with a batch that it may spoil.
  template <class Body>
  static void run_with_batch(double timeout_seconds, Body body) {
    if (GetParam().carry_on) GTEST_SKIP() << "here a failure does not end the other ranks' calls";
    run_cluster(GetParam(), [&](const Group& group) {
      Exchange exchange(group, {.experts = kExperts,
                                .max_tokens = kTokens,
                                .timeout_seconds = timeout_seconds,
                                .window_bytes = 1 << 18,
                                .mode = GetParam().mode});
      std::vector<float> rows(size_t{kTokens} * 1024, 1);
      std::vector<int32_t> ids(size_t{kTokens} * 2);
      for (int choice = 0; choice < std::ssize(ids); ++choice) ids[choice] = choice % kExperts;
      body(exchange, Tensor::view(rows.data(), DType::kFloat32, kCpu, {kTokens, 1024}),
           Tensor::view(ids.data(), DType::kInt32, kCpu, {kTokens, 2}));
      meet(group);  // A rank that left early would be another cause of failure.
    });
  }

  static bool is_last(const Exchange& exchange) { return exchange.rank() + 1 == exchange.size(); }
};

TEST_P(Block, RoundTripsMatchTheReference) { run_scenarios(GetParam()); }

TEST_P(Block, TransfersMatchTheReference) {
  if (GetParam().mode == Mode::kDirect) GTEST_SKIP() << "transfers have no choice of mode";
  for (const Shape shape : {Shape::kSmall, Shape::kGpu}) {
    if (shape == Shape::kGpu && kThreadSanitizer) continue;
    use(shape);
    run_cluster(GetParam(), [](const Group& group) { run_transfers(group); });
  }
}

TEST_P(Block, RoundTripsMatchTheReferenceWithAsManyThreadsAsAGpu) {
  if (kThreadSanitizer) GTEST_SKIP() << "ThreadSanitizer takes too long over thousands of threads";
  use(Shape::kGpu);
  run_cluster(GetParam(), [](const Group& group) {
    const Mode mode = GetParam().mode;
    const bool carry_on = GetParam().carry_on;
    run_round_trips(group, {.late_weights = true,
                            .extras = Extras::kValues,
                            .max_tokens = 200,
                            .mode = mode,
                            .carry_on = carry_on,
                            .seeds = {0}});
    run_round_trips(group, {.layout = Layout::kCompact,
                            .quantize = Quantize::kFp8,
                            .hidden = 1200,
                            .mode = mode,
                            .carry_on = carry_on,
                            .seeds = {0}});
  });
}

TEST_P(Block, LaterCallsLeaveASlowRankItsRows) {
  block::settings.slow_rank = 0;
  run_cluster(GetParam(),
              [](const Group& group) { run_overlapping_dispatches(group, GetParam().mode, GetParam().carry_on); });
}

TEST_P(Block, ABadIdFailsEveryRank) {
  run_with_batch(60, [](Exchange& exchange, const Tensor& x, const Tensor& ids) {
    if (is_last(exchange)) ids.as<int32_t>()[61] = kExperts;
    expect_error(ErrorCode::kBadId, "topk_ids[30, 1] is 8", [&] {
      exchange.dispatch(x, ids);
      exchange.synchronize();
    });
  });
}

TEST_P(Block, RanksThatDisagreeAllFail) {
  run_with_batch(60, [](Exchange& exchange, const Tensor& x, const Tensor& ids) {
    expect_error(ErrorCode::kMismatch, "ranks disagree about sum", [&] {
      const Batch batch = exchange.dispatch(x, ids);
      exchange.combine(batch.x, batch, {.sum = is_last(exchange) ? Sum::kByColumn : Sum::kByRank});
      exchange.synchronize();
    });
  });
}

TEST_P(Block, AnAbsentPeerTimesOut) {
  run_with_batch(0.5, [](Exchange& exchange, const Tensor& x, const Tensor& ids) {
    if (is_last(exchange)) return;
    expect_error(ErrorCode::kTimeout, "timed out", [&] {
      exchange.dispatch(x, ids);
      exchange.synchronize();
    });
  });
}

INSTANTIATE_TEST_SUITE_P(Simulated, Block, testing::ValuesIn(every_cluster()),
                         [](const auto& cluster) { return cluster.param.name; });

void run_two_warps(const std::function<void(int)>& body) {
  block::run({.warps = 2, .lanes = 2, .seed = 1}, body, [] {});
}

TEST(SchedulerDeathTest, NoticesAWarpThatLeavesTheOthersWaiting) {
  const auto body = [](int thread) {
    if (thread < 2) block::barrier(0, 4, true);
  };
  EXPECT_DEATH(run_two_warps(body), "others that have ended");
}

TEST(SchedulerDeathTest, NoticesLanesThatPartWays) {
  const auto body = [](int thread) { thread == 0 ? block::sync_lanes() : void(block::barrier(0, 4, true)); };
  EXPECT_DEATH(run_two_warps(body), "the lanes of a warp are at different barriers");
}

}  // namespace
}  // namespace expertway::test
