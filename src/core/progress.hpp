// The one flag that orders rows: each channel tells the same channel of every rank how far it has come.
#pragma once

#include <cstdint>

#include "core/atomics.hpp"
#include "core/calls.hpp"
#include "core/team.hpp"

namespace expertway {

struct Progress {
  static constexpr unsigned kBits = 24;
  static constexpr int kAll = (1 << kBits) - 1;
  static_assert(kMaxTokens < kAll && 2 * kBits <= Tag::kPayloadBits);

  int sent = 0;      // Rounds whose slots are filled.
  int received = 0;  // Rounds whose slots may be filled again.

  [[nodiscard]] EXPERTWAY_SHARED uint64_t pack() const {
    return static_cast<uint64_t>(sent) << kBits | static_cast<uint64_t>(received);
  }
  EXPERTWAY_SHARED static Progress unpack(uint64_t word) {
    return {static_cast<int>(word >> kBits & kAll), static_cast<int>(word & kAll)};
  }
};

/// Where one channel's progress words are in every window: a word per rank.
struct ProgressLine {
  int64_t offset;
  Tag tag;

  [[nodiscard]] EXPERTWAY_SHARED uint64_t* word(const Call& call, int window, int writer) const {
    return reinterpret_cast<uint64_t*>(call.windows + window * call.window_stride + offset) + writer;
  }

  /// By one warp.
  template <class Team>
  EXPERTWAY_SHARED void post(const Team& team, const Call& call, Progress progress) const {
    // Publishes the slots that this channel filled, and the end of its use of those it emptied. Partner: `read`.
    each_lane(team, call.ranks.value,
              [&](int peer) { store_release(word(call, peer, call.rank), tag.seal(progress.pack())); });
  }

  /// By one warp, for a channel that has no rows to send. It publishes nothing, so it needs no fence.
  template <class Team>
  EXPERTWAY_SHARED void post_idle(const Team& team, const Call& call) const {
    each_lane(team, call.ranks.value,
              [&](int peer) { store_word(word(call, peer, call.rank), tag.seal(Progress{Progress::kAll, 0}.pack())); });
  }

  [[nodiscard]] EXPERTWAY_SHARED Progress read(const Call& call, int peer) const {
    // Makes the peer's slots readable up to `sent`, and ours writable up to `received`. Partner: `post`.
    const uint64_t value = load_acquire(word(call, call.rank, peer));
    return tag.matches(value) ? Progress::unpack(value) : Progress{};
  }

  /// By one warp: what every rank has reached.
  template <class Team>
  [[nodiscard]] EXPERTWAY_SHARED Progress slowest(const Team& team, const Call& call) const {
    Progress least{Progress::kAll, Progress::kAll};
    each_lane(team, call.ranks.value, [&](int peer) {
      const Progress theirs = read(call, peer);
      least = {smaller(least.sent, theirs.sent), smaller(least.received, theirs.received)};
    });
    return {team.least(least.sent), team.least(least.received)};
  }
};

}  // namespace expertway
