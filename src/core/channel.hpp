// One channel's connection to the other ranks for one launch: addresses, tagged words, and every wait.
#pragma once

#include "core/alarm.hpp"
#include "core/calls.hpp"
#include "core/progress.hpp"
#include "core/team.hpp"

namespace expertway {

/// Each thread of the team has its own copy. A thread that fails stops waiting and goes on to the next `sync`, which
/// may be the one in `close`. That returns false on all threads, and no thread enters a barrier after it.
template <class Team>
class Channel {
 public:
  EXPERTWAY_SHARED Channel(Team& team, const Call& call) : team_(team), call_(call) {}

  /// Finds the call's number and lane. When sending, it first waits until every rank has left that lane.
  /// Includes a `sync`.
  EXPERTWAY_SHARED bool open() {
    Control* control = call_.control(call_.rank);
    const int thread = thread_of(team_);
    // These loads are independent, so they share one trip to memory.
    const uint64_t started = control->started[team_.channel()] + (call_.runs(kSend) ? 1 : 0);
    const uint64_t announced = team_.channel() == 0 ? control->announced : 0;
    const uint64_t alarm = load_word(&control->alarm);
    uint64_t finished = load_word(&control->finished[thread < call_.ranks.value ? thread : 0]);

    const uint64_t number = call_.first_call + started - 1 - call_.age;
    id_ = static_cast<uint32_t>(number % (1U << 31U)) + 1;
    tag_ = Tag(number);
    lane_ = call_.windows + call_.window.lane_offset(number);
    if (alarm != 0) {
      heed_alarm(call_);
      ok_ = false;
    }
    if (call_.runs(kSend)) {
      each(team_, call_.ranks.value, [&](int peer) {
        if (peer == thread && finished + 2 >= started) return;
        // The peer no longer touches the lane of the call before last. Partner: `announce_finished`.
        wait(Phase::kEarlierCall, [&] { return peer; }, [&] { return load_word(&control->finished[peer]) + 2 >= started; });
      });
    }
    if (thread == 0) team_.connect(line(team_.channel()));
    if (!sync()) return false;
    if (call_.runs(kSend)) {
      const int channels = call_.geometry.channels.value;
      each_beside(team_, call_.geometry.channels.divide(kMaxChannels - 1 - team_.channel()) + 1,
                  [&](int copy) { control->started[team_.channel() + copy * channels] = started; });
    }
    return team_.channel() != 0 || announce_finished(announced, started - call_.unfinished);
  }

  /// Ends the launch's work. Returns whether all of it succeeded.
  EXPERTWAY_SHARED bool close() { return sync(); }

  EXPERTWAY_SHARED bool sync() {
    if (!stopped_) stopped_ = !team_.sync(ok_);
    ok_ = !stopped_;
    return ok_;
  }

  EXPERTWAY_SHARED void fail(Problem problem, int peer, int detail, int64_t value, int64_t limit) {
    if (ok_) raise_alarm(call_, problem, peer, detail, value, limit);
    ok_ = false;
  }

  /// Names this call in the batch that it makes. Never zero.
  [[nodiscard]] EXPERTWAY_SHARED uint32_t id() const { return id_; }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* slots(int rank) const {
    return lane_ + rank * call_.window_stride + call_.window.tagged_bytes();
  }

  EXPERTWAY_SHARED void post(int peer, int index, uint64_t payload) const {
    store_word(word(peer, index), tag_.seal(payload));
    count_traffic(peer, kRoutingTraffic, sizeof(uint64_t));
  }

  /// A look at a word that does not wait, so that its latency can overlap another word's.
  [[nodiscard]] EXPERTWAY_SHARED uint64_t peek(int index) const { return load_word(word(call_.rank, index)); }

  /// The payload that `peer` posts, or zero after a failure.
  EXPERTWAY_SHARED uint64_t take(int index, int peer, Phase phase, uint64_t peeked = 0) {
    uint64_t value = peeked;
    const bool arrived =
        tag_.matches(value) || wait(phase, [&] { return peer; }, [&] { return tag_.matches(value = peek(index)); });
    return arrived ? value & Tag::kPayloadMask : 0;
  }

  /// For a word that this same call will post again. The next `announce` publishes it.
  EXPERTWAY_SHARED void erase(int index) const { store_word(word(call_.rank, index), 0); }

  EXPERTWAY_SHARED void post_header(uint32_t batch) const {
    if (team_.channel() != 0) return;
    each_beside(team_, call_.ranks.value * kFieldCount, [&](int index) {
      const int field = index % kFieldCount;
      post(index / kFieldCount, call_.rank * kFieldCount + field, header(field, batch));
    });
  }

  /// Nothing else that peers wrote may be used before this and a `sync`. `tokens` may be null.
  EXPERTWAY_SHARED void check_headers(uint32_t batch, int32_t* tokens) {
    each_beside(team_, call_.ranks.value * kFieldCount, [&](int index) {
      const int peer = index / kFieldCount;
      const int field = index % kFieldCount;
      const auto theirs = static_cast<uint32_t>(take(index, peer, Phase::kHeader));
      if (field == kTokens) {
        if (tokens != nullptr) tokens[peer] = static_cast<int32_t>(theirs);
      } else if (theirs != header(field, batch)) {
        report_mismatch(peer, batch);
      }
    });
  }

