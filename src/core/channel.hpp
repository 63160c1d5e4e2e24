// One channel's connection to the other ranks for one launch: addresses, tagged words, and every wait.
#pragma once

#include "core/alarm.hpp"
#include "core/calls.hpp"
#include "core/meters.hpp"
#include "core/progress.hpp"
#include "core/team.hpp"
#include "cross/alarm.hpp"

namespace expertway {

/// Each thread of the team has its own copy. A thread that fails stops waiting and goes on to the next `sync`, which
/// may be the one in `close`. That returns false on all threads, and no thread enters a barrier after it.
template <class Team>
class Channel {
 public:
  EXPERTWAY_SHARED Channel(Team& team, const Call& call) : team_(team), call_(call) {}

  /// Finds the call's number and lane. When sending, it first waits until every rank has left that lane.
  /// The first warp does that, while the others may prepare what its closing `sync` is to publish.
  EXPERTWAY_SHARED bool open() {
    if (team_.warp() == 0) find_lane();
    return sync();
  }

  /// Runs three tasks on three crews of warps, the first two of the given sizes, and then a `sync`. A single thread
  /// runs them in order, so a task may wait only for what the earlier ones post.
  template <class First, class Second, class Third>
  EXPERTWAY_SHARED bool parallel(int first_warps, int second_warps, First first, Second second, Third third) {
    if constexpr (Team::kWarps == 1) {
      first();
      if (ok_) second();
      if (ok_) third();
    } else {
      const int crew = team_.split(first_warps, second_warps);
      if (crew == 0) {
        first();
      } else if (crew == 1) {
        second();
      } else {
        third();
      }
      rejoin();
    }
    return sync();
  }

  /// Once in every launch, by any one crew: counts the call, posts its header, and frees the lanes of finished calls.
  EXPERTWAY_SHARED void greet(uint32_t batch) {
    if (call_.runs(kSend)) {
      if (team_.channel() == 0) post_header(batch);
      Control* control = call_.control(call_.rank);
      const int channels = call_.geometry.channels.value;
      EXPERTWAY_NO_UNROLL
      for (int copy = team_.channel() + team_.thread() * channels; copy < kMaxChannels;
           copy += team_.threads() * channels) {
        control->started[copy] = opening().started;
      }
    }
    if (team_.channel() == 0) announce_finished(opening().announced, opening().started - call_.unfinished);
  }

  /// The same by the team's last warp.
  EXPERTWAY_SHARED void greet_by_lanes(uint32_t batch) {
    team_.split(Team::kWarps - 1, 0);
    greet(batch);
    rejoin();
  }

  /// A barrier among all but the last warp. A `sync` must follow before a failure ends the work.
  EXPERTWAY_SHARED bool sync_all_but_last() {
    team_.split(Team::kWarps - 1, 0);
    sync();
    rejoin();
    return ok_;
  }

  /// Ends the launch's work, and reports a failure. Returns whether all of it succeeded.
  EXPERTWAY_SHARED bool close() {
    if (sync()) return true;
    if (team_.thread() != 0 || heed_alarm(call_)) return false;
    // News from the network ends a channel that has no fault of its own.
    Fault fault = !Team::kCrosses || team_.has_fault() ? team_.fault() : Fault{};
    if (fault.problem == Problem::kMismatch) name_first_difference(fault);
    if constexpr (Team::kCrosses) {
      raise_alarm_everywhere(team_, call_, fault);
    } else {
      if (fault.problem == Problem::kTimeout && fault.peer == kSlowestPeer) name_slowest_peer(fault);
      raise_alarm(call_, fault);
    }
    return false;
  }

  EXPERTWAY_SHARED bool sync() {
    if (!stopped_) stopped_ = !team_.sync(ok_);
    ok_ = !stopped_;
    return ok_;
  }

  EXPERTWAY_SHARED void fail(Problem problem, int peer, int detail, int64_t value, int64_t limit) {
    if (ok_) team_.note({problem, peer, detail, value, limit});
    ok_ = false;
  }

  /// Names this call in the batch that it makes. Never zero.
  [[nodiscard]] EXPERTWAY_SHARED uint32_t id() const { return opening().id; }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* slots(int rank) const { return lane(rank) + call_.window.tagged_bytes(); }

