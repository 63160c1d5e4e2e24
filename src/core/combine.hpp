// One channel of a combine. It is a push: the experts' ranks write sums into the homes' windows.
#pragma once

#include "core/combine_tails.hpp"
#include "core/rounds.hpp"

namespace expertway {

template <class Team, class Places = NodePlaces<Team>>
class Combine {
 public:
  EXPERTWAY_SHARED Combine(Team& team, Channel<Team>& channel, const CombineCall& call)
      : team_(team), channel_(channel), call_(call), segment_(team, call), jobs_(team, channel, call) {}

  EXPERTWAY_SHARED void run() {
    prepare();
    if (channel_.open() && plan()) exchange();
    close();
  }

 protected:  // `CrossCombine` takes the same steps in another order.
  static constexpr int kGreetingWarps = Team::kWarps / 6;

  /// By the warps that would otherwise wait for the channel to open.
  EXPERTWAY_SHARED void prepare() {
    if (team_.warp() == Team::kWarps / 2) segment_.recall(channel_);
    segment_.clear(call_.arrivals);
    segment_.clear(call_.sums);
    meter_slice(team_, call_);
  }

  EXPERTWAY_SHARED void close() {
    if (!channel_.close())
      spoil_output(team_, call_, batch() == 0 ? share_of(call_, team_.channel(), call_.tokens) : segment_.share());
  }

  [[nodiscard]] EXPERTWAY_SHARED uint32_t batch() const { return static_cast<uint32_t>(*call_.routing.id); }

  /// Whether this launch pushes rows. A send half pushes all or none.
  [[nodiscard]] EXPERTWAY_SHARED bool pushes() const {
    return segment_.share().whole ? call_.runs(kSend) : call_.runs(kReceive);
  }

  EXPERTWAY_SHARED bool plan() {
    const auto mail = [&] {
      if (call_.mails_weights() && call_.runs(kSend)) {
        const int segments = call_.geometry.segments(segment_.share().length);
        EXPERTWAY_NO_UNROLL
        for (int number = 0; number < smaller(2, segments); ++number) jobs_.mail_weights(number);
      }
    };
    const auto greet = [&] {
      channel_.greet(batch());
      if (team_.thread() == 0 && segment_.share().length > 0) channel_.watch(team_.channel(), false);
      // A rank that makes another call would never send the weights that the third crew waits for.
      if (call_.mails_weights() && call_.runs(kSend) && team_.channel() == 0) channel_.check_headers(batch(), nullptr);
    };
    const auto list = [&] {
      if (pushes()) jobs_.list_pushes(0);
    };
    if (!channel_.parallel(kGreetingWarps, kGreetingWarps, mail, greet, list)) return false;
    if (call_.mails_weights() && pushes()) segment_.recycle_mail(channel_, 0);
    return true;
  }

  EXPERTWAY_SHARED void exchange() {
    const Geometry& geometry = call_.geometry;
    const Share& share = segment_.share();
    // Channel 0 always stays, so that ranks that disagree find out even if they have no tokens.
    if (share.length == 0 && team_.channel() != 0) return;
    // This runs while the first rows' fence is under way.
    const auto list_sums = [&] {
      return channel_.parallel(
          kGreetingWarps, 0, [&] { channel_.check_headers(batch(), nullptr); }, [] {}, [&] { jobs_.list_sums(0); });
    };
    Dealer dealer(team_.warp(), Team::kWarps);
    const auto move = [&](bool sending, int round) {
      if (round > 0 && geometry.within_segment(round) == 0 && !next_segment(sending, geometry.segment_of(round))) {
        return false;
      }
      return move_rows(share, sending, round, dealer);
    };
    Rounds(team_, channel_, call_, geometry.rounds(share.length), share.whole)
        .run(geometry.rounds(jobs_.own_slice().count), !share.whole, list_sums, move);
  }

  EXPERTWAY_SHARED bool move_rows(const Share& share, bool sending, int round, Dealer& dealer) {
    if (call_.has_tails() && !move_tails(sending, round)) return false;
    const JobList& list = sending ? call_.arrivals : call_.sums;
    sum_jobs(team_, channel_, call_, share, segment_.jobs(list, round), segment_.job_count(list, round),
             team_.scratch(call_.terms), sending, dealer);
    return true;
  }

  EXPERTWAY_SHARED bool move_tails(bool sending, int round) const {
    const CombineTails<Team, Places> tails(team_, channel_, call_);
    if (!sending) return tails.collect(round);
    tails.push(round);
    return true;
  }

  EXPERTWAY_SHARED bool next_segment(bool sending, int number) {
    // Waits for the warps that still use the last segment's jobs.
    if (!channel_.sync()) return false;
    segment_.clear(sending ? call_.arrivals : call_.sums);
    const bool mails = sending && call_.mails_weights();
    if (mails && number + 1 < call_.geometry.segments(segment_.share().length)) {
      // A rank that has sent a round of a segment has emptied that segment's mailbox.
      if (!channel_.await({call_.geometry.first_round(number - 1) + 1, 0})) return false;
      jobs_.mail_weights(number + 1);
    }
    if (!channel_.sync()) return false;
    sending ? jobs_.list_pushes(number) : jobs_.list_sums(number);
    if (!channel_.sync()) return false;
    if (mails) segment_.recycle_mail(channel_, number);
    return true;
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
  Segment<Team> segment_;
  CombineJobs<Team, Places> jobs_;
};

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const CombineCall& call) {
  Channel channel(team, call);
  Combine(team, channel, call).run();
}

}  // namespace expertway
