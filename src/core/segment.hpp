// A channel plans its slice a segment at a time: it lists that many tokens' jobs in scratch memory, then runs them.
// Tables and mailboxes are indexed by pair: token of the segment, then the rank that is its home.
#pragma once

#include "core/channel.hpp"

namespace expertway {

/// When the largest batch has `most` tokens.
EXPERTWAY_SHARED Share share_of(const RoutedCall& call, int channel, int most, bool splits_rows = true) {
  const Geometry& geometry = call.geometry;
  int parts_log2 = 0;
  for (int log2 = 1; splits_rows && log2 <= Share::kMostPartsLog2; ++log2)
    parts_log2 += most << log2 <= geometry.channels.value ? 1 : 0;
  const int slice = channel >> parts_log2;
  const int part = channel - (slice << parts_log2);
  const Cut& cut = call.cuts[parts_log2];
  return {.bytes = Range{0, call.row_bytes}.part(part * cut.part_bytes, cut.part_bytes),
          .piece_bytes = cut.piece_bytes,
          .items = cut.items,
          .slice = slice,
          .length = slice < most ? geometry.slice_length(most) : 0,
          .most_tokens = most,
          .has_tail = part + 1 == 1 << parts_log2,
          .whole = geometry.holds(most)};
}

/// By a whole warp: its turns of a round's work, as `move(job, bytes, last)`. `last` marks each job's last item.
template <class Move>
EXPERTWAY_SHARED void work_on(const Share& share, const Job* jobs, int count, Dealer& dealer, Move move) {
  dealer.deal(count * share.items.value, [&](int item) {
    const int job = share.items.divide(item);
    const int piece = item - job * share.items.value;
    move(jobs[job], share.bytes.part(piece * share.piece_bytes, share.piece_bytes), piece + 1 == share.items.value);
  });
}

/// One place in the routes of a token that exists.
struct Entry {
  int index;  // In a [pairs, topk] table.
  int pair;
  int token;  // Of the slice.
  int source;
  int nth;
  bool whole;      // The source's batch needs no ring.
  int64_t record;  // In the batch's routes.
};

template <class Team>
class Segment {
 public:
  EXPERTWAY_SHARED Segment(Team& team, const RoutedCall& call) : team_(team), call_(call) {}

  /// By one warp: works out the channel's share from the running sum of the ranks' tokens. A `sync` must follow.
  EXPERTWAY_SHARED void divide(const int32_t* starts) const {
    const Geometry& geometry = call_.geometry;
    int most = 0;
    each_lane(team_, call_.ranks.value, [&](int rank) { most = larger(most, starts[rank + 1] - starts[rank]); });
    const Share share = share_of(call_, team_.channel(), team_.most(most), !Team::kCrosses);
    if (team_.lane() == 0) *team_.scratch(call_.share) = share;
    each_lane(team_, call_.ranks.value, [&](int rank) {
      const int batch = starts[rank + 1] - starts[rank];
      const Range tokens = geometry.slice(batch, share.slice);
      team_.scratch(call_.sources)[rank] = {starts[rank] + tokens.first, tokens.count, geometry.holds(batch)};
    });
  }

  /// The same for a batch that exists.
  EXPERTWAY_SHARED void recall(Channel<Team>& channel) const {
    const uint64_t id = *call_.routing.id;
    divide(call_.routing.source_starts);
    if (id == 0) channel.fail(Problem::kFailedBatch, 0, 0, 0, 0);
  }

  [[nodiscard]] EXPERTWAY_SHARED const Share& share() const { return *team_.scratch(call_.share); }
  [[nodiscard]] EXPERTWAY_SHARED const Source& source(int rank) const { return team_.scratch(call_.sources)[rank]; }

  [[nodiscard]] EXPERTWAY_SHARED Range tokens(int number) const {
    return Range{0, share().length}.part(number << call_.geometry.segment_log2, call_.geometry.segment());
  }
  [[nodiscard]] EXPERTWAY_SHARED Range round_tokens(int round) const {
    return Range{0, share().length}.part(round << call_.geometry.chunk_log2, call_.geometry.chunk());
  }

  /// Spreads `visit(entry)` over the team, for every rank's `tokens` of the slice.
  template <class Visit>
  EXPERTWAY_SHARED void each_entry(Range tokens, Visit visit) const {
    each(team_, tokens.count * call_.ranks.value * call_.topk.value, [&](int index) {
      const int pair = call_.topk.divide(index);
      const int offset = call_.ranks.divide(pair);
      const int rank = pair - offset * call_.ranks.value;
      const int nth = index - pair * call_.topk.value;
      const int token = tokens.first + offset;
      const Source from = source(rank);
      if (token >= from.count) return;
      visit(Entry{index, pair, token, rank, nth, from.whole != 0,
                  int64_t{from.first_record + token} * call_.topk.value + nth});
    });
  }

  /// A `sync` must follow.
  EXPERTWAY_SHARED void clear(const JobList& list) const {
    each_beside(team_, call_.geometry.first_round(1), [&](int round) { team_.scratch(list.counts)[round] = 0; });
  }

  EXPERTWAY_SHARED void add(const JobList& list, int token, Job job) const {
    const int round = call_.geometry.within_segment(token >> call_.geometry.chunk_log2);
    team_.scratch(list.jobs)[round * list.room + team_.add(team_.scratch(list.counts) + round)] = job;
  }

  [[nodiscard]] EXPERTWAY_SHARED int job_count(const JobList& list, int round) const {
    return team_.scratch(list.counts)[call_.geometry.within_segment(round)];
  }
  [[nodiscard]] EXPERTWAY_SHARED const Job* jobs(const JobList& list, int round) const {
    return team_.scratch(list.jobs) + call_.geometry.within_segment(round) * list.room;
  }

  /// A pair's `topk + 1` words. Segments alternate between two mailboxes.
  [[nodiscard]] EXPERTWAY_SHARED int mail(int channel, int number, int pair) const {
    return call_.geometry.mailboxes + (channel * 2 + (number & 1)) * call_.geometry.mailbox_words +
           pair * (call_.topk.value + 1);
  }

  /// Whether some mailbox serves more than one segment of this call.
  [[nodiscard]] EXPERTWAY_SHARED bool reuses_mail(const Share& share) const {
    return call_.geometry.segments(share.length) > 2;
  }

  /// After a `sync` that follows the reading: empties a mailbox if this call will use it again, under the same tag.
  EXPERTWAY_SHARED void recycle_mail(const Channel<Team>& channel, int number) const {
    if (number + 2 >= call_.geometry.segments(share().length)) return;
    each(team_, call_.geometry.mailbox_words,
         [&](int word) { channel.erase(mail(team_.channel(), number, 0) + word); });
  }

 private:
  Team& team_;
  const RoutedCall& call_;
};

}  // namespace expertway
