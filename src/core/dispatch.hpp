// One channel of a dispatch. It is a pull: homes stage their tokens, and the experts' ranks fetch and place them.
#pragma once

#include "core/dispatch_rows.hpp"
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
    exchange();
    team_.mark(9);
    if (channel_.close() || call_.replay) return;
    if (thread_of(team_) == 0) store_word(call_.routing.id, 0);
    if (experts_.keeps_summary()) experts_.write_empty_summary();
  }

 private:
  EXPERTWAY_SHARED void exchange() {
    const Geometry& geometry = call_.geometry;
    team_.mark(0);
    const uint32_t batch = call_.replay ? static_cast<uint32_t>(*call_.routing.id) : 0;
    if (call_.runs(kSend)) rows_.prefetch(0);
    if (call_.replay) {
      segment_.recall_sources();
      experts_.recall_counts();
      if (batch == 0) channel_.fail(Problem::kFailedBatch, 0, 0, 0, 0);
    } else if (call_.runs(kSend)) {
      home_.prepare();
    }
    if (!channel_.open()) return;
    team_.mark(1);

    // The first rows go before the plan, which then runs while their fence is under way.
    const int own_rounds = geometry.rounds(geometry.slice(call_.tokens, team_.channel()).count);
    Rounds rounds(team_, channel_, call_, own_rounds, geometry.holds(call_.tokens));
    const auto stage = [&](int round) {
      rows_.prefetch(round + 1);
      rows_.stage(round);
      return true;
    };
    if (call_.runs(kSend)) {
      channel_.post_header(batch);
      if (!call_.replay && team_.channel() == 0 && thread_of(team_) == 0) store_word(call_.routing.id, channel_.id());
      if (!rounds.start(stage)) return;
      team_.mark(2);
      if (!call_.replay && !home_.send()) return;
      team_.mark(3);
    }

    if (!call_.runs(kReceive) && !(call_.runs(kCount) && experts_.keeps_summary())) return;
    if (call_.replay) channel_.check_headers(batch, nullptr);
    if (!(call_.replay ? channel_.sync() : experts_.receive_counts())) return;
    if (call_.runs(kCount)) {
      experts_.report_counts();
      return;
    }
    team_.mark(6);

    const int most_tokens = segment_.most_tokens();
    const Share share = Share::of(geometry, team_.channel(), most_tokens, call_.knobs.v[kParts]);
    const bool credits = !geometry.holds(most_tokens) || geometry.segments(share.length) > 2;
    if (share.length > 0) {
      channel_.watch(share.slice, credits);
      if (!load_routes(share, 0)) return;
    }
    team_.mark(7);
    const auto pull = [&](int round) {
      const int number = segment_.begun_by(round);
      if (number > 0 && !next_segment(share, number)) return false;
      team_.mark(8);
      rows_.pull(share, round);
      return true;
    };
    if (!rounds.finish(geometry.rounds(share.length), credits, stage, pull)) return;
    if (!call_.replay && experts_.keeps_summary()) experts_.write_summary();
    clear_empty_rows();
  }

  EXPERTWAY_SHARED bool load_routes(const Share& share, int number) {
    if (!call_.replay) return experts_.receive_routes(share, number);
    segment_.each_entry(share, number, [&](int index, const SegmentEntry& entry) {
      segment_.routes()[index] = entry.exists ? call_.routing.routes[entry.record] : Route{};
    });
    return channel_.sync();
  }

  EXPERTWAY_SHARED bool next_segment(const Share& share, int number) {
    // The first barrier waits for the warps that still use the last segment's routes.
    return channel_.sync() && (call_.replay || home_.send_segment(number + 1)) && load_routes(share, number);
  }

  EXPERTWAY_SHARED void clear_empty_rows() {
    const int channels = call_.geometry.channels.value;
    if (call_.compact()) {
      experts_.each_empty_run(false, [&](Range run, int) {
        const Range mine = Range{0, run.count}.part(team_.channel() * divide_up(run.count, channels),
                                                    divide_up(run.count, channels));
        const int64_t first = int64_t{run.first + mine.first} * call_.topk.value;
        const int64_t count = int64_t{mine.count} * call_.topk.value;
        for (int64_t index = thread_of(team_); index < count; index += kThreadsOf<Team>) rows_.write_id(first + index, -1);
      });
    }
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
}

}  // namespace expertway
