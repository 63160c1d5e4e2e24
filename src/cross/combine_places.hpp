// Where a combine's rows are when some homes are on other nodes. It takes the place of `NodePlaces`.
#pragma once

#include "core/combine_terms.hpp"
#include "core/order.hpp"
#include "cross/parcels.hpp"

namespace expertway {

template <class Team>
class CrossPlaces {
 public:
  EXPERTWAY_SHARED CrossPlaces(Team& team, Channel<Team>& channel, const CombineCall& call)
      : team_(team), channel_(channel), call_(call) {}

  [[nodiscard]] EXPERTWAY_SHARED Parcels<Team> parcels(Direction direction) const {
    return {team_, channel_, call_, direction, call_.routing.source_starts};
  }

  /// A home gets one sum from each site, so here a site counts as one owner: that of its last column. A choice of a
  /// rank that is gone counts as none.
  [[nodiscard]] EXPERTWAY_SHARED Choice choice(int index) const {
    const int column = index % call_.topk.value;
    const Choice* choices = call_.routing.choices + (index - column);
    const auto unused = [&](int other) { return choices[other].owner < 0 || gone(choices[other].owner); };
    Choice choice = choices[column];
    choice.order = order_of(call_.topk.value, column,
                            [&](int other) { return unused(other) ? -1 : peer(choices[other].owner).leader; });
    if (!call_.at_home()) choice.owner = choices[choice.order.last_column].owner;
    if (unused(column)) choice.owner = -1;
    return choice;
  }

  /// Where a rank of this node leaves its row: in the home's window, or in a stand-in slot in its relay's.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* slot(int home, int token, int owner, int column, bool whole) const {
    const Geometry& geometry = call_.geometry;
    if (!peer(home).remote) {
      return return_slot(channel_, call_, team_.channel(), home, token, peer(owner).seat, column, whole);
    }
    const Crossing& crossing = team_.crossing();
    const int ring = kStandInRounds << geometry.chunk_log2;
    const int64_t position =
        int64_t{peer(home).guest * ring + (token & (ring - 1))} * geometry.channels.value + team_.channel();
    const int seat = team_.topology().relays ? peer(owner).seat : 0;
    const Gateway gateway(team_, channel_, call_);
    return gateway.region(home) + gateway.lane_offset() + crossing.stand_ins +
           (position * crossing.stand_in_slots + (crossing.stand_in_per_rank ? seat : column)) * geometry.slot_bytes;
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* returned(int token, const Choice& choice, int column, bool whole) const {
    if (!peer(choice.owner).remote) return slot(call_.rank, token, choice.owner, column, whole);
    return parcels(kHomeward).find(choice.owner, token, call_.at_home() ? choice.order.nth : 0);
  }

  /// For a remote home, it also tells the relay that this rank has the column.
  EXPERTWAY_SHARED Term term(const Entry& entry, Route route, int mail) {
    const Topology::Peer home = peer(entry.source);
    if (!home.remote) return push_term(channel_, call_, route, mail, entry.source);
    channel_.post(home.relay, mail + route.column, round_of(entry) << kRankBits | call_.rank);
    if (!call_.mails_weights()) return push_term(channel_, call_, route, mail, entry.source);
    const uint32_t weight =
        gone(entry.source) ? 0 : parcels(kOutward).incoming_entry(entry.source, entry.token)[route.column];
    return {row_of(call_, route), bits_as<float>(weight), 0};
  }

  /// For the relay, after a meeting: the rank of its site that has column `entry.nth` of a guest's token, or -1.
  [[nodiscard]] EXPERTWAY_SHARED int noted_owner(const Entry& entry, int mail) const {
    const uint64_t word = channel_.peek(mail + entry.nth);
    const uint64_t note = word & Tag::kPayloadMask;
    const bool fresh = channel_.opening().tag.matches(word) && note >> kRankBits == round_of(entry);
    return fresh ? static_cast<int>(note % (1U << kRankBits)) : -1;
  }

 private:
  static constexpr unsigned kRankBits = 8;
  static_assert(kMaxRanks <= 1 << kRankBits);

  [[nodiscard]] EXPERTWAY_SHARED Topology::Peer peer(int rank) const { return team_.topology().peers[rank]; }
  [[nodiscard]] EXPERTWAY_SHARED bool gone(int rank) const { return Links(team_, channel_, call_).gone(rank); }
  [[nodiscard]] EXPERTWAY_SHARED uint64_t round_of(const Entry& entry) const {
    return entry.token >> call_.geometry.chunk_log2;
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
};

}  // namespace expertway
