// A channel of any transfer.
#pragma once

#include <type_traits>

#include "transfer/collective_channel.hpp"
#include "transfer/look_up_channel.hpp"
#include "transfer/replica_channel.hpp"

namespace expertway {

/// A pipeline's tensor is one message of each channel.
template <class Team>
EXPERTWAY_SHARED void pass_on(Carrier<Team> carrier) {
  const TransferCall& call = carrier.call;
  const Item& item = call.items[0];
  const Span span = carrier.stripe(item, {0, item.shard_bytes});
  if (call.runs(kReceive)) {
    carrier.receive_copy(call.peer, item.own + span.first, span.bytes);
  } else {
    carrier.send_copy(call.peer, item.own + span.first, span.bytes,
                      call.outputs == Copy::kToLargeOutput ? call.outputs : Copy::kToSlot);
  }
}

/// A call that failed may have left the counts anywhere, so those queued behind it must not trust them.
template <class Team>
EXPERTWAY_SHARED void stop_after_failure(Team& team, Channel<Team>& channel, const Call& call) {
  each(team, 1, [&](int) {
    channel.wait(Phase::kEarlierCall, call.rank, [&] { return load_word(&call.control(call.rank)->alarm) == 0; });
  });
}

template <Task kTask, class Team>
EXPERTWAY_SHARED void run_task(Team& team, const TransferCall& call) {
  Channel channel(team, call);
  stop_after_failure(team, channel, call);
  if constexpr (kTask == Task::kMeet) Pipes(team, channel, call).meet_all();
  if constexpr (kTask == Task::kPassOn) pass_on(Carrier(team, channel, call));
  if constexpr (kTask == Task::kLookUp) LookUpChannel<Team>(team, channel, call).run();
  if constexpr (kTask == Task::kCollective) CollectiveChannel<Team>(team, channel, call).run();
  if constexpr (kTask == Task::kReplicas) ReplicaChannel<Team>(team, channel, call).run();
  channel.close();
}

/// Calls `work` with the task as a constant.
template <class Work>
auto with_task(Task task, Work work) {
  if (task == Task::kPassOn) return work(std::integral_constant<Task, Task::kPassOn>{});
  if (task == Task::kLookUp) return work(std::integral_constant<Task, Task::kLookUp>{});
  if (task == Task::kCollective) return work(std::integral_constant<Task, Task::kCollective>{});
  if (task == Task::kReplicas) return work(std::integral_constant<Task, Task::kReplicas>{});
  return work(std::integral_constant<Task, Task::kMeet>{});
}

/// On the CPU.
template <class Team>
void run(Team& team, const TransferCall& call) {
  with_task(call.task, [&](auto task) { run_task<decltype(task)::value>(team, call); });
}

}  // namespace expertway
