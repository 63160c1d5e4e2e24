// Losing a rank with many threads to a channel, whose warps and channels must agree about what has arrived.
#include <gtest/gtest.h>

#include <algorithm>
#include <span>

#include "../support/cluster.hpp"
#include "../support/ranks.hpp"
#include "backend.hpp"
#include "expertway/exchange.hpp"

namespace expertway::test {
namespace {

constexpr int kRanks = 3;
constexpr int kLost = 1;
constexpr int kTokens = 60;  // More than the window holds.
constexpr int kHidden = 1024;

/// Each rank has one expert, and every token chooses all three with the weights 1, 2 and 4.
class Member {
 public:
  Member(const Group& group, double timeout_seconds)
      : exchange_(group, {.experts = kRanks,
                          .max_tokens = kTokens,
                          .timeout_seconds = timeout_seconds,
                          .window_bytes = 1 << 18,
                          .carry_on = true}) {
    for (int token = 0; token < kTokens; ++token) {
      rows_.insert(rows_.end(), kHidden, value(group.rank, token));
      ids_.insert(ids_.end(), {0, 1, 2});
      weights_.insert(weights_.end(), {1, 2, 4});
    }
  }

  Exchange& exchange() { return exchange_; }

  Batch dispatch(const DispatchOptions& options = {}) {
    return exchange_.dispatch(x(), Tensor::view(ids_.data(), DType::kInt32, kCpu, {kTokens, kRanks}), {}, options);
  }
  Batch replay(const Batch& batch) { return exchange_.dispatch(x(), batch.routing); }

  /// The lost rank's rows are absent or zero.
  static void expect_rows(const Batch& batch, bool lost) {
    const float* row = batch.x.as<float>();
    for (int source = 0; source < kRanks; ++source) {
      const int tokens = batch.routing->source_tokens.as<int32_t>()[source];
      const bool masked = lost && source == kLost;
      ASSERT_TRUE(tokens == kTokens || (masked && tokens == 0)) << tokens;
      for (int token = 0; token < tokens; ++token, row += kHidden) {
        ASSERT_EQ(std::count(row, row + kHidden, masked ? 0 : value(source, token)), kHidden) << source << ' ' << token;
      }
    }
  }

  void expect_sums(const Batch& batch, bool lost) {
    const Tensor weights = Tensor::view(weights_.data(), DType::kFloat32, kCpu, {kTokens, kRanks});
    const Tensor out = exchange_.combine(batch.x, batch, {.topk_weights = weights});
    const float* row = out.as<float>();
    for (int token = 0; token < kTokens; ++token, row += kHidden) {
      ASSERT_EQ(std::count(row, row + kHidden, value(exchange_.rank(), token) * (lost ? 5 : 7)), kHidden) << token;
    }
    const Tensor masked = exchange_.masked();
    EXPECT_TRUE(std::ranges::equal(std::span(masked.as<int32_t>(), kRanks), std::array{0, lost ? 1 : 0, 0}));
  }

 private:
  static float value(int rank, int token) { return static_cast<float>(1 + rank * kTokens + token); }
  Tensor x() { return Tensor::view(rows_.data(), DType::kFloat32, kCpu, {kTokens, kHidden}); }

  Exchange exchange_;
  std::vector<float> rows_;
  std::vector<int32_t> ids_;
  std::vector<float> weights_;
};

class Masking : public testing::TestWithParam<Cluster> {
 protected:
  void SetUp() override {
    if (std::ranges::max(GetParam().nodes) > 0 && !built_with_network()) GTEST_SKIP() << "this build has no network";
    block::settings = {block::Shape::kSmall, static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))};
  }

  /// `body` loses a rank. Then all rejoin and make a whole trip.
  template <class Body>
  static void run(double timeout_seconds, Body body) {
    run_cluster(GetParam(), [&](const Group& group) {
      Member member(group, timeout_seconds);
      body(member, group.rank == kLost);
      member.exchange().rejoin(group);
      const Batch batch = member.dispatch();
      Member::expect_rows(batch, false);
      member.expect_sums(batch, false);
      meet(group);
    });
  }
};

TEST_P(Masking, ARankFailsAfterItsFirstRounds) {
  run(60, [](Member& member, bool is_lost) {
    if (is_lost) return expect_error(ErrorCode::kOverflow, "capacity is 1", [&] { member.dispatch({.capacity = 1}); });
    const Batch batch = member.dispatch();
    Member::expect_rows(batch, true);
    member.expect_sums(batch, true);
  });
}

TEST_P(Masking, ARankFallsSilentAfterADispatch) {
  run(kThreadSanitizer ? 10 : 3, [](Member& member, bool is_lost) {
    const Batch batch = member.dispatch();
    Member::expect_rows(batch, false);
    if (is_lost) return;
    member.expect_sums(batch, true);
    Member::expect_rows(member.replay(batch), true);
  });
}

INSTANTIATE_TEST_SUITE_P(Simulated, Masking,
                         testing::Values(Cluster{"OneNode", {0, 0, 0}}, Cluster{"TwoNodes", {0, 0, 1}}),
                         [](const auto& cluster) { return cluster.param.name; });

}  // namespace
}  // namespace expertway::test