  /// Ranks on other nodes get nothing: their relays post to them.
  EXPERTWAY_SHARED void post(int peer, int index, uint64_t payload) const {
    if (remote(peer)) return;
    store_word(word(peer, index), opening().tag.seal(payload));
    count_traffic(peer, kRoutingTraffic, sizeof(uint64_t));
  }

  EXPERTWAY_SHARED void post_to_all(int index, uint64_t payload) const {
    if constexpr (Team::kCrosses) {
      EXPERTWAY_NO_UNROLL
      for (int seat = 0; seat < team_.topology().neighbour_count; ++seat) {
        post(team_.topology().neighbours[seat], index, payload);
      }
      return;
    }
    const uint64_t sealed = opening().tag.seal(payload);
    auto* address = reinterpret_cast<std::byte*>(word(0, index));
    EXPERTWAY_NO_UNROLL
    for (int peer = 0; peer < call_.ranks.value; ++peer, address += call_.window_stride) {
      store_word(reinterpret_cast<uint64_t*>(address), sealed);
      count_traffic(peer, kRoutingTraffic, sizeof(uint64_t));
    }
  }

  /// The payload that `peer` posts, or zero after a failure.
  EXPERTWAY_SHARED uint64_t take(int index, int peer, Phase phase) {
    const uint64_t* address = word(call_.rank, index);
    const Tag tag = opening().tag;
    uint64_t value = 0;
    return wait(phase, peer, [&] { return tag.matches(value = load_word(address)); }) ? value & Tag::kPayloadMask : 0;
  }

  /// For a word that this same call will post again. The next `announce` publishes it.
  EXPERTWAY_SHARED void erase(int index) const { store_word(word(call_.rank, index), 0); }

  /// Nothing else that peers wrote may be used before this and a `sync`. `tokens` may be null.
  EXPERTWAY_SHARED void check_headers(uint32_t batch, int32_t* tokens) {
    // With exact sizes, only the last channel waits in the first launch. Across nodes, the gateway does the timing.
    if (!Team::kCrosses && times_waits(call_.runs(kCount) ? call_.geometry.channels.value - 1 : 0)) [[unlikely]] {
      each_beside(team_, call_.ranks.value, [&](int peer) { time_arrival(peer); });
    }
    each(team_, call_.ranks.value * kFieldCount, [&](int index) { check_field(index, batch, tokens); });
  }

  /// The same by one warp.
  EXPERTWAY_SHARED void check_headers_by_lanes(uint32_t batch) {
    each_lane(team_, call_.ranks.value * kFieldCount, [&](int index) { check_field(index, batch, nullptr); });
  }

  /// Whether the call keeps statistics, and this is `channel`. One channel times a wait that all have.
  [[nodiscard]] EXPERTWAY_SHARED bool times_waits(int channel) const {
    return call_.meters != nullptr && team_.channel() == channel;
  }

  /// If `times_waits`, before any other wait for the peer: waits until it has begun the call, and adds up the time.
  EXPERTWAY_SHARED void time_arrival(int peer) {
    if (peer == call_.rank) return;
    const uint64_t* address = word(call_.rank, peer * kFieldCount + kKind);
    const Tag tag = opening().tag;
    Stopwatch stopwatch(arrival_meter(call_, peer));
    wait(Phase::kHeader, peer, [&] { return stopwatch.poll(team_, tag.matches(load_word(address))); });
    stopwatch.stop();
  }

  /// The same for all peers, by one warp of `channel`. There are no more ranks than lanes.
  EXPERTWAY_SHARED void time_arrivals_by_lanes(int channel) {
    if (!times_waits(channel)) [[likely]]
      return;
    if (team_.lane() < call_.ranks.value) time_arrival(team_.lane());
    team_.sync_lanes();
  }

  /// By one thread: starts following the peers' progress on a channel, until they have sent everything or `to_the_end`.
  EXPERTWAY_SHARED void watch(int channel, bool to_the_end) const { team_.watch(line(channel), to_the_end); }

  /// By a whole warp: waits until every rank has come that far.
  EXPERTWAY_SHARED bool await(Progress goal) {
    const auto ready = [&] {
      const Progress all = team_.slowest();
      return all.sent >= goal.sent && all.received >= goal.received;
    };
    const Phase phase = goal.sent > 0 ? Phase::kRows : Phase::kCredit;
    ok_ = team_.ballot(!wait(phase, kSlowestPeer, ready, larger(goal.sent, goal.received))) == 0;
    return ok_;
  }

