// Choosing one replica of each logical expert that a token names.
#pragma once

#include "core/map_call.hpp"
#include "core/team.hpp"
#include "cross/alarm.hpp"

namespace expertway {

/// Which of `replicas` a token takes. Tokens step round a circle by the golden ratio, so any run of them covers it
/// evenly and no short period in the routing keeps in step. Ranks start apart, which spreads batches of one token.
EXPERTWAY_SHARED int replica_of(int rank, int token, int replicas) {
  constexpr uint32_t kTokenStep = 0x9E3779B9;  // The fractions of the golden ratio and of the root of two, in 32 bits.
  constexpr uint32_t kRankStep = 0x6A09E667;
  const uint32_t angle = static_cast<uint32_t>(token) * kTokenStep + static_cast<uint32_t>(rank) * kRankStep;
  return static_cast<int>(uint64_t{angle} * static_cast<uint32_t>(replicas) >> 32U);
}

template <class Team>
class ReplicaChooser {
 public:
  EXPERTWAY_SHARED ReplicaChooser(Team& team, const MapCall& call) : team_(team), call_(call) {}

  EXPERTWAY_SHARED void run() {
    team_.no_more_waits();
    const int topk = call_.topk.value;
    const Range slice = call_.geometry.slice(call_.tokens, team_.channel());
    each(team_, slice.count * topk, [&](int within_slice) {
      const int index = slice.first * topk + within_slice;
      store(index, slot_for(call_.logical[index], index / topk, index % topk));
    });
    if (team_.sync(ok_) || team_.thread() != 0 || heed_alarm(call_)) return;
    // The dispatch finds the alarm when it opens, and ends as after any earlier failure.
    const bool crosses = crossing().desk != nullptr;
    crosses ? raise_alarm_everywhere(*this, call_, team_.fault()) : raise_alarm(call_, team_.fault());
  }

  // What `raise_alarm_everywhere` needs of a team.
  [[nodiscard]] EXPERTWAY_SHARED const Crossing& crossing() const { return call_.crossing; }
  [[nodiscard]] EXPERTWAY_SHARED const Directory& directory() const { return call_.crossing.desk->directory; }

 private:
  EXPERTWAY_SHARED int64_t slot_for(int64_t id, int token, int column) {
    if (id == -1) return -1;
    const Ids& map = call_.map;
    const int experts = call_.logical.placement.experts;
    if (!call_.logical.names_expert(id)) return fail({Problem::kBadId, column, token, id, experts});
    const int row = static_cast<int>(id) * call_.width;
    int replicas = 0;
    EXPERTWAY_NO_UNROLL
    for (; replicas < call_.width; ++replicas) {
      const int64_t entry = map[row + replicas];
      if (entry == -1) break;
      if (!map.names_expert(entry)) {
        return fail({Problem::kBadReplica, replicas, static_cast<int>(id), entry, map.placement.experts});
      }
    }
    if (replicas > 0) return map[row + replica_of(call_.rank, token, replicas)];
    // Only an exchange that carries on may leave an expert out.
    return call_.crossing.carries_on() ? -1 : fail({Problem::kNoReplica, column, token, id, 0});
  }

  EXPERTWAY_SHARED void store(int index, int64_t slot) const {
    if (call_.logical.wide) {
      static_cast<int64_t*>(call_.slots)[index] = slot;
    } else {
      static_cast<int32_t*>(call_.slots)[index] = static_cast<int32_t>(slot);
    }
  }

  EXPERTWAY_SHARED int64_t fail(const Fault& fault) {
    if (ok_) team_.note(fault);
    ok_ = false;
    return -1;
  }

  Team& team_;
  const MapCall& call_;
  bool ok_ = true;
};

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const MapCall& call) {
  ReplicaChooser(team, call).run();
}

}  // namespace expertway
