// The order in which a channel fills and empties slots. Dispatch and combine differ only in what a round moves.
#pragma once

#include "core/channel.hpp"

namespace expertway {

/// Each warp has its own copy, and warps may drift apart.
template <class Team>
class Rounds {
 public:
  /// `whole` says that each of the `to_send` rounds has slots of its own.
  EXPERTWAY_SHARED Rounds(Team& team, Channel<Team>& channel, const Call& call, int to_send, bool whole)
      : team_(team), channel_(channel), call_(call), to_send_(to_send), whole_(whole) {
    if (!call.runs(kSend) && whole) sent_ = to_send;
  }

  /// The rounds that can be sent by now. A send half sends all or none, so that no state passes to the receive half.
  [[nodiscard]] EXPERTWAY_SHARED int due() const {
    if (!call_.runs(kReceive)) return whole_ ? to_send_ : 0;
    return smaller(received_ + kLead, to_send_);
  }

  /// For the rounds that are due at the start, which need no credit: this warp's share of that many has been sent.
  EXPERTWAY_SHARED void sent_early(int rounds) {
    sent_ = rounds;
    announce();
  }

  /// Runs the rest as `move(sending, round)`, with `prepare()` just before the first receive; both return false on
  /// failure. With `credits`, some rank waits to hear what this one has received.
  template <class Prepare, class Move>
  EXPERTWAY_SHARED bool run(int to_receive, bool credits, Prepare prepare, Move move) {
    const int rounds = call_.runs(kReceive) ? larger(to_receive, to_send_) : 0;
    EXPERTWAY_NO_UNROLL
    while (true) {
      const bool sending = sent_ < due();
      if (!sending && received_ == 0 && call_.runs(kReceive) && !prepare()) return false;
      if (!sending && received_ >= rounds) return true;
      if (sending || received_ < to_receive) {
        const int credit = whole_ ? 0 : sent_ - call_.geometry.depth + 1;
        if (!channel_.await(sending ? Progress{0, credit} : Progress{received_ + 1, 0})) return false;
        if (!sending && received_ + 1 == rounds) team_.no_more_waits();
        if (!move(sending, sending ? sent_ : received_)) return false;
      }
      sent_ += sending ? 1 : 0;
      received_ += sending ? 0 : 1;
      // Each announcement costs a fence, so a credit rides on the next send's if the ring is deep enough to wait.
      const bool rides = sent_ < to_send_ && call_.geometry.depth >= 2 * kLead;
      if (sending || (credits && received_ < rounds && !rides)) announce();
    }
  }

 private:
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
