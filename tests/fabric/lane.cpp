#include "lane.hpp"

#include <rdma/fabric.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace mock_fabric {
namespace {

using std::chrono::microseconds;

constexpr microseconds kRetry{100};

std::atomic<Stage> held_stage = Stage::kSource;
std::atomic<uint64_t> held_marker = 0;
std::atomic<bool> holding = false;

bool is_held(Stage stage, const Piece& piece) {
  const uint64_t marker = held_marker;
  if (marker == 0 || stage != held_stage || piece.header.is_write == 0) return false;
  if (memmem(piece.bytes().data(), piece.bytes().size(), &marker, sizeof(marker)) == nullptr) return false;
  holding = true;
  return true;
}

/// Now and then a write is slow enough for a whole round trip of sends to overtake it.
microseconds draw_delay(std::mt19937_64& random, bool is_write) {
  const uint64_t most = random() % 8 == 0 ? (is_write ? 400 : 100) : 20;
  return microseconds(random() % most);
}

}  // namespace

void Lane::add(Piece piece) {
  piece.due = Clock::now() + draw_delay(random_, piece.header.is_write != 0);
  next_due_ = std::min(next_due_, piece.due);
  pieces_.push_back(std::move(piece));
}

void Lane::release(const std::function<bool(Piece&)>& take) {
  const Time now = Clock::now();
  if (now < next_due_) return;
  next_due_ = Time::max();
  uint64_t would_break = 0;  // The orders that a piece would break by overtaking those that stay.
  for (auto piece = pieces_.begin(); piece != pieces_.end();) {
    const bool is_write = piece->header.is_write != 0;
    const uint64_t own = is_write ? FI_ORDER_WAW | FI_ORDER_RMA_WAW | FI_ORDER_WAS : FI_ORDER_SAW | FI_ORDER_SAS;
    if ((piece->header.orders & own & would_break) == 0) {
      if (piece->due <= now) {
        if (!is_held(stage_, *piece) && take(*piece)) {
          piece = pieces_.erase(piece);
          continue;
        }
        piece->due = now + kRetry;
      }
      next_due_ = std::min(next_due_, piece->due);
    }
    would_break |= is_write ? FI_ORDER_WAW | FI_ORDER_RMA_WAW | FI_ORDER_SAW : FI_ORDER_WAS | FI_ORDER_SAS;
    ++piece;
  }
}

}  // namespace mock_fabric

void mock_fabric_hold(mock_fabric::Stage stage, uint64_t marker) {
  mock_fabric::holding = false;
  mock_fabric::held_stage = stage;
  mock_fabric::held_marker = marker;
}

bool mock_fabric_holding() { return mock_fabric::holding; }
