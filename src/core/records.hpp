// The records in which a batch keeps its routing. They do not depend on the number of channels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"
#include "expertway/options.hpp"

namespace expertway {

/// What combine needs in order to list a token's terms.
struct alignas(8) Order {
  uint8_t nth;          // Among the token's choices with this owner.
  uint8_t last_column;  // With this owner.
  // The term's place in each way of summing.
  uint8_t by_rank;
  uint8_t by_column;
  uint8_t at_home;
  // Of the whole token.
  uint8_t owners;
  uint8_t chosen;
};

/// On a token's home: one entry of `topk_ids`.
struct alignas(16) Choice {
  int32_t position;  // Among this rank's choices of that expert; if compact, among its tokens for that owner.
  int16_t expert;    // Counted within its owner.
  int16_t owner;     // -1 if nothing was chosen.
  Order order;

  static constexpr unsigned kPositionBits = 27;
  static constexpr unsigned kExpertBits = 13;
  static_assert(kMaxChoices < 1 << kPositionBits && kMaxExperts <= 1 << kExpertBits && kMaxTopk < 256);

  /// As the 48-bit payload of a tagged word.
  [[nodiscard]] EXPERTWAY_SHARED uint64_t pack(int column) const {
    return (static_cast<uint64_t>(column) << kExpertBits | static_cast<uint64_t>(expert)) << kPositionBits |
           static_cast<uint64_t>(position);
  }
};

/// On an expert's rank. Every token of every rank has `topk` of these, its choices on this rank first.
struct alignas(8) Route {
  int32_t row = -1;
  uint16_t expert = 0;
  uint8_t column = 0;
  uint8_t count = 0;  // How many of the token's routes are in use.

  /// From `Choice::pack`. The row is still only the choice's position.
  EXPERTWAY_SHARED static Route unpack(uint64_t payload, int count) {
    return {static_cast<int32_t>(payload % (1U << Choice::kPositionBits)),
            static_cast<uint16_t>((payload >> Choice::kPositionBits) % (1U << Choice::kExpertBits)),
            static_cast<uint8_t>(payload >> (Choice::kPositionBits + Choice::kExpertBits)),
            static_cast<uint8_t>(count)};
  }
};

/// The memory of a `Routing`.
struct RoutingView {
  uint64_t* id;  // One more than the number of the call that made it, or zero if that failed.
  Choice* choices;
  Route* routes;
  int32_t* counts;
  int32_t* offsets;
  int32_t* ends;
  int32_t* source_tokens;
  int32_t* source_starts;  // [ranks + 1]: the running sum of `source_tokens`, which indexes `routes`.
  int32_t* source_counts;
  int32_t* source_ends;
};

/// Addresses the rows of a [rows, ...] or [experts, rows, ...] tensor by a route's row number.
struct RowStrides {
  int64_t row = 0;
  int64_t slab = 0;  // What each slab adds beyond its rows' strides.

  [[nodiscard]] EXPERTWAY_SHARED int64_t offset(int row_number, int expert) const {
    return row_number * row + expert * slab;
  }
};

}  // namespace expertway
