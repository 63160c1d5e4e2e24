// A channel of any transfer.
#pragma once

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

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const TransferCall& call) {
  Channel channel(team, call);
  stop_after_failure(team, channel, call);
  const CallKind kind = call.purpose.kind;
  if (call.only_meets) {
    Pipes(team, channel, call).meet_all();
  } else if (kind == CallKind::kPipelineSend) {
    pass_on(Carrier(team, channel, call));
  } else if (kind == CallKind::kLookUp) {
    LookUpChannel<Team>(team, channel, call).run();
  } else if (kind == CallKind::kCopyWeights || kind == CallKind::kAddGradients) {
    ReplicaChannel<Team>(team, channel, call).run();
  } else {
    CollectiveChannel<Team>(team, channel, call).run();
  }
  channel.close();
}

}  // namespace expertway
