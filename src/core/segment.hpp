// The routes that a channel holds in scratch memory, and the mailboxes through which words about them arrive.
// Both are indexed by pair: token of the segment, then the rank that is its home.
#pragma once

#include "core/channel.hpp"

namespace expertway {

/// One entry of a segment's routes.
struct SegmentEntry {
  int pair;
  int source;
  int nth;         // Among the token's routes.
  bool exists;     // The source's slice is long enough.
  int64_t record;  // Its index in the batch's routes.
};

template <class Team>
class Segment {
 public:
  EXPERTWAY_SHARED Segment(Team& team, const RoutedCall& call) : team_(team), call_(call) {}

  /// Copies a batch's `source_starts` into scratch. A `sync` must follow.
  EXPERTWAY_SHARED void recall_sources() const {
    each_beside(team_, call_.ranks.value + 1, [&](int rank) { starts()[rank] = call_.routing.source_starts[rank]; });
  }

  [[nodiscard]] EXPERTWAY_SHARED int tokens_of(int rank) const { return starts()[rank + 1] - starts()[rank]; }

  /// By a whole warp.
  [[nodiscard]] EXPERTWAY_SHARED int most_tokens() const {
    int most = 0;
    each_lane(team_, call_.ranks.value, [&](int rank) { most = larger(most, tokens_of(rank)); });
    return team_.most(most);
  }

  [[nodiscard]] EXPERTWAY_SHARED int64_t first_record(int source, int token) const {
    return static_cast<int64_t>(starts()[source] + token) * call_.topk.value;
  }

  /// Spreads `visit(index, entry)` over the team, for the routes of segment `number`.
  template <class Visit>
  EXPERTWAY_SHARED void each_entry(const Share& share, int number, Visit visit) const {
    const Geometry& geometry = call_.geometry;
    const Range tokens = Range{0, share.length}.part(number << geometry.segment_log2, geometry.segment());
    each(team_, tokens.count * call_.ranks.value * call_.topk.value, [&](int index) {
      const int pair = call_.topk.divide(index);
      const int token = call_.ranks.divide(pair);
      const int source = pair - token * call_.ranks.value;
      const int nth = index - pair * call_.topk.value;
      const Range slice = geometry.slice(tokens_of(source), share.slice);
      visit(index, SegmentEntry{pair, source, nth, tokens.first + token < slice.count,
                                first_record(source, slice.first + tokens.first + token) + nth});
    });
  }

  /// By a whole warp: calls `visit(token of the slice, source, index of its first route)` for each token of the round
  /// that has an expert here.
  template <class Visit>
  EXPERTWAY_SHARED void each_arrival(const Share& share, int round, Visit visit) const {
    const Range tokens = round_tokens(share, round);
    const int first_pair = (tokens.first & (call_.geometry.segment() - 1)) * call_.ranks.value;
    const int pairs = tokens.count * call_.ranks.value;
    EXPERTWAY_NO_UNROLL
    for (int first = 0; first < pairs; first += Team::kLanes) {
      const int mine = first + team_.lane();
      const bool arrives = mine < pairs && routes()[(first_pair + mine) * call_.topk.value].count > 0;
      for_each_bit(team_.ballot(arrives), [&](int bit) {
        const int token = call_.ranks.divide(first + bit);
        visit(tokens.first + token, first + bit - token * call_.ranks.value,
              (first_pair + first + bit) * call_.topk.value);
      });
    }
  }

  [[nodiscard]] EXPERTWAY_SHARED Range round_tokens(const Share& share, int round) const {
    return Range{0, share.length}.part(round << call_.geometry.chunk_log2, call_.geometry.chunk());
  }

  /// The segment that `round` begins, or -1.
  [[nodiscard]] EXPERTWAY_SHARED int begun_by(int round) const {
    const int number = round >> (call_.geometry.segment_log2 - call_.geometry.chunk_log2);
    return call_.geometry.first_round(number) == round ? number : -1;
  }

  /// A pair's `topk + 1` words. Segments alternate between two mailboxes.
  [[nodiscard]] EXPERTWAY_SHARED int mail(int channel, int number, int pair) const {
    return call_.geometry.mailboxes + (channel * 2 + number % 2) * call_.geometry.mailbox_words +
           pair * (call_.topk.value + 1);
  }

  /// After a `sync` that follows the reading: empties a mailbox if this call will use it again, under the same tag.
  EXPERTWAY_SHARED void recycle_mail(const Channel<Team>& channel, const Share& share, int number) const {
    if (number + 2 >= call_.geometry.segments(share.length)) return;
    each(team_, call_.geometry.mailbox_words, [&](int word) { channel.erase(mail(team_.channel(), number, 0) + word); });
  }

  [[nodiscard]] EXPERTWAY_SHARED Route* routes() const { return team_.scratch(call_.routes); }

 private:
  [[nodiscard]] EXPERTWAY_SHARED int32_t* starts() const { return team_.scratch(call_.source_starts); }

  Team& team_;
  const RoutedCall& call_;
};

}  // namespace expertway
