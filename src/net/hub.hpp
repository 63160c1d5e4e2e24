// What the threads of one proxy share.
#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "net/proxy.hpp"

namespace expertway::net {

using Clock = std::chrono::steady_clock;
using RankSet = std::bitset<kMaxRanks>;

class Hub {
 public:
  /// Throws if `given` is inconsistent.
  Hub(const Group& group, ProxyConfig given);

  /// From now on the NICs see a mirror in host memory, in place of the region.
  void stage();
  [[nodiscard]] bool staged() const { return mirror_ != nullptr; }
  /// What the NICs read and write.
  [[nodiscard]] std::byte* exposed() const { return staged() ? static_cast<std::byte*>(mirror_.get()) : config.region; }
  [[nodiscard]] Board& board() const { return *board_; }

  [[nodiscard]] bool is_partner(uint64_t peer) const { return peer < kMaxRanks && partners[peer]; }
  [[nodiscard]] bool holds(uint64_t offset, uint64_t bytes) const {
    return bytes <= config.region_bytes && offset <= config.region_bytes - bytes;
  }

  /// Until then a broken link is an error, whatever `config.survives` says.
  void mark_connected() { surviving_.store(config.survives, std::memory_order_relaxed); }

  // Only the first of these two reaches the board.
  void hear(const Notice& notice);
  void break_link(int peer, std::string cause);
  /// Empty unless a link has broken.
  [[nodiscard]] std::string breakage() const;

  struct Traffic {
    std::atomic<uint64_t> bytes;
    std::atomic<uint64_t> writes;
    std::atomic<uint64_t> signals;
  };

  const int rank;
  const int ranks;
  const ProxyConfig config;
  const RankSet partners;
  const RankSet peers;  // All that messages go to.
  const uint64_t token;
  std::array<Traffic, kMaxRanks> traffic{};

 private:
  void announce(Heard heard);

  std::shared_ptr<Board> board_;
  std::shared_ptr<void> mirror_;
  std::atomic<bool> surviving_ = false;
  mutable std::mutex mutex_;
  bool announced_ = false;
  std::string breakage_;
};

}  // namespace expertway::net