  // By a whole warp, straight to and from the progress words.
  EXPERTWAY_SHARED void post_idle() const { line(team_.channel()).post_idle(team_, call_); }
  EXPERTWAY_SHARED void post_all_sent() const { line(team_.channel()).post(team_, call_, {Progress::kAll, 0}); }
  EXPERTWAY_SHARED void await_all_sent(int channel) {
    const ProgressLine theirs = line(channel);
    each_lane(team_, call_.ranks.value,
              [&](int peer) { wait(Phase::kRows, peer, [&] { return theirs.read(call_, peer).sent != 0; }); });
  }

  EXPERTWAY_SHARED void count_traffic(int peer, TrafficKind kind, int bytes) const {
    if (call_.count_traffic) [[unlikely]]
      fetch_add(&call_.control(call_.rank)->traffic[peer][kind], bytes);
  }

  [[nodiscard]] EXPERTWAY_SHARED uint64_t peek(int index) const { return load_word(word(call_.rank, index)); }
  [[nodiscard]] EXPERTWAY_SHARED Opening& opening() const { return *team_.scratch(Scratch<Opening>{0}); }

  [[nodiscard]] EXPERTWAY_SHARED ProgressLine line(int channel) const {
    const int index = call_.geometry.progress + channel * call_.geometry.progress_stride;
    return {opening().lane_offset + index * static_cast<int64_t>(sizeof(uint64_t)), opening().tag};
  }

  [[nodiscard]] EXPERTWAY_SHARED uint32_t header(int field, uint32_t batch) const {
    return field == kBatch ? batch : call_.fields[field];
  }

  EXPERTWAY_SHARED void check_field(int index, uint32_t batch, int32_t* tokens) {
    const int peer = index / kFieldCount;
    const int field = index % kFieldCount;
    const auto theirs = static_cast<uint32_t>(take(index, peer, Phase::kHeader));
    if (field == kTokens) {
      if (tokens != nullptr) tokens[peer] = static_cast<int32_t>(theirs);
    } else if (theirs != header(field, batch)) [[unlikely]] {
      fail(Problem::kMismatch, peer, field, theirs, header(field, batch));
    }
  }

  /// The only loop that waits. It ends when `ready`, when any thread or rank has failed, or at the deadline.
  template <class Ready>
  EXPERTWAY_SHARED bool wait(Phase phase, int peer, Ready ready, int goal = 0) {
    if (ready()) [[likely]]
      return ok_;
    int64_t deadline = 0;
    EXPERTWAY_NO_UNROLL
    for (uint32_t spins = 1; ok_ && !ready(); ++spins) {
      if (!team_.pause(spins)) [[likely]]
        continue;
      const int64_t now = team_.now_ns();
      if (deadline == 0) deadline = now + call_.timeout_ns;
      if (team_.has_fault() || load_word(&call_.control(call_.rank)->alarm) != 0) ok_ = false;
      if constexpr (Team::kCrosses) ok_ = ok_ && !network_failed(team_.directory());
      if (now > deadline) fail(Problem::kTimeout, peer, static_cast<int>(phase), goal, call_.timeout_ns);
    }
    return ok_;
  }

 private:
  static constexpr int kSlowestPeer = -1;  // Stands for a peer that `close` will name.

