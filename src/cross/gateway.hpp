// One channel's part in what every call across nodes does: lanes, manifests, and meeting the node's other ranks.
#pragma once

#include "cross/links.hpp"

namespace expertway {

template <class Team>
class Gateway {
 public:
  EXPERTWAY_SHARED Gateway(Team& team, Channel<Team>& channel, const Call& call)
      : team_(team), channel_(channel), call_(call), links_(team, channel, call) {}

  [[nodiscard]] EXPERTWAY_SHARED Links<Team> links() const { return links_; }

  /// `Channel::open`, which here also waits until every partner has left the lane.
  EXPERTWAY_SHARED bool open() {
    links_.list_masked();
    if (!channel_.open()) return false;
    if (!call_.runs(kSend)) return true;
    const uint64_t started = channel_.opening().started;
    each(team_, topology().partner_count, [&](int index) {
      // The partner has read all that it got from this lane, and its node has left its own. Partner: `greet`.
      links_.await(topology().partners[index], Counters::kFinished, started - smaller<uint64_t>(started, 2),
                   Phase::kEarlierCall);
    });
    return channel_.sync();
  }

  /// Once in every launch, beside `Channel::greet`: frees the lanes of finished calls for the partners.
  EXPERTWAY_SHARED void greet() {
    const uint64_t announced = channel_.opening().announced;
    const uint64_t finished = channel_.opening().started - call_.unfinished;
    if (team_.channel() != 0 || finished == announced) return;
    each_beside(team_, topology().partner_count, [&](int index) {
      const int partner = topology().partners[index];
      if (links_.gone(partner)) return;
      // A finished call has waited for everything that raises its counters.
      EXPERTWAY_NO_UNROLL
      for (uint64_t number = call_.first_call + announced; number != call_.first_call + finished; ++number) {
        uint64_t* counters = links_.counter(partner, static_cast<int>(number % 2) * Counters::kPerLane);
        for (int counter = 0; counter < Counters::kPerLane; ++counter) store_word(counters + counter, 0);
      }
      links_.post({.peer = partner, .counter = Counters::kFinished, .amount = static_cast<int>(finished - announced)});
    });
  }

  /// By every channel. The first sends each site the header, and `count` numbers that a `sync` has published.
  EXPERTWAY_SHARED bool send_manifest(uint32_t batch, const int32_t* counts = nullptr, int count = 0) {
    if (team_.channel() != 0) return true;
    // A write to a masked rank may be read at any later time, so then each link needs a manifest of its own.
    const bool apart = team_.crossing().carries_on();
    const int sites = topology().link_count[kOutward];
    const auto write_to = [&](int site) {
      const Topology::Link link = topology().links[kOutward][site];
      return net::Write{.peer = link.rank,
                        .counter = counters().manifest(),
                        .from = lane_offset() + (apart ? manifest_offset(sites + site) : 0),
                        .to = lane_offset() + manifest_offset(link.index_there),
                        .bytes = round_up(4 * (kFieldCount + count), net::kWriteUnit)};
    };
    EXPERTWAY_NO_UNROLL
    for (int site = 0; site < (apart ? sites : 1); ++site) {
      const net::Write write = write_to(site);
      if (links_.gone(write.peer)) continue;
      auto* manifest = reinterpret_cast<Manifest*>(links_.source_of(write));
      each(team_, kFieldCount, [&](int field) { manifest->fields[field] = channel_.header(field, batch); });
      if (counts != nullptr) each_beside(team_, count, [&](int index) { manifest->counts[index] = counts[index]; });
    }
    if (!channel_.sync()) return false;
    each(team_, sites, [&](int site) { links_.post(write_to(site)); });
    return true;
  }

  /// Before any other wait for a rank of this node. Ends with a `sync`.
  EXPERTWAY_SHARED bool check_neighbours(uint32_t batch) {
    if (neighbours_agree_) return true;
    if (channel_.times_waits(0)) [[unlikely]] {
      each_beside(team_, topology().neighbour_count,
                  [&](int seat) { channel_.time_arrival(topology().neighbours[seat]); });
    }
    each(team_, topology().neighbour_count * kFieldCount, [&](int index) {
      channel_.check_field(topology().neighbours[index / kFieldCount] * kFieldCount + index % kFieldCount, batch,
                           nullptr);
    });
    neighbours_agree_ = channel_.sync();
    return neighbours_agree_;
  }

  /// By every channel. The first posts its guests' headers to its site, as those homes would. Ends with a `sync`.
  EXPERTWAY_SHARED bool forward_headers(uint32_t batch) {
    // Neighbours come first, so that a missing relay is not taken for a missing guest.
    if (!check_neighbours(batch)) return false;
    if (team_.channel() != 0) return true;
    each(team_, topology().link_count[kHomeward], [&](int guest) { forward_header(guest, batch); });
    return channel_.sync();
  }

  /// After `forward_headers`, on the first channel.
  [[nodiscard]] EXPERTWAY_SHARED bool has_tokens(int home) const {
    return (channel_.peek(home * kFieldCount + kTokens) & Tag::kPayloadMask) != 0;
  }

  /// After `Channel::close`. A rank that has failed tells the others to carry on without it. Returns whether it has
  /// not.
  EXPERTWAY_SHARED bool leave_if_failed() {
    if (channel_.sync()) return true;
    each(team_, topology().partner_count, [&](int index) { links_.mask(topology().partners[index]); });
    return false;
  }

  [[nodiscard]] EXPERTWAY_SHARED const Manifest& manifest(int guest) const {
    const int home = topology().links[kHomeward][guest].rank;
    return *reinterpret_cast<const Manifest*>(links_.landing(home) + lane_offset() + manifest_offset(guest));
  }

