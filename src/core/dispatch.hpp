// One channel of a dispatch. It is a pull: homes stage their tokens, and the experts' ranks fetch and place them.
#pragma once

#include "core/dispatch_rows.hpp"
#include "core/expert_signals.hpp"
#include "core/plan_experts.hpp"
#include "core/plan_home.hpp"
#include "core/rounds.hpp"

namespace expertway {

template <class Team>
class Dispatch {
 public:
  EXPERTWAY_SHARED Dispatch(Team& team, Channel<Team>& channel, const DispatchCall& call)
      : team_(team),
        channel_(channel),
        call_(call),
        segment_(team, call),
        home_(team, channel, call),
        experts_(team, channel, call),
        rows_(team, channel, call) {}

  EXPERTWAY_SHARED void run() {
    if (call_.steps == kClear) return clear_after_decode();
    exchange();
    close();
  }

 protected:  // `CrossDispatch` takes the same steps in another order.
  static constexpr int kPlanningWarps = (Team::kWarps + 2) / 4;  // Each for the home's half and for the experts'.

  EXPERTWAY_SHARED void exchange() {
    const Geometry& geometry = call_.geometry;
    const int own_rounds = geometry.rounds(geometry.slice(call_.tokens, team_.channel()).count);
    Rounds rounds(team_, channel_, call_, own_rounds, geometry.holds(call_.tokens));
    const int early = call_.runs(kSend) ? rounds.due() : 0;
    const int stagers = early > 0 ? Team::kWarps - 2 * kPlanningWarps : 1;
    if (Team::kWarps > 1 && early > 0 && team_.warp() >= stagers) rounds.sent_early(early);
    prepare();
    if (!channel_.open()) return;

    // The plan is made while the first rows are staged and their fence is under way.
    const auto stage_first = [&] {
      if (call_.runs(kSend) && own_rounds == 0) channel_.post_idle();
      Dealer dealer(team_.warp(), team_.warps());
      EXPERTWAY_NO_UNROLL
      for (int round = 0; round < early; ++round) {
        stage(round, dealer);
        rounds.sent_early(round + 1);
      }
    };
    const auto plan_at_home = [&] {
      if (call_.runs(kSend) && !call_.replay) home_.send();
    };
    const int home_warps = call_.runs(kSend) && !call_.replay ? Team::kWarps - stagers - kPlanningWarps : 0;
    if (!channel_.parallel(stagers, home_warps, stage_first, plan_at_home, [&] { plan_here(); })) return;
    if (!call_.runs(kReceive)) return;

    const Share& share = segment_.share();
    const bool reuses_mail = !call_.replay && segment_.reuses_mail(share);
    if (reuses_mail) segment_.recycle_mail(channel_, 0);
    Dealer dealer(team_.warp(), Team::kWarps);
    const auto move = [&](bool sending, int round) {
      if (sending) {
        stage(round, dealer);
        return true;
      }
      if (round > 0 && geometry.within_segment(round) == 0 && !next_segment(geometry.segment_of(round))) return false;
      pull(share, round, dealer);
      return true;
    };
    if (!rounds.run(geometry.rounds(share.length), !share.whole || reuses_mail, [] { return true; }, move)) return;
    if (call_.clears) clear_empty_rows();
  }

  EXPERTWAY_SHARED void stage(int round, Dealer& dealer) const {
    const Geometry& geometry = call_.geometry;
    const int first = round << geometry.chunk_log2;
    rows_.stage(geometry.slice(call_.tokens, team_.channel()).part(first, geometry.chunk()), first,
                geometry.holds(call_.tokens), dealer);
  }

  EXPERTWAY_SHARED void pull(const Share& share, int round, Dealer& dealer) const {
    rows_.pull(share, segment_.jobs(call_.arrivals, round), segment_.job_count(call_.arrivals, round),
               team_.scratch(call_.targets), dealer);
  }

  EXPERTWAY_SHARED void close() {
    if (channel_.close()) return;
    if (!call_.replay) experts_.abandon();
    if (call_.out_ids != nullptr) rows_.abandon_ids();
  }

  /// By the warps that would otherwise wait for the channel to open.
  EXPERTWAY_SHARED void prepare() {
    segment_.clear(call_.arrivals);
    if (call_.replay) {
      experts_.recall_counts();
      if (team_.warp() == Team::kWarps / 2) segment_.recall(channel_);
      meter_slice(team_, call_);
    } else if (call_.runs(kSend)) {
      home_.prepare();
    }
  }

  /// Returns the batch that the header names.
  EXPERTWAY_SHARED uint32_t greet() {
    const uint32_t batch = call_.replay ? static_cast<uint32_t>(*call_.routing.id) : 0;
    channel_.greet(batch);
    if (call_.runs(kSend) && !call_.replay && team_.channel() == 0 && team_.thread() == 0) {
      store_word(call_.routing.id, channel_.id());
    }
    return batch;
  }

  EXPERTWAY_SHARED void plan_here() {
    const uint32_t batch = greet();
    const bool summarises = !call_.replay && experts_.keeps_summary();
    if (!call_.runs(kReceive) && !(call_.runs(kCount) && summarises)) return;
    if (call_.replay) channel_.check_headers(batch, nullptr);
    if (!(call_.replay ? channel_.sync() : experts_.receive_sizes())) return;
    const Share& share = segment_.share();
    if (share.length == 0 && !summarises && !call_.clears) return;
    if (call_.runs(kReceive) && share.length > 0 && team_.thread() == team_.threads() - 1) {
      channel_.watch(share.slice, !share.whole || segment_.reuses_mail(share));
    }
    if (!call_.replay && !experts_.receive_counts()) return;
    if (call_.runs(kCount)) {
      experts_.report_counts();
      return;
    }
    experts_.list_jobs(0);
    if (summarises) experts_.write_summary();
  }

  EXPERTWAY_SHARED bool next_segment(int number) {
    // Waits for the warps that still use the last segment's jobs.
    if (!channel_.sync()) return false;
    segment_.clear(call_.arrivals);
    if (!call_.replay && !home_.send_segment(number + 1)) return false;
    if (!channel_.sync()) return false;
    experts_.list_jobs(number);
    if (!channel_.sync()) return false;
    if (!call_.replay) segment_.recycle_mail(channel_, number);
    return true;
  }

  EXPERTWAY_SHARED void clear_after_decode() {
    experts_.recall_counts();
    team_.sync(true);
    clear_empty_rows();
  }

  EXPERTWAY_SHARED void clear_empty_rows() {
    const int channels = call_.geometry.channels.value;
    if (call_.compact()) rows_.clear_ids(experts_.arrived_tokens());
    if (call_.zero == Zero::kNone) return;
    Dealer dealer(team_.warp() * channels + team_.channel(), Team::kWarps * channels);
    experts_.each_empty_run(call_.zero == Zero::kGaps, [&](Range run, int expert) {
      dealer.deal(run.count, [&](int index) { rows_.zero_row(run.first + index, expert); });
    });
  }

  Team& team_;
  Channel<Team>& channel_;
  const DispatchCall& call_;
  Segment<Team> segment_;
  HomePlan<Team> home_;
  ExpertPlan<Team> experts_;
  DispatchRows<Team> rows_;
};

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const DispatchCall& call) {
  Channel channel(team, call);
  Dispatch(team, channel, call).run();
  signal_all_experts(team, call);
}

}  // namespace expertway
