// One channel of a combine across nodes. A site's ranks push a remote home's rows to its relay, which returns their
// sum. A node's ranks meet after each round's pushes. That is also their credit: whoever reaches a meeting has relayed
// the round before, and has collected all but the last `kLead + 1`.
#pragma once

#include "core/combine.hpp"
#include "cross/site_sums.hpp"

namespace expertway {

template <class Team>
class CrossCombine : Combine<Team, CrossPlaces<Team>> {
  using Base = Combine<Team, CrossPlaces<Team>>;
  using Base::batch;
  using Base::call_;
  using Base::channel_;
  using Base::jobs_;
  using Base::segment_;
  using Base::team_;

 public:
  EXPERTWAY_SHARED CrossCombine(Team& team, Channel<Team>& channel, const CombineCall& call)
      : Base(team, channel, call),
        gateway_(team, channel, call),
        weights_(jobs_.places().parcels(kOutward)),
        sums_(jobs_.places().parcels(kHomeward)) {}

  EXPERTWAY_SHARED void run() {
    Base::prepare();
    if (gateway_.open()) exchange();
    Base::close();
    if (team_.crossing().carries_on()) gateway_.leave_if_failed();
  }

 private:
  static constexpr int kWeightsMeeting = 1;
  static_assert(kLead + kStandInRounds <= kRingRounds);

  EXPERTWAY_SHARED static int pushes_meeting(int round) { return kWeightsMeeting + 1 + round; }

  EXPERTWAY_SHARED void exchange() {
    channel_.greet(batch());
    gateway_.greet();
    if (call_.runs(kSend) && !gateway_.send_manifest(batch())) return;
    // Channel 0 always stays, since it forwards headers.
    const Share& share = segment_.share();
    if (share.length == 0 && team_.channel() != 0) return;

    const int rounds = call_.geometry.rounds(share.length);
    // A batch that fits is pushed before any of it is collected: a neighbour's send half may be waiting for the pushes.
    const int lag = share.whole ? rounds : kLead;
    const bool pushes = Base::pushes();
    if (call_.runs(kSend) && weights_lead_all() && !send_weights(rounds)) return;
    if (pushes && call_.mails_weights() && !send_first_weights(lag)) return;
    EXPERTWAY_NO_UNROLL
    for (int step = 0; step < rounds + lag; ++step) {
      if (pushes && step < rounds && !push(step, lag)) return;
      if (call_.runs(kReceive) && step >= lag && !collect(step - lag)) return;
    }
    if (call_.runs(kReceive)) check_everyone();
  }

  /// Before any other wait for a rank of another node.
  EXPERTWAY_SHARED bool check_everyone() {
    if (everyone_agrees_) return true;
    if (!gateway_.forward_headers(batch())) return false;
    channel_.check_headers(batch(), nullptr);
    everyone_agrees_ = channel_.sync();
    return everyone_agrees_;
  }

  /// Ranks with different masks can differ about whether all batches fit. One that thinks so waits for weights in its
  /// send half, so those of a batch that fits always leave in one.
  [[nodiscard]] EXPERTWAY_SHARED bool weights_lead_all() const {
    return call_.mails_weights() && team_.crossing().carries_on() && weights_.flow(call_.rank).whole;
  }

  EXPERTWAY_SHARED bool send_weights(int rounds) {
    EXPERTWAY_NO_UNROLL
    for (int round = 0; round < rounds; ++round) {
      if (!send_round_weights(round)) return false;
    }
    return true;
  }

  EXPERTWAY_SHARED bool send_first_weights(int rounds) {
    if (!weights_lead_all() && !send_weights(rounds)) return false;
    if (!check_everyone()) return false;
    offer_weights(0);
    return gateway_.meet(kWeightsMeeting);
  }

  /// These parcels have no slots: a token's entry is its weights.
  EXPERTWAY_SHARED bool send_round_weights(int round) {
    if (!weights_.flow(call_.rank).includes(team_.channel(), round)) return true;
    weights_.await_room(round);
    if (!channel_.sync()) return false;
    jobs_.each_own_choice(segment_.tokens(round), [&](int token, int column, int index) {
      EXPERTWAY_NO_UNROLL
      for (int site = 0; site < team_.topology().link_count[kOutward]; ++site) {
        if (weights_.open(site)) weights_.outgoing_entry(site, token)[column] = bits_as<uint32_t>(call_.weights[index]);
      }
    });
    if (!channel_.sync()) return false;
    weights_.send(round);
    return true;
  }

  /// After the next meeting, the node's ranks can read a round's weights: this rank's, and its guests'.
  EXPERTWAY_SHARED void offer_weights(int round) {
    jobs_.mail_weights(round);
    weights_.await(round, Phase::kWeights);
  }

  EXPERTWAY_SHARED bool push(int round, int lag) {
    const bool mails = call_.mails_weights();
    if (mails && !weights_lead_all() && !send_round_weights(round + lag)) return false;
    if (!move(true, round)) return false;
    if (mails) offer_weights(round + 1);
    if (!gateway_.arrive(pushes_meeting(round))) return false;
    // A rank that is a site by itself needs its neighbours only for weights or credits.
    if (mails || team_.topology().relays || !segment_.share().whole) {
      if (!gateway_.check_neighbours(batch()) || !gateway_.await_meeting(pushes_meeting(round))) return false;
    }
    if (mails) weights_.release(round);
    return SiteSums(team_, channel_, call_).run(round);
  }

  EXPERTWAY_SHARED bool collect(int round) {
    if (!check_everyone()) return false;
    if (!sums_.flow(call_.rank).includes(team_.channel(), round)) return true;
    if (!gateway_.await_meeting(pushes_meeting(round))) return false;
    sums_.await(round, Phase::kRows);
    if (!move(false, round) || !channel_.sync()) return false;
    sums_.release(round);
    return true;
  }

  /// Lists and runs a round's pushes or sums. No warp may still be using that list.
  EXPERTWAY_SHARED bool move(bool sending, int round) {
    segment_.clear(sending ? call_.arrivals : call_.sums);
    if (!channel_.sync()) return false;
    sending ? jobs_.list_pushes(round) : jobs_.list_sums(round);
    Dealer dealer(team_.warp(), Team::kWarps);
    return channel_.sync() && Base::move_rows(segment_.share(), sending, round, dealer);
  }

  Gateway<Team> gateway_;
  Parcels<Team> weights_;
  Parcels<Team> sums_;
  bool everyone_agrees_ = false;
};

template <class Team>
EXPERTWAY_SHARED void run(CrossingTeam<Team>& team, const Crossed<CombineCall>& call) {
  Channel channel(team, call);
  CrossCombine(team, channel, call).run();
}

}  // namespace expertway