  [[nodiscard]] EXPERTWAY_SHARED bool remote(int rank) const {
    if constexpr (Team::kCrosses) return team_.topology().peers[rank].remote;
    return false;
  }
  /// Across nodes only this node's windows are mapped, around this rank's own.
  [[nodiscard]] EXPERTWAY_SHARED int window_of(int rank) const {
    if constexpr (Team::kCrosses) return team_.topology().peers[rank].window;
    return rank;
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* lane(int rank) const {
    if constexpr (Team::kCrosses) rank = window_of(rank);
    return call_.windows + rank * call_.window_stride + opening().lane_offset;
  }
  [[nodiscard]] EXPERTWAY_SHARED uint64_t* word(int rank, int index) const {
    return reinterpret_cast<uint64_t*>(lane(rank)) + index;
  }

  EXPERTWAY_SHARED void rejoin() {
    team_.join();
    stopped_ = false;
  }

  EXPERTWAY_SHARED void find_lane() {
    const Control* control = call_.control(call_.rank);
    // These loads are independent, so they share one trip to memory.
    const uint64_t started = control->started[team_.channel()] + (call_.runs(kSend) ? 1 : 0);
    const uint64_t announced = team_.channel() == 0 ? control->announced : 0;
    const uint64_t finished = load_word(&control->finished[team_.lane()]);
    ok_ = load_word(&control->alarm) == 0 && ok_;
    if constexpr (Team::kCrosses) ok_ = !network_failed(team_.directory()) && ok_;

    const uint64_t number = call_.first_call + started - 1 - call_.age;
    if (team_.lane() == 0) {
      opening() = {call_.window.lane_offset(number), Tag(number), static_cast<uint32_t>(number % (1U << 31U)) + 1,
                   started, announced};
      team_.connect(line(team_.channel()));
    }
    if (!call_.runs(kSend)) return;
    each_lane(team_, call_.ranks.value, [&](int peer) {
      if (remote(peer) || (peer < Team::kLanes && finished + 2 >= started)) return;
      // The peer no longer touches the lane of the call before last. Partner: `announce_finished`.
      wait(Phase::kEarlierCall, peer, [&] { return load_word(&control->finished[peer]) + 2 >= started; });
    });
  }

  EXPERTWAY_SHARED void post_header(uint32_t batch) const {
    each(team_, kFieldCount, [&](int field) { post_to_all(call_.rank * kFieldCount + field, header(field, batch)); });
  }

  /// Later fields often differ only because an earlier one does.
  EXPERTWAY_SHARED void name_first_difference(Fault& fault) const {
    EXPERTWAY_NO_UNROLL
    for (int field = fault.detail - 1; field >= 0; --field) {
      const uint64_t theirs = peek(fault.peer * kFieldCount + field);
      const uint64_t ours = peek(call_.rank * kFieldCount + field);
      if (theirs == ours || !opening().tag.matches(theirs) || !opening().tag.matches(ours)) continue;
      fault = {Problem::kMismatch, fault.peer, field, static_cast<uint32_t>(theirs), static_cast<uint32_t>(ours)};
    }
  }

  /// This rank is the last suspect, since it may itself be held up by a peer.
  EXPERTWAY_SHARED void name_slowest_peer(Fault& fault) const {
    fault.peer = call_.rank;
    int64_t least = fault.value;
    EXPERTWAY_NO_UNROLL
    for (int peer = 0; peer < call_.ranks.value; ++peer) {
      const Progress theirs = team_.watched_line().read(call_, peer);
      const int rounds = fault.detail == static_cast<int>(Phase::kRows) ? theirs.sent : theirs.received;
      if (peer == call_.rank || rounds >= least) continue;
      fault.peer = peer;
      least = rounds;
    }
  }

  /// By channel 0. Those calls' launches have ended, which orders all their accesses before these stores.
  EXPERTWAY_SHARED void announce_finished(uint64_t announced, uint64_t finished) {
    bool wiped = false;
    EXPERTWAY_NO_UNROLL
    for (uint64_t number = call_.first_call + announced; number != call_.first_call + finished; ++number) {
      if (!Tag::wipe_after(number)) [[likely]]
        continue;
      auto* words = reinterpret_cast<uint64_t*>(call_.windows + call_.rank * call_.window_stride +
                                                call_.window.lane_offset(number));
      each(team_, call_.window.tagged_words, [&](int index) { store_word(words + index, 0); });
      wiped = true;
    }
    if (wiped && !sync()) return;
    each_beside(team_, call_.ranks.value, [&](int peer) {
      uint64_t* word = &call_.control(window_of(peer))->finished[call_.rank];
      // Frees those calls' lanes, and publishes a wipe. Partner: `open`.
      if (!remote(peer)) wiped ? store_release(word, finished) : store_word(word, finished);
      if (peer == 0) call_.control(call_.rank)->announced = finished;
    });
  }

  Team& team_;
  const Call& call_;
  bool ok_ = true;
  bool stopped_ = false;
};

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const Call& call) {
  Channel channel(team, call);
  if (call.runs(kInterrupt)) {
    channel.fail(Problem::kInterrupted, 0, 0, 0, 0);
  } else if (channel.open()) {
    channel.greet(0);
    if (call.runs(kSend)) channel.check_headers(0, nullptr);
  }
  channel.close();
}

}  // namespace expertway
