// A relay's work in a round of combine: it sums its site's rows for each token of a guest into a parcel. Its own tokens
// get the same sum, in place, so that a token's result does not depend on which node is its home.
#pragma once

#include "core/combine_tails.hpp"
#include "cross/combine_places.hpp"

namespace expertway {

template <class Team>
class SiteSums {
 public:
  EXPERTWAY_SHARED SiteSums(Team& team, Channel<Team>& channel, const CombineCall& call)
      : team_(team),
        channel_(channel),
        call_(call),
        segment_(team, call),
        places_(team, channel, call),
        parcels_(places_.parcels(kHomeward)) {}

  /// Once the site's ranks have pushed the round. It reuses the pushes' list and terms.
  EXPERTWAY_SHARED bool run(int round) {
    segment_.clear(call_.arrivals);
    each_entry(round,
               [&](const Entry& entry) { owners(entry)[entry.nth] = static_cast<int16_t>(owner_of(entry, round)); });
    parcels_.await_room(round);
    if (!channel_.sync()) return false;
    each_entry(round, [&](const Entry& entry) {
      if (returns(entry)) list(entry);
    });
    if (!channel_.sync()) return false;
    if (call_.has_tails())
      each_entry(round, [&](const Entry& entry) {
        if (returns(entry)) merge_tail(entry);
      });
    Dealer dealer(team_.warp(), Team::kWarps);
    sum_jobs(team_, channel_, call_, segment_.share(), segment_.jobs(call_.arrivals, round),
             segment_.job_count(call_.arrivals, round), team_.scratch(call_.terms), true, dealer);
    if (!channel_.sync()) return false;
    parcels_.send(round);
    return true;
  }

 private:
  /// An entry here is a column of a token that this rank sums.
  template <class Visit>
  EXPERTWAY_SHARED void each_entry(int round, Visit visit) const {
    const bool sums_own = team_.topology().relays && !call_.at_home();
    segment_.each_entry(segment_.tokens(round), [&](const Entry& entry) {
      if (entry.source == call_.rank ? sums_own : team_.topology().peers[entry.source].relay == call_.rank)
        visit(entry);
    });
  }

  [[nodiscard]] EXPERTWAY_SHARED bool returns(const Entry& entry) const {
    return entry.source == call_.rank || parcels_.open(guest(entry));
  }

  [[nodiscard]] EXPERTWAY_SHARED int owner_of(const Entry& entry, int round) const {
    if (entry.source != call_.rank)
      return places_.noted_owner(entry, segment_.mail(team_.channel(), round, entry.pair));
    const int64_t token = call_.geometry.slice(call_.tokens, team_.channel()).first + entry.token;
    const int owner = call_.routing.choices[token * call_.topk.value + entry.nth].owner;
    return owner < 0 || team_.topology().peers[owner].remote ? -1 : owner;
  }

  // The token's, by column and by place in its sum.
  [[nodiscard]] EXPERTWAY_SHARED int16_t* owners(const Entry& entry) const {
    return team_.scratch(team_.crossing().owners) + (entry.index - entry.nth);
  }
  [[nodiscard]] EXPERTWAY_SHARED Term* terms(const Entry& entry) const {
    return team_.scratch(call_.terms) + (entry.index - entry.nth);
  }

  [[nodiscard]] EXPERTWAY_SHARED Order order(const Entry& entry) const {
    return order_of(call_.topk.value, entry.nth, [all = owners(entry)](int column) { return all[column]; });
  }
  [[nodiscard]] EXPERTWAY_SHARED int guest(const Entry& entry) const {
    return team_.topology().peers[entry.source].guest;
  }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* pushed(const Entry& entry, int column) const {
    return places_.slot(entry.source, entry.token, owners(entry)[column], column, segment_.share().whole);
  }

  /// The slot of the last column that names this node, where `CrossPlaces::choice` looks for its sum.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* own_sum(const Entry& entry) const {
    int column = call_.topk.value - 1;
    while (owners(entry)[column] < 0) --column;
    return pushed(entry, column);
  }

  EXPERTWAY_SHARED void list(const Entry& entry) {
    const Order order = this->order(entry);
    if (owners(entry)[entry.nth] >= 0 && (call_.at_home() || order.last_column == entry.nth)) {
      terms(entry)[place_of(call_, order)] = {pushed(entry, entry.nth), 1, 1};
    }
    if (entry.nth != 0) return;
    const auto add = [&](std::byte* to, int first, int count) {
      segment_.add(call_.arrivals, entry.token,
                   {to, entry.index + first, static_cast<int16_t>(count), static_cast<int16_t>(call_.rank)});
    };
    if (entry.source == call_.rank) {
      if (order.owners > 1) add(own_sum(entry), 0, order.owners);
      return;
    }
    const int slots = call_.at_home() ? order.chosen : smaller<int>(order.owners, 1);
    std::byte* first = parcels_.reserve(guest(entry), entry.token, slots);
    EXPERTWAY_NO_UNROLL
    for (int nth = 0; nth < slots; ++nth) {
      add(first + int64_t{nth} * call_.geometry.slot_bytes, nth, call_.at_home() ? 1 : order.owners);
    }
  }

  EXPERTWAY_SHARED void merge_tail(const Entry& entry) const {
    const Order order = this->order(entry);
    const int column = entry.nth;
    if (call_.add_values ? order.owners == 0 : owners(entry)[column] < 0) return;
    float* to = tail_of(call_, entry.source == call_.rank
                                   ? own_sum(entry)
                                   : parcels_.reserved(guest(entry), entry.token, call_.at_home() ? order.at_home : 0));
    if (call_.add_values) {
      to[column] = sum_values(call_, [&](int nth) { return terms(entry)[nth]; }, order.owners, column);
      return;
    }
    const float* from = tail_of(call_, pushed(entry, call_.at_home() ? column : order.last_column));
    if (call_.has_values) to[column] = from[column];
    if (call_.returns_weights()) to[call_.topk.value] = from[call_.topk.value];
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
  Segment<Team> segment_;
  CrossPlaces<Team> places_;
  Parcels<Team> parcels_;
};

}  // namespace expertway
