// The protocol is written once, against a Team: the threads that run one channel. On the GPU that is a block's worker
// warps (cuda/team.cuh). On the CPU it is one thread, as one warp of one lane (cpu/team.hpp). A Team has:
//
//   channel(), thread(), threads(), warp(), warps(), lane(), kWarps, kLanes, scratch(Scratch<T>)
//   sync(ok)               a barrier that returns whether every thread passed true
//   split(first, second)   if kWarps > 1: until `join`, the team is only this thread's crew; see `Channel::parallel`
//   add(counter)           an atomic increment in scratch memory, which returns the old value
//   ballot, least, most, running_sum, last, sync_lanes            across a warp's lanes
//   connect(line), announce(progress), watch(line), slowest()     progress flags (progress.hpp)
//   pause(spins), now_ns()               for waits; `pause` returns whether it is time to look at the deadline
//   note(fault), has_fault(), fault()    keep the channel's first failure
//   no_more_waits()                      the rest of this launch needs nothing from a peer
//   copy, cast, sum, sum_plain, fill, forget     a warp's work on a piece of a row
//   finish_stores()                      before a barrier that is to publish stores to a large output
//   kExtras                        whether it may be given a call with `extras`
//   kCrosses                             whether it is a `CrossingTeam` (cross/crossing.hpp)
#pragma once

#include "core/portable.hpp"

namespace expertway {

/// Where a row is going, which decides how it should use the cache.
enum class Copy : uint8_t { kToSlot, kToOutput, kToLargeOutput };

#ifdef __CUDA_ARCH__
// Most of these loops run once, and code that is not in the instruction cache is slow.
#define EXPERTWAY_NO_UNROLL _Pragma("unroll 1")
#define EXPERTWAY_UNROLL(times) _Pragma(EXPERTWAY_TEXT(unroll times))
#define EXPERTWAY_TEXT(tokens) #tokens
#else
#define EXPERTWAY_NO_UNROLL
#define EXPERTWAY_UNROLL(times)
#endif

// These loops end by rejoining the warp's lanes, which a long wait in `work` can leave running apart.

/// Spreads `work(0 .. count - 1)` over the team's threads.
template <class Team, class Work>
EXPERTWAY_SHARED void each(const Team& team, int count, Work work) {
  EXPERTWAY_NO_UNROLL
  for (int index = team.thread(); index < count; index += team.threads()) work(index);
  team.sync_lanes();
}

/// The same from the last thread down, so that it runs beside a short `each` rather than after it.
template <class Team, class Work>
EXPERTWAY_SHARED void each_beside(const Team& team, int count, Work work) {
  EXPERTWAY_NO_UNROLL
  for (int index = team.threads() - 1 - team.thread(); index < count; index += team.threads()) work(index);
  team.sync_lanes();
}

/// Spreads the work over one warp's lanes.
template <class Team, class Work>
EXPERTWAY_SHARED void each_lane(const Team& team, int count, Work work) {
  EXPERTWAY_NO_UNROLL
  for (int index = team.lane(); index < count; index += Team::kLanes) work(index);
  team.sync_lanes();
}

/// By one warp: calls `store(i, sum of value(j) for j < i)` for each i, and returns the whole sum.
template <class Team, class Value, class Store>
EXPERTWAY_SHARED auto exclusive_sums(const Team& team, int count, Value value, Store store) {
  decltype(value(0)) total = 0;
  EXPERTWAY_NO_UNROLL
  for (int first = 0; first < count; first += Team::kLanes) {
    const int index = first + team.lane();
    const auto mine = index < count ? value(index) : 0;
    const auto through_mine = total + team.running_sum(mine);
    if (index < count) store(index, through_mine - mine);
    total = team.last(through_mine);
  }
  return total;
}

}  // namespace expertway