  /// Calls `visit(rank)` for each rank of this one's site.
  template <class Visit>
  EXPERTWAY_SHARED void each_of_site(Visit visit) const {
    if (!topology().relays) return visit(call_.rank);
    EXPERTWAY_NO_UNROLL
    for (int seat = 0; seat < topology().neighbour_count; ++seat) visit(topology().neighbours[seat]);
  }

  /// Begins with a `sync`, and tells this channel of the node's ranks that it has reached a meeting. The first is 1.
  EXPERTWAY_SHARED bool arrive(int meeting) {
    if (!channel_.sync()) return false;
    if (alone()) return true;
    const ProgressLine line = channel_.line(team_.channel());
    each(team_, topology().neighbour_count, [&](int seat) {
      // Publishes this channel's accesses so far, and the parcels that it has waited for. Partner: `await_meeting`.
      store_release(line.word(call_, topology().peers[topology().neighbours[seat]].window, call_.rank),
                    line.tag.seal(meeting));
    });
    return true;
  }

  /// Ends with a `sync`.
  EXPERTWAY_SHARED bool await_meeting(int meeting) {
    if (alone()) return channel_.sync();
    const ProgressLine line = channel_.line(team_.channel());
    each(team_, topology().neighbour_count, [&](int seat) {
      const int peer = topology().neighbours[seat];
      channel_.wait(Phase::kRows, peer, [&] {
        // Makes what the peer did before the meeting visible. Partner: `arrive`.
        const uint64_t value = load_acquire(line.word(call_, call_.rank, peer));
        return line.tag.matches(value) && (value & Tag::kPayloadMask) >= static_cast<uint64_t>(meeting);
      });
    });
    return channel_.sync();
  }

  EXPERTWAY_SHARED bool meet(int meeting) { return arrive(meeting) && await_meeting(meeting); }

  // The rest are for one thread.

  /// For a number from the network that no rank would send.
  EXPERTWAY_SHARED void refuse(int peer, int64_t value) { channel_.fail(Problem::kCorrupt, peer, 0, value, 0); }

  [[nodiscard]] EXPERTWAY_SHARED Counters counters() const { return {lane_number() * Counters::kPerLane}; }
  /// In the region.
  [[nodiscard]] EXPERTWAY_SHARED int64_t lane_offset() const { return lane_number() * team_.crossing().lane_bytes; }
  /// The one that holds `home`'s tokens on this node.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* region(int home) const {
    return team_.directory().regions[topology().peers[home].relay];
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED const Topology& topology() const { return team_.topology(); }
  [[nodiscard]] EXPERTWAY_SHARED bool alone() const { return topology().neighbour_count == 1; }
  [[nodiscard]] EXPERTWAY_SHARED int lane_number() const {
    return channel_.opening().lane_offset == call_.window.lane_offset(0) ? 0 : 1;
  }
  /// This rank's own comes first or, if each link has one, they follow the guests'.
  EXPERTWAY_SHARED static int64_t manifest_offset(int guest) {
    return static_cast<int64_t>(sizeof(Manifest)) * (1 + guest);
  }

  /// A guest that is gone has no tokens. That is decided here alone, and once: all channels and launches must agree.
  EXPERTWAY_SHARED void forward_header(int guest, uint32_t batch) {
    const int home = topology().links[kHomeward][guest].rank;
    if (channel_.opening().tag.matches(channel_.peek(home * kFieldCount + kTokens))) return;
    uint64_t* meter = call_.meters != nullptr ? arrival_meter(call_, home) : nullptr;
    const bool present = links_.await(home, counters().manifest(), 1, Phase::kHeader, meter);
    if (!present && !links_.gone(home)) return;
    // All are loaded before any is posted: each load is a trip to memory, the host's if staged.
    uint32_t fields[kFieldCount];  // NOLINT(*-avoid-c-arrays): std::array's members are host functions.
    const uint32_t* sent = present ? &manifest(guest).fields[0] : &call_.fields[0];
    for (int field = 0; field < kFieldCount; ++field) fields[field] = sent[field];
    if (!present) {
      fields[kBatch] = batch;
      fields[kTokens] = 0;
    }
    if (fields[kTokens] > kMaxTokens) return refuse(home, fields[kTokens]);
    each_of_site([&](int rank) {
      for (int field = 0; field < kFieldCount; ++field) channel_.post(rank, home * kFieldCount + field, fields[field]);
    });
  }

  Team& team_;
  Channel<Team>& channel_;
  const Call& call_;
  Links<Team> links_;
  bool neighbours_agree_ = false;
};

template <class Team>
EXPERTWAY_SHARED void run(CrossingTeam<Team>& team, const Crossed<Call>& call) {
  Channel channel(team, call);
  Gateway gateway(team, channel, call);
  const Crossing& crossing = call.crossing;
  if (crossing.to_mask >= 0) return each(team, 1, [&](int) { gateway.links().mask(crossing.to_mask); });
  if (crossing.out_masked != nullptr) {
    return each(team, call.ranks.value, [&](int rank) { crossing.out_masked[rank] = gateway.links().masked(rank); });
  }
  if (call.runs(kInterrupt)) {
    channel.fail(Problem::kInterrupted, 0, 0, 0, 0);
  } else if (gateway.open()) {
    channel.greet(0);
    gateway.greet();
    if (call.runs(kSend) && gateway.send_manifest(0) && gateway.forward_headers(0)) channel.check_headers(0, nullptr);
  }
  channel.close();
  if (crossing.carries_on()) gateway.leave_if_failed();
}

}  // namespace expertway
