// Experts that run on a thread of their own, between a dispatch's signals and a combine's, with many threads to a
// channel. ThreadSanitizer also sees whether the signals order the rows.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "../support/cluster.hpp"
#include "../support/ranks.hpp"
#include "backend.hpp"
#include "expertway/exchange.hpp"

namespace expertway::test {
namespace {

constexpr int kRanks = 2;
constexpr int kLocalExperts = 3;
constexpr int kExperts = kRanks * kLocalExperts;
constexpr int kTokens = 30;
constexpr int kTopk = 2;
constexpr int kHidden = 8;
constexpr int kSlabRows = kRanks * kTokens;
constexpr int kExpertRows = kSlabRows * kTopk / kExperts;
constexpr int kBlockRows = 8;
constexpr int kBlocks = (kSlabRows + kBlockRows - 1) / kBlockRows;

/// Token t is a row of t + 1, and chooses experts t and t + 1. Expert e multiplies by e + 1.
class Layer {
 public:
  Layer(const Group& group, double timeout_seconds)
      : exchange_(
            group,
            {.experts = kExperts, .max_tokens = kTokens, .timeout_seconds = timeout_seconds, .window_bytes = 1 << 18}) {
    for (int token = 0; token < kTokens; ++token) {
      x_.insert(x_.end(), kHidden, static_cast<float>(token + 1));
      ids_.insert(ids_.end(), {token % kExperts, (token + 1) % kExperts});
    }
  }

  Tensor run() {
    const Batch batch =
        exchange_.dispatch(Tensor::view(x_.data(), DType::kFloat32, kCpu, {kTokens, kHidden}),
                           Tensor::view(ids_.data(), DType::kInt32, kCpu, {kTokens, kTopk}), {},
                           {.out = slabs(rows_),
                            .layout = Layout::kSlabs,
                            .signals = Tensor::view(arrived_.data(), DType::kInt32, kCpu, {kLocalExperts})});
    return exchange_.combine(slabs(y_), batch,
                             {.signals = Tensor::view(finished_.data(), DType::kInt32, kCpu, {kLocalExperts, kBlocks}),
                              .signal_rows = kBlockRows});
  }

  /// It stops before `last_row` of the last expert.
  void run_experts(const std::stop_token& stop, int last_row) {
    for (int expert = 0; expert < kLocalExperts; ++expert) {
      // Makes the expert's rows readable. Partner: `signal_experts`.
      while (std::atomic_ref(arrived_[expert]).load(std::memory_order_acquire) < kSignalStep) {
        if (stop.stop_requested()) return;
        std::this_thread::yield();
      }
      const auto first = rows_.begin() + (int64_t{expert} * kSlabRows * kHidden);
      const std::vector<float> rows(first, first + (int64_t{kExpertRows} * kHidden));
      const auto gain = static_cast<float>((exchange_.rank() * kLocalExperts) + expert + 1);
      for (int row = 0; row < (expert + 1 < kLocalExperts ? kExpertRows : last_row); row += kBlockRows) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        for (int index = row * kHidden; index < std::min(row + kBlockRows, kExpertRows) * kHidden; ++index) {
          y_[(expert * kSlabRows * kHidden) + index] = rows[index] * gain;
        }
        // Publishes the block. Partner: `is_signalled`.
        std::atomic_ref(finished_[(expert * kBlocks) + (row / kBlockRows)]).store(1, std::memory_order_release);
      }
    }
  }

 private:
  static Tensor slabs(std::vector<float>& rows) {
    return Tensor::view(rows.data(), DType::kFloat32, kCpu, {kLocalExperts, kSlabRows, kHidden});
  }

  Exchange exchange_;
  std::vector<float> x_;
  std::vector<int32_t> ids_;
  std::vector<float> rows_ = std::vector<float>(size_t{kLocalExperts} * kSlabRows * kHidden);
  std::vector<float> y_ = rows_;
  std::vector<int32_t> arrived_ = std::vector<int32_t>(kLocalExperts);
  std::vector<int32_t> finished_ = std::vector<int32_t>(size_t{kLocalExperts} * kBlocks);
};

class Signals : public testing::TestWithParam<Cluster> {
 protected:
  void SetUp() override {
    if (std::ranges::max(GetParam().nodes) > 0 && !built_with_network()) GTEST_SKIP() << "this build has no network";
    block::settings = {block::Shape::kSmall, static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))};
  }
};

TEST_P(Signals, ExpertsRunBesideBothCalls) {
  run_cluster(GetParam(), [](const Group& group) {
    Layer layer(group, 30);
    const std::jthread experts([&](const std::stop_token& stop) { layer.run_experts(stop, kExpertRows); });
    const Tensor out = layer.run();
    for (int index = 0; index < kTokens * kHidden; ++index) {
      const int token = index / kHidden;
      EXPECT_EQ(out.as<float>()[index], (token + 1) * ((token % kExperts) + ((token + 1) % kExperts) + 2));
    }
    meet(group);
  });
}

TEST_P(Signals, AMissingOneFailsEveryRank) {
  run_cluster(GetParam(), [](const Group& group) {
    const bool stalls = group.rank == 1;
    Layer layer(group, stalls ? 2 : 30);
    const std::jthread experts(
        [&](const std::stop_token& stop) { layer.run_experts(stop, stalls ? 2 * kBlockRows : kExpertRows); });
    expect_error(ErrorCode::kTimeout, "the signal of local expert 2, block 2", [&] { layer.run(); });
    meet(group);
  });
}

INSTANTIATE_TEST_SUITE_P(Simulated, Signals, testing::Values(Cluster{"OneNode", {0, 0}}, Cluster{"TwoNodes", {0, 1}}),
                         [](const auto& cluster) { return cluster.param.name; });

}  // namespace
}  // namespace expertway::test