  /// Starts following the peers' progress on a channel: until they have sent everything, or `to_the_end`.
  EXPERTWAY_SHARED void watch(int channel, bool to_the_end) {
    watched_ = channel;
    if (thread_of(team_) == 0) team_.watch(line(channel), to_the_end);
  }

  // By a whole warp: wait until every rank has sent, or received, that many rounds.
  EXPERTWAY_SHARED bool await_sent(int rounds) { return await(Phase::kRows, {rounds, 0}); }
  EXPERTWAY_SHARED bool await_received(int rounds) { return await(Phase::kCredit, {0, rounds}); }

  EXPERTWAY_SHARED void count_traffic(int peer, TrafficKind kind, int bytes) const {
    if (call_.count_traffic) fetch_add(&call_.control(call_.rank)->traffic[peer][kind], bytes);
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED uint64_t* word(int rank, int index) const {
    return reinterpret_cast<uint64_t*>(lane_ + rank * call_.window_stride) + index;
  }

  [[nodiscard]] EXPERTWAY_SHARED ProgressLine line(int channel) const {
    const int index = call_.geometry.progress + channel * call_.geometry.progress_stride;
    return {lane_ - call_.windows + index * static_cast<int64_t>(sizeof(uint64_t)), tag_};
  }

  [[nodiscard]] EXPERTWAY_SHARED uint32_t header(int field, uint32_t batch) const {
    return field == kBatch ? batch : call_.fields[field];
  }

  /// Names the first field that differs: the later ones often differ only because of it.
  EXPERTWAY_SHARED void report_mismatch(int peer, uint32_t batch) {
    EXPERTWAY_NO_UNROLL
    for (int field = 0; field < kTokens && ok_; ++field) {
      const auto theirs = static_cast<uint32_t>(take(peer * kFieldCount + field, peer, Phase::kHeader));
      if (theirs != header(field, batch)) fail(Problem::kMismatch, peer, field, theirs, header(field, batch));
    }
  }

  /// The only loop that waits. It ends when `ready`, on any rank's alarm, or at the deadline.
  template <class Culprit, class Ready>
  EXPERTWAY_SHARED bool wait(Phase phase, Culprit culprit, Ready ready) {
    int64_t deadline = 0;
    EXPERTWAY_NO_UNROLL
    for (uint32_t spins = 1; ok_ && !ready(); ++spins) {
      if (!team_.pause(spins)) continue;
      if (deadline == 0) deadline = team_.now_ns() + call_.timeout_ns;
      if (load_word(&call_.control(call_.rank)->alarm) != 0) {
        heed_alarm(call_);
        ok_ = false;
      } else if (team_.now_ns() > deadline) {
        fail(Problem::kTimeout, culprit(), static_cast<int>(phase), 0, call_.timeout_ns);
      }
    }
    return ok_;
  }

  EXPERTWAY_SHARED bool await(Phase phase, Progress goal) {
    const auto reached = [&](Progress progress) {
      return progress.sent >= goal.sent && progress.received >= goal.received;
    };
    const auto culprit = [&] {
      int peer = call_.rank;  // Last of all: this rank may itself be held up by a peer.
      EXPERTWAY_NO_UNROLL
      for (int other = call_.ranks.value - 1; other >= 0; --other) {
        if (other != call_.rank && !reached(line(watched_).read(call_, other))) peer = other;
      }
      return peer;
    };
    ok_ = team_.ballot(!wait(phase, culprit, [&] { return reached(team_.slowest()); })) == 0;
    return ok_;
  }

  /// By channel 0. Those calls' launches have ended, which orders all their accesses before these stores.
  EXPERTWAY_SHARED bool announce_finished(uint64_t announced, uint64_t finished) {
    bool wiped = false;
    EXPERTWAY_NO_UNROLL
    for (uint64_t number = call_.first_call + announced; number != call_.first_call + finished; ++number) {
      if (!Tag::wipe_after(number)) continue;
      auto* words = reinterpret_cast<uint64_t*>(call_.windows + call_.rank * call_.window_stride +
                                                call_.window.lane_offset(number));
      each(team_, call_.window.tagged_words, [&](int index) { store_word(words + index, 0); });
      wiped = true;
    }
    if (wiped && !sync()) return false;
    each_beside(team_, call_.ranks.value, [&](int peer) {
      uint64_t* word = &call_.control(peer)->finished[call_.rank];
      // Frees those calls' lanes, and publishes a wipe. Partner: `open`.
      wiped ? store_release(word, finished) : store_word(word, finished);
      if (peer == 0) call_.control(call_.rank)->announced = finished;
    });
    return true;
  }

  Team& team_;
  const Call& call_;
  std::byte* lane_ = nullptr;  // In rank 0's window.
  Tag tag_{0};
  uint32_t id_ = 0;
  int watched_ = 0;
  bool ok_ = true;
  bool stopped_ = false;
};

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const Call& call) {
  Channel channel(team, call);
  if (channel.open() && call.runs(kSend)) {
    channel.post_header(0);
    channel.check_headers(0, nullptr);
  }
  channel.close();
}

}  // namespace expertway
