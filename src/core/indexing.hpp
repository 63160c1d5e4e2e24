// Index arithmetic that host and device must agree on.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "expertway/options.hpp"

namespace expertway {

/// Division as a multiplication: on the GPU a real one costs a tenth of a microsecond.
/// Exact while `dividend * (value - 1) < 2^32`.
struct Divisor {
  int value;
  uint32_t reciprocal;  // Zero stands for 2^32.

  static Divisor of(int value) {
    return {value, static_cast<uint32_t>(divide_up<uint64_t>(uint64_t{1} << 32U, value))};
  }
  [[nodiscard]] EXPERTWAY_SHARED int divide(int dividend) const {
    return reciprocal == 0 ? dividend : static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * reciprocal >> 32U);
  }
};

/// Which rank holds which experts: consecutive runs, the first `crowded` of them one longer.
struct Placement {
  int experts = 0;
  int crowded = 0;
  Divisor few{};
  Divisor many{};

  static Placement of(int experts, int ranks) {
    return {experts, experts % ranks, Divisor::of(larger(experts / ranks, 1)), Divisor::of(experts / ranks + 1)};
  }
  [[nodiscard]] EXPERTWAY_SHARED int first(int rank) const { return rank * (many.value - 1) + smaller(rank, crowded); }
  [[nodiscard]] EXPERTWAY_SHARED int count(int rank) const { return many.value - (rank < crowded ? 0 : 1); }
  [[nodiscard]] EXPERTWAY_SHARED int owner(int expert) const {
    return expert < crowded * many.value ? many.divide(expert) : few.divide(expert - crowded);
  }
};

struct Range {
  int first;
  int count;

  /// Up to `most` items, leaving out the first `skipped`.
  [[nodiscard]] EXPERTWAY_SHARED Range part(int skipped, int most) const {
    return {first + skipped, larger(0, smaller(most, count - skipped))};
  }
};

/// Deals items round-robin to `players` workers, across calls, so that short lists still spread over all of them.
class Dealer {
 public:
  EXPERTWAY_SHARED Dealer(int player, int players) : next_(player), players_(players) {}

  template <class Work>
  EXPERTWAY_SHARED void deal(int items, Work work) {
    for (; next_ < items; next_ += players_) work(next_);
    next_ -= items;
  }

 private:
  int next_;
  int players_;
};

EXPERTWAY_SHARED int count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

class RankSet {
 public:
  static_assert(kMaxRanks <= 128);

  EXPERTWAY_SHARED void insert(int rank) {
    low_ |= rank < 64 ? bit(rank) : 0;
    high_ |= rank < 64 ? 0 : bit(rank);
  }
  [[nodiscard]] EXPERTWAY_SHARED bool contains(int rank) const { return ((rank < 64 ? low_ : high_) & bit(rank)) != 0; }
  [[nodiscard]] EXPERTWAY_SHARED int size() const { return count_bits(low_) + count_bits(high_); }
  [[nodiscard]] EXPERTWAY_SHARED int count_below(int rank) const {
    return rank < 64 ? count_bits(low_ & (bit(rank) - 1)) : count_bits(low_) + count_bits(high_ & (bit(rank) - 1));
  }

 private:
  EXPERTWAY_SHARED static uint64_t bit(int rank) { return uint64_t{1} << (static_cast<unsigned>(rank) % 64); }

  uint64_t low_ = 0;
  uint64_t high_ = 0;
};

}  // namespace expertway
