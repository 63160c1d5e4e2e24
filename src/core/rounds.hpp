// The order in which a channel fills and empties slots. Dispatch and combine differ only in what a round moves.
#pragma once

#include "core/channel.hpp"

namespace expertway {

/// `send(round)` and `receive(round)` are called by whole warps, which may drift apart, and return false on failure.
template <class Team>
class Rounds {
 public:
  /// `whole` says that each of the `to_send` rounds has slots of its own.
  EXPERTWAY_SHARED Rounds(Team& team, Channel<Team>& channel, const Call& call, int to_send, bool whole)
      : team_(team), channel_(channel), call_(call), to_send_(to_send), whole_(whole) {
    if (!call.runs(kSend) && whole) sent_ = to_send;
  }

  /// Sends what needs no credit. A send half sends all or nothing, so that no state passes to the receive half.
  template <class Send>
  EXPERTWAY_SHARED bool start(Send send) {
    if (to_send_ == 0) announce();
    return send_until(call_.runs(kReceive) ? call_.geometry.lead : (whole_ ? to_send_ : 0), send);
  }

  /// Runs the rest. With `credits`, some rank waits to hear what this one has received.
  template <class Send, class Receive>
  EXPERTWAY_SHARED bool finish(int to_receive, bool credits, Send send, Receive receive) {
    const int rounds = larger(to_receive, to_send_);
    EXPERTWAY_NO_UNROLL
    for (int round = 0; round < rounds; ++round) {
      if (!send_until(round + call_.geometry.lead, send)) return false;
      if (round < to_receive) {
        if (!channel_.await_sent(round + 1)) return false;
        if (round + 1 == rounds) team_.no_more_waits();
        if (!receive(round)) return false;
      }
      received_ = round + 1;
      if (credits && received_ < rounds) announce();
    }
    return true;
  }

 private:
  template <class Send>
  EXPERTWAY_SHARED bool send_until(int limit, Send send) {
    const int depth = call_.geometry.depth;
    EXPERTWAY_NO_UNROLL
    while (sent_ < smaller(limit, to_send_)) {
      if (!whole_ && sent_ >= depth && !channel_.await_received(sent_ - depth + 1)) return false;
      if (!send(sent_)) return false;
      ++sent_;
      announce();
    }
    return true;
  }

  /// Peers with longer slices must not wait for rounds that this rank does not have.
  EXPERTWAY_SHARED void announce() { team_.announce({sent_ == to_send_ ? Progress::kAll : sent_, received_}); }

  Team& team_;
  Channel<Team>& channel_;
  const Call& call_;
  int to_send_;
  bool whole_;
  int sent_ = 0;
  int received_ = 0;
};

}  // namespace expertway
