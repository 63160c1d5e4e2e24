#pragma once

#include "core/indexing.hpp"
#include "core/records.hpp"
#include "core/team.hpp"

namespace expertway {

/// Where a token's `column` stands among its terms. `owner_of(column)` is a rank, or -1 for an unused column.
template <class Owner>
EXPERTWAY_SHARED Order order_of(int topk, int column, Owner owner_of) {
  const int owner = owner_of(column);
  RankSet all;
  RankSet from_here;
  int chosen = 0;
  int before = 0;
  int nth = 0;
  int last = column;
  EXPERTWAY_NO_UNROLL
  for (int other = topk - 1; other >= 0; --other) {
    const int rank = owner_of(other);
    if (rank >= 0) all.insert(rank);
    if (other == column) from_here = all;
    chosen += rank >= 0 ? 1 : 0;
    before += rank >= 0 && other < column ? 1 : 0;
    nth += rank == owner && other < column ? 1 : 0;
    last = rank == owner ? larger(last, other) : last;
  }
  const auto byte = [](int value) { return static_cast<uint8_t>(value); };
  return {byte(nth),
          byte(last),
          byte(all.count_below(larger(owner, 0))),
          byte(all.size() - from_here.size()),
          byte(before),
          byte(all.size()),
          byte(chosen)};
}

}  // namespace expertway
