// One channel's part in the parcels of one direction. All of a rank's channels fill a parcel together, and the last
// one sends it, so that a round is one write for each link however many channels there are.
#pragma once

#include "cross/gateway.hpp"

namespace expertway {

/// The parcels of one home's batch.
struct Flow {
  int rounds;
  int channels;  // Those with tokens. Each takes part in every round, even if its slice is shorter.
  bool whole;    // Every round has a place of its own. Otherwise places form a ring, and are freed by credits.

  EXPERTWAY_SHARED static Flow of(const Geometry& geometry, int batch) {
    const int length = geometry.slice_length(batch);
    return {geometry.rounds(length), divide_up(batch, larger(length, 1)), geometry.holds(batch)};
  }
  [[nodiscard]] EXPERTWAY_SHARED bool includes(int channel, int round) const {
    return channel < channels && round < rounds;
  }
  [[nodiscard]] EXPERTWAY_SHARED int place(int round) const { return whole ? round : round % kRingRounds; }
};

/// A token is given by its index in the channel's slice, which also says which round it is in.
template <class Team>
class Parcels {
 public:
  /// `starts` is the running sum of the ranks' tokens. It is read only for other homes' parcels.
  EXPERTWAY_SHARED Parcels(Team& team, Channel<Team>& channel, const RoutedCall& call, Direction direction,
                           const int32_t* starts)
      : team_(team),
        channel_(channel),
        call_(call),
        gateway_(team, channel, call),
        direction_(direction),
        starts_(starts) {}

  [[nodiscard]] EXPERTWAY_SHARED Flow flow(int home) const { return Flow::of(call_.geometry, batch_of(home)); }

  // Sending: `await_room`, a `sync`, filling, a `sync`, and `send`.

  /// If not, its parcel must not be touched: the network or the peer may still be reading the last one.
  [[nodiscard]] EXPERTWAY_SHARED bool open(int link) const {
    return !links().gone(team_.topology().links[direction_][link].rank);
  }

  EXPERTWAY_SHARED void await_room(int round) {
    if (round < kRingRounds) return;
    each_link(direction_, round, [&](int /*link*/, Topology::Link to, const Flow& flow) {
      // The receivers are done with the place, so the network is done with the outbox. Partner: `release`.
      if (!flow.whole) links().await(to.rank, counters().credits(direction_), round - kRingRounds + 1, Phase::kCredit);
    });
  }

