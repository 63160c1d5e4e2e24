// Choosing replicas with many threads to a channel, any number of which may find a bad value at once.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "../support/cluster.hpp"
#include "../support/ranks.hpp"
#include "backend.hpp"
#include "expertway/exchange.hpp"

namespace expertway::test {
namespace {

constexpr int kRanks = 2;
constexpr int kSlots = 4;
constexpr int kTokens = 300;  // Enough choices for two channels.
constexpr int kHidden = 4;

/// Every token chooses both logical experts. The first has three replicas, and the second only the last slot.
class Sender {
 public:
  explicit Sender(const Group& group)
      : exchange_(group, {.experts = kSlots, .max_tokens = kTokens, .window_bytes = 1 << 18}) {
    for (int token = 0; token < kTokens; ++token) {
      rows_.insert(rows_.end(), kHidden, static_cast<float>(token));
      ids.insert(ids.end(), {0, 1});
    }
  }

  Exchange& exchange() { return exchange_; }

  Batch dispatch() {
    const Batch batch = exchange_.dispatch(Tensor::view(rows_.data(), DType::kFloat32, kCpu, {kTokens, kHidden}),
                                           Tensor::view(ids.data(), DType::kInt64, kCpu, {kTokens, 2}), {},
                                           {.expert_map = Tensor::view(map.data(), DType::kInt32, kCpu, {2, 3})});
    exchange_.synchronize();
    return batch;
  }

  std::vector<int64_t> ids;
  std::array<int32_t, 6> map{0, 1, 2, 3, -1, -1};

 private:
  Exchange exchange_;
  std::vector<float> rows_;
};

class ExpertMap : public testing::TestWithParam<Cluster> {
 protected:
  void SetUp() override {
    if (std::ranges::max(GetParam().nodes) > 0 && !built_with_network()) GTEST_SKIP() << "this build has no network";
    block::settings = {block::Shape::kSmall, static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))};
  }

  template <class Body>
  static void run(Body body) {
    run_cluster(GetParam(), [&](const Group& group) {
      Sender sender(group);
      body(sender, group.rank);
      meet(group);
    });
  }
};

TEST_P(ExpertMap, ReplicasShareTheTokensAndReturnThemAll) {
  run([](Sender& sender, int rank) {
    const Batch batch = sender.dispatch();
    const int32_t* counts = batch.routing->counts.as<int32_t>();
    constexpr int kAll = kRanks * kTokens;
    constexpr int kThird = kAll / 3;
    EXPECT_NEAR(counts[0], kThird, 4);
    EXPECT_NEAR(counts[1], rank == 0 ? kThird : kAll, 4);
    const Tensor out = sender.exchange().combine(batch.x, batch);
    for (int index = 0; index < kTokens * kHidden; ++index) ASSERT_EQ(out.as<float>()[index], index / kHidden * 2);
  });
}

TEST_P(ExpertMap, ASlotInPlaceOfALogicalExpertFailsEveryRank) {
  run([](Sender& sender, int rank) {
    if (rank == 1) sender.ids.back() = 3;
    expect_error(ErrorCode::kBadId, "topk_ids[299, 1] is 3; with 2 experts", [&] { sender.dispatch(); });
  });
}

TEST_P(ExpertMap, ABadEntryThatAllThreadsFindFailsEveryRank) {
  run([](Sender& sender, int rank) {
    if (rank == 1) sender.map[2] = kSlots;
    expect_error(ErrorCode::kBadId, "expert_map[0, 2] is 4; with 4 experts", [&] { sender.dispatch(); });
  });
}

INSTANTIATE_TEST_SUITE_P(Simulated, ExpertMap, testing::Values(Cluster{"OneNode", {0, 0}}, Cluster{"TwoNodes", {0, 1}}),
                         [](const auto& cluster) { return cluster.param.name; });

}  // namespace
}  // namespace expertway::test
