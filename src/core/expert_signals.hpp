// The counters through which a call overlaps with the experts' kernels on its own device. A dispatch raises them, and a
// combine waits for them.
#pragma once

#include "core/channel.hpp"

namespace expertway {

/// By a whole warp, after a barrier that follows the channel's last write for these experts. Every channel adds its
/// part of one step, so none has to find out that it is the last.
template <class Team>
EXPERTWAY_SHARED void signal_experts(const Team& team, const DispatchCall& call, Range experts) {
  static_assert(kMaxChannels <= kSignalStep);
  const int part = team.channel() == 0 ? kSignalStep + 1 - call.geometry.channels.value : 1;
  // Publishes the channel's rows, scales, weights and summary. Partner: the consumer's acquire.
  each_lane(team, experts.count, [&](int index) { add_release(call.signals + experts.first + index, part); });
}

/// By the whole team, as the last work of a launch, and after a failure too.
template <class Team>
EXPERTWAY_SHARED void signal_all_experts(const Team& team, const DispatchCall& call) {
  if constexpr (Team::kExtras) {
    if (call.signals == nullptr || !(call.runs(kReceive) || call.runs(kClear))) return;
    team.sync(true);
    if (team.warp() == 0) signal_experts(team, call, {0, call.local_experts});
  }
}

EXPERTWAY_SHARED RowBlock block_of(const CombineCall& call, Route route) {
  return RowBlock::of(route.expert, (route.row - call.routing.offsets[route.expert]) / call.signal_rows);
}

EXPERTWAY_SHARED bool is_signalled(const CombineCall& call, RowBlock block) {
  // Makes the block's rows readable. Partner: the producer's release.
  return load_acquire(call.signals + (int64_t{block.expert()} * call.signal_blocks + block.index())) >=
         call.signal_value;
}

/// Peers that wait for this rank's rows may reach their deadlines first, but only this rank knows the cause.
EXPERTWAY_SHARED void explain_lateness(const CombineCall& call, RowBlock block) {
  const Control* control = call.control(call.rank);
  // Makes that rank's fault readable. Partner: `raise_alarm`.
  const uint64_t alarm = load_acquire(&control->alarm);
  if (alarm == 0) return;
  const Fault& theirs = control->failures[alarm - 1].fault;
  if (theirs.problem != Problem::kTimeout || theirs.peer != call.rank || !claim_failure(call)) return;
  const Fault fault{Problem::kTimeout, call.rank, static_cast<int>(Phase::kSignal), block.packed, theirs.limit};
  tell_host(call, failure_of(call, fault));
}

/// By one thread. Unless the channel has failed, a barrier then lets the others read the block's rows.
template <class Team>
EXPERTWAY_SHARED void await_signal(Channel<Team>& channel, const CombineCall& call, RowBlock block) {
  bool signalled = false;
  channel.wait(Phase::kSignal, call.rank, [&] { return signalled = is_signalled(call, block); }, block.packed);
  if (!signalled) explain_lateness(call, block);
}

}  // namespace expertway
