// Pieces of transfers that wait their turn: once before they are read, and once more before they land.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <random>
#include <span>
#include <vector>

#include "mock_fabric.hpp"

namespace mock_fabric {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

inline constexpr size_t kLargestPiece = size_t{64} << 10U;

/// What travels in front of a piece's bytes.
struct Header {
  uint64_t initiator = 0;
  uint64_t operation = 0;
  uint64_t orders = 0;  // The FI_ORDER bits that the initiator has been granted.
  uint64_t key = 0;
  uint64_t address = 0;
  uint32_t is_write = 0;
  uint32_t ack_after_landing = 0;  // Otherwise as soon as the target's NIC has it.
};

struct Piece {
  Header header;
  std::span<const std::byte> source;  // The caller's buffer, until that is read.
  std::vector<std::byte> copy;
  Time due;

  [[nodiscard]] std::span<const std::byte> bytes() const { return copy.empty() ? source : copy; }
};

class Lane {
 public:
  Lane(Stage stage, std::mt19937_64& random) : stage_(stage), random_(random) {}

  void add(Piece piece);
  /// Offers each piece that is due and need not follow another. Those for which `take` is true are removed.
  void release(const std::function<bool(Piece&)>& take);
  /// When `release` may next have something to offer.
  [[nodiscard]] Time next_due() const { return next_due_; }

 private:
  Stage stage_;
  std::mt19937_64& random_;
  std::list<Piece> pieces_;  // In the order of posting, or of arrival.
  Time next_due_ = Time::max();
};

}  // namespace mock_fabric
