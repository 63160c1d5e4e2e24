// The fixture of tests that run the proxy over the mock fabric.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "../cpp/support/net_fake_gpu.hpp"
#include "../cpp/support/net_link.hpp"
#include "../cpp/support/ranks.hpp"
#include "mock_fabric.hpp"

namespace expertway::test {

inline constexpr int64_t kInbox = Link::kBytes / 2;  // Sources lie below it, and targets above.

struct Provider {
  const char* setting;
  const char* name;
  const char* unequal_nics;  // Three, two and one.
};

inline constexpr Provider kVerbs{"verbs", "verbs;ofi_rxm", "0:mlx5_0,0:mlx5_1,0:mlx5_2,1:mlx5_1,1:mlx5_2,2:mlx5_0"};
inline constexpr Provider kEfa{"efa", "efa", "0:rdmap0s0,0:rdmap1s0,0:rdmap2s0,1:rdmap1s0,1:rdmap2s0,2:rdmap0s0"};
inline constexpr Provider kCxi{"cxi", "cxi", "0:cxi0,0:cxi1,0:cxi2,1:cxi1,1:cxi2,2:cxi0"};

/// Where the region is, and how the NIC reaches it.
struct Placement {
  const char* name;
  const char* nic_reach;
  std::optional<net::Visibility> visibility;
  bool staged = false;
};

inline constexpr Placement kHost{"host", "none"};
inline constexpr Placement kDirect{"direct", "direct", net::Visibility::kAtOnce};
inline constexpr Placement kFlushed{"flushed", "flush", net::Visibility::kAfterFlush};
inline constexpr Placement kStaged{"staged", "flush", net::Visibility::kNever, true};

class Rank : public Link {
 public:
  Rank(const Group& group, const Placement& placement, uint64_t first_ticket = 0)
      : Rank(group, placement.visibility ? std::make_shared<FakeGpu>(*placement.visibility) : nullptr, first_ticket) {
    EXPECT_EQ(proxy->transport().staged, placement.staged) << proxy->transport().reason;
  }

  /// The bytes at zero go to the peer's inbox.
  void post_to(int peer, int ring, int64_t bytes) const {
    post(ring, {.peer = peer, .counter = ring, .to = kInbox, .bytes = bytes});
  }

  const std::shared_ptr<FakeGpu> gpu;

 private:
  Rank(const Group& group, const std::shared_ptr<FakeGpu>& fake, uint64_t first_ticket)
      : Link(group, {.gpu = fake, .first_ticket = first_ticket}), gpu(fake) {
    if (gpu) gpu->on_flush([memory = words(0, kBytes)] { mock_fabric_flush(memory.data(), memory.size_bytes()); });
    meet(group);  // Nobody writes before then.
  }
};

class OverMock : public testing::Test {
 protected:
  OverMock() {
    clear_settings();
    set("EXPERTWAY_LIBFABRIC", MOCK_FABRIC_PATH);
  }
  ~OverMock() override {
    release();
    sender.reset();
    receiver.reset();
    EXPECT_EQ(mock_fabric_broken_rules(), broken_before_);
    clear_settings();
  }

  static void set(const char* name, const char* value) { setenv(name, value, 1); }
  static void release() { mock_fabric_hold(mock_fabric::Stage::kSource, 0); }

  static void choose(const Provider& provider, const Placement& placement) {
    set("MOCK_FABRIC", provider.setting);
    set("MOCK_FABRIC_GPU", placement.nic_reach);
  }

  static void use_unequal_nics(const Provider& provider) {
    set("MOCK_FABRIC_NICS", "3");
    set("EXPERTWAY_NIC_MAP", provider.unequal_nics);
  }

  /// Makes two ranks that the test's own thread drives.
  void connect_pair(const Placement& placement, uint64_t first_ticket = 0) {
    run_ranks(Launch::kThreads, 2, [&](const Group& group) {
      (group.rank == 0 ? sender : receiver) = std::make_unique<Rank>(group, placement, first_ticket);
    });
    if (!sender || !receiver) throw std::runtime_error("the ranks did not connect");
  }

  std::unique_ptr<Rank> sender;
  std::unique_ptr<Rank> receiver;

 private:
  static void clear_settings() {
    std::vector<std::string> names;
    for (char** entry = environ; *entry != nullptr; ++entry) names.emplace_back(*entry, std::strcspn(*entry, "="));
    for (const std::string& name : names) {
      if (name.starts_with("EXPERTWAY_") || name.starts_with("DEEP_EP_") || name.starts_with("MOCK_FABRIC")) {
        unsetenv(name.c_str());
      }
    }
  }

  uint64_t broken_before_ = mock_fabric_broken_rules();
};

}  // namespace expertway::test