  /// By one thread: takes slots for a token, and says so in its entry. Returns the first.
  EXPERTWAY_SHARED std::byte* reserve(int link, int token, int slots) const {
    uint64_t* tally = &tallies(link, place(outgoing_home(link), token)).packed;
    *outgoing_entry(link, token) = slots > 0 ? static_cast<uint32_t>(fetch_add(tally, slots)) : kAbsent;
    return slots > 0 ? reserved(link, token, 0) : nullptr;
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* reserved(int link, int token, int nth) const {
    return slot(outbox(link, token), *outgoing_entry(link, token) + nth);
  }

  [[nodiscard]] EXPERTWAY_SHARED uint32_t* outgoing_entry(int link, int token) const {
    return entry(outbox(link, token), token);
  }

  EXPERTWAY_SHARED void send(int round) {
    each_link(direction_, round, [&](int link, Topology::Link to, const Flow& flow) {
      // Without this channel's part, no other channel sends the parcel either.
      if (links().gone(to.rank)) return;
      const int place = flow.place(round);
      uint64_t* tally = &tallies(link, place).packed;
      // Hands this channel's part of the parcel to the last channel, which publishes it all. Partner: the same line.
      const uint64_t before = fetch_add_ordered(tally, uint64_t{1} << 32U);
      if (static_cast<int>(before >> 32U) + 1 < flow.channels) return;
      store_word(tally, 0);
      net::Write write = write_of(link, place);
      write.bytes = layout().entries_bytes + int64_t{static_cast<uint32_t>(before)} * layout().slot_bytes;
      links().post(write);
    });
  }

  // Receiving: `await`, a `sync` or a meeting, reading, another of those, and `release`.

  EXPERTWAY_SHARED void await(int round, Phase phase) {
    each_link(opposite(), round, [&](int /*link*/, Topology::Link from, const Flow& flow) {
      links().await(from.rank, counters().parcels(direction_, flow.place(round)),
                    flow.whole ? 1 : round / kRingRounds + 1, phase,
                    channel_.times_waits(0) ? &call_.meters->waits[from.rank].link_ns : nullptr);
    });
    if (site_reads() && links().staged() && channel_.sync()) bring_in(round);
  }

  /// `peer` is the token's home if the parcel goes outward, and otherwise any rank of the site that it comes from.
  [[nodiscard]] EXPERTWAY_SHARED const uint32_t* incoming_entry(int peer, int token) const {
    return entry(inbox(peer, token), token);
  }
  [[nodiscard]] EXPERTWAY_SHARED bool holds(int peer, int token) const {
    return !links().gone(peer) && *incoming_entry(peer, token) != kAbsent;
  }

  /// The token's `nth` slot. If it has none the channel fails, and the address is only safe.
  EXPERTWAY_SHARED std::byte* find(int peer, int token, int nth) {
    const int64_t number = int64_t{*incoming_entry(peer, token)} + nth;
    if (number >= layout().slots) gateway_.refuse(peer, number);
    return slot(inbox(peer, token), number < layout().slots ? number : 0);
  }

  /// Gives a credit only if the sender will wait for it, so that none is on its way when the call has finished.
  EXPERTWAY_SHARED void release(int round) {
    each_link(opposite(), round + kRingRounds, [&](int link, Topology::Link from, const Flow& flow) {
      // A channel that has given up runs ahead, and would count several times for the same place.
      if (flow.whole || links().gone(from.rank)) return;
      uint64_t* tally = &tallies(link, flow.place(round)).emptied;
      // Hands the end of this channel's reading to the last channel, which publishes it. Partner: the same line.
      if (static_cast<int>(fetch_add_ordered(tally, 1)) + 1 < flow.channels) return;
      store_word(tally, 0);
      links().post({.peer = from.rank, .counter = counters().credits(direction_)});
    });
  }

 private:
  static constexpr uint32_t kAbsent = UINT32_MAX;

  [[nodiscard]] EXPERTWAY_SHARED const ParcelLayout& layout() const { return team_.crossing().parcels[direction_]; }
  [[nodiscard]] EXPERTWAY_SHARED Links<Team> links() const { return gateway_.links(); }
  [[nodiscard]] EXPERTWAY_SHARED Counters counters() const { return gateway_.counters(); }
  [[nodiscard]] EXPERTWAY_SHARED Direction opposite() const { return direction_ == kOutward ? kHomeward : kOutward; }
  [[nodiscard]] EXPERTWAY_SHARED Desk::Tallies& tallies(int link, int place) const {
    return team_.crossing().desk->tallies[direction_][link][place];
  }

  [[nodiscard]] EXPERTWAY_SHARED int batch_of(int home) const {
    return home == call_.rank ? call_.tokens : starts_[home + 1] - starts_[home];
  }

  /// Whether other ranks read the parcels that this one gets. If not, it reads them where they land.
  [[nodiscard]] EXPERTWAY_SHARED bool site_reads() const { return direction_ == kOutward && team_.topology().relays; }

  /// Copies this channel's tokens from host memory, which only this rank can reach, to the same places in its region.
  EXPERTWAY_SHARED void bring_in(int round) const {
    const Geometry& geometry = call_.geometry;
    const int piece_bytes = call_.cuts[0].piece_bytes;
    const int pieces = larger(divide_up(layout().slot_bytes, piece_bytes), 1);
    const int tokens = team_.topology().link_count[kHomeward] << geometry.chunk_log2;
    Dealer(team_.warp(), Team::kWarps).deal(tokens * pieces, [&](int item) {
      const int piece = item % pieces;
      const int home = home_of(kHomeward, item / pieces >> geometry.chunk_log2);
      const int token = (round << geometry.chunk_log2) + (item / pieces & (geometry.chunk() - 1));
      if (token >= geometry.slice(batch_of(home), team_.channel()).count) return;
      std::byte* from = links().landing(home) + inbox_offset(home, token);
      std::byte* to = inbox(home, token);
      if (piece == 0) {
        each_lane(team_, layout().entry_words, [&](int word) { entry(to, token)[word] = entry(from, token)[word]; });
      }
      const int64_t number = *entry(from, token);
      if (number >= layout().slots) return;
      team_.copy(
          Copy::kToSlot, slot(from, number), Range{0, layout().slot_bytes}.part(piece * piece_bytes, piece_bytes), 1,
          [&](int) { return slot(to, number); }, [] {});
    });
  }

  /// Whose tokens a link carries, either way.
  [[nodiscard]] EXPERTWAY_SHARED int home_of(Direction list, int link) const {
    return list == kOutward ? call_.rank : team_.topology().links[kHomeward][link].rank;
  }
  [[nodiscard]] EXPERTWAY_SHARED int outgoing_home(int link) const { return home_of(direction_, link); }

  /// Spreads `visit(number, link, flow)` over the team, for the links on which this channel has a part in `round`.
  template <class Visit>
  EXPERTWAY_SHARED void each_link(Direction list, int round, Visit visit) const {
    each(team_, team_.topology().link_count[list], [&](int link) {
      const Flow carried = flow(home_of(list, link));
      if (carried.includes(team_.channel(), round)) visit(link, team_.topology().links[list][link], carried);
    });
  }

  [[nodiscard]] EXPERTWAY_SHARED int place(int home, int token) const {
    return flow(home).place(token >> call_.geometry.chunk_log2);
  }
  [[nodiscard]] EXPERTWAY_SHARED int64_t offset(int link, int place) const {
    return link * layout().link_stride + place * layout().bytes;
  }
  [[nodiscard]] EXPERTWAY_SHARED net::Write write_of(int link, int place) const {
    const Topology::Link to = team_.topology().links[direction_][link];
    return {.peer = to.rank,
            .counter = counters().parcels(direction_, place),
            .from = gateway_.lane_offset() + layout().outboxes + offset(link, place),
            .to = gateway_.lane_offset() + layout().inboxes + offset(to.index_there, place)};
  }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* outbox(int link, int token) const {
    return links().source_of(write_of(link, place(outgoing_home(link), token)));
  }
  [[nodiscard]] EXPERTWAY_SHARED int64_t inbox_offset(int peer, int token) const {
    const Topology::Peer from = team_.topology().peers[peer];
    const bool outward = direction_ == kOutward;
    return gateway_.lane_offset() + layout().inboxes +
           offset(outward ? from.guest : from.site, place(outward ? peer : call_.rank, token));
  }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* inbox(int peer, int token) const {
    return (site_reads() ? gateway_.region(peer) : links().landing(peer)) + inbox_offset(peer, token);
  }
  [[nodiscard]] EXPERTWAY_SHARED uint32_t* entry(std::byte* parcel, int token) const {
    const int index = (team_.channel() << call_.geometry.chunk_log2) + (token & (call_.geometry.chunk() - 1));
    return reinterpret_cast<uint32_t*>(parcel) + int64_t{index} * layout().entry_words;
  }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* slot(std::byte* parcel, int64_t number) const {
    return parcel + layout().entries_bytes + number * layout().slot_bytes;
  }

  Team& team_;
  Channel<Team>& channel_;
  const RoutedCall& call_;
  Gateway<Team> gateway_;
  Direction direction_;
  const int32_t* starts_;
};

}  // namespace expertway
