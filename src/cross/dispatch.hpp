// One channel of a dispatch across nodes. A home packs each token once for each site that wants it, and that site's
// ranks pull it from the relay's inbox as from any home's slot. A node's ranks meet before each round.
#pragma once

#include "core/dispatch.hpp"
#include "cross/lost_rows.hpp"
#include "cross/parcels.hpp"

namespace expertway {

/// A choice as it travels, behind its token's slot.
struct alignas(8) SentChoice {
  int32_t position;
  int16_t expert;
  int16_t owner;
};

template <class Team>
class CrossDispatch : Dispatch<Team> {
  using Base = Dispatch<Team>;
  using Base::call_;
  using Base::channel_;
  using Base::experts_;
  using Base::home_;
  using Base::segment_;
  using Base::team_;

 public:
  EXPERTWAY_SHARED CrossDispatch(Team& team, Channel<Team>& channel, const DispatchCall& call)
      : Base(team, channel, call),
        gateway_(team, channel, call),
        parcels_(team, channel, call, kOutward,
                 call.replay ? call.routing.source_starts : team.scratch(call.source_starts)) {}

  EXPERTWAY_SHARED void run() {
    exchange();
    Base::close();
    if (team_.crossing().carries_on() && gateway_.leave_if_failed() && call_.runs(kReceive)) {
      zero_lost_rows(team_, channel_, call_);
    }
  }

 private:
  EXPERTWAY_SHARED void exchange() {
    Base::prepare();
    if (!gateway_.open()) return;
    const uint32_t batch = Base::greet();
    gateway_.greet();
    if (call_.runs(kSend)) {
      if (!call_.replay && !home_.send()) return;
      const int counts = call_.replay ? 0 : call_.ids.placement.experts + call_.ranks.value;
      if (!gateway_.send_manifest(batch, team_.scratch(call_.totals), counts)) return;
    }
    // A send half sends all or none, so that no state passes to the receive half.
    const Flow own = parcels_.flow(call_.rank);
    const int early = own.whole ? (call_.runs(kSend) ? own.rounds : 0) : (call_.runs(kReceive) ? kLead : 0);
    EXPERTWAY_NO_UNROLL
    for (int round = 0; round < early; ++round) {
      if (!send(round)) return;
    }
    if (!plan(batch)) return;

    const int rounds = call_.geometry.rounds(segment_.share().length);
    EXPERTWAY_NO_UNROLL
    for (int round = 0; round < rounds; ++round) {
      // At the last meeting, every rank of the node had pulled the rounds whose slots and mailbox these reuse.
      if (!own.whole && !send(round + kLead)) return;
      if (!call_.replay && round >= 2) home_.post_routes(round);
      if (!receive(round)) return;
    }
    // A relay has not finished the call until its inboxes are free.
    if (rounds > 0 && team_.topology().relays && !gateway_.meet(rounds + 1)) return;
    if (call_.clears) Base::clear_empty_rows();
  }

  /// Returns whether this launch goes on to pull rows.
  EXPERTWAY_SHARED bool plan(uint32_t batch) {
    const bool summarises = !call_.replay && experts_.keeps_summary();
    if (!call_.runs(kReceive) && !call_.runs(kCount)) return false;
    if (!gateway_.forward_headers(batch)) return false;
    if (call_.replay) {
      channel_.check_headers(batch, nullptr);
      return channel_.sync();
    }
    if (team_.channel() == 0) forward_counts();
    if (call_.runs(kCount) && !summarises) return false;
    if (!experts_.receive_sizes() || !experts_.receive_counts()) return false;
    if (call_.runs(kCount)) {
      experts_.report_counts();
      return false;
    }
    if (summarises) experts_.write_summary();
    return true;
  }

  EXPERTWAY_SHARED void forward_counts() {
    const Placement& placement = call_.ids.placement;
    const int columns = placement.count(0) + 1;
    each(team_, team_.topology().link_count[kHomeward] * columns, [&](int index) {
      const int guest = index / columns;
      const int column = index % columns;
      const int home = team_.topology().links[kHomeward][guest].rank;
      gateway_.each_of_site([&](int rank) {
        if (column > placement.count(rank)) return;
        const int counted = column < placement.count(rank) ? placement.first(rank) + column : placement.experts + rank;
        // Kept from going negative, but not refused: a home that disagrees about the call has left anything here.
        const uint32_t count =
            gateway_.has_tokens(home) ? smaller<uint32_t>(gateway_.manifest(guest).counts[counted], kMaxChoices) : 0;
        channel_.post(rank, home_.count_word(home, placement.count(rank), column), count);
      });
    });
  }

  EXPERTWAY_SHARED bool send(int round) {
    if (!parcels_.flow(call_.rank).includes(team_.channel(), round)) return true;
    Dealer dealer(team_.warp(), Team::kWarps);
    Base::stage(round, dealer);
    segment_.clear(call_.arrivals);
    parcels_.await_room(round);
    if (!channel_.sync()) return false;
    list_packing(round);
    if (!channel_.sync()) return false;
    pack(round, dealer);
    if (!channel_.sync()) return false;
    parcels_.send(round);
    return true;
  }

  /// A job for each token and site that wants it. The list of arrivals is free between rounds.
  EXPERTWAY_SHARED void list_packing(int round) {
    const Geometry& geometry = call_.geometry;
    const Topology& topology = team_.topology();
    const int sites = topology.link_count[kOutward];
    const int topk = call_.topk.value;
    const int first = round << geometry.chunk_log2;
    const Range tokens = geometry.slice(call_.tokens, team_.channel()).part(first, geometry.chunk());
    each(team_, tokens.count * sites, [&](int index) {
      const int offset = index / sites;
      const int site = index % sites;
      if (!parcels_.open(site)) return;
      const Choice* choices = call_.routing.choices + int64_t{tokens.first + offset} * topk;
      bool wanted = false;
      for (int column = 0; column < topk; ++column) {
        const int owner = choices[column].owner;
        wanted = wanted || (owner >= 0 && topology.peers[owner].remote && topology.peers[owner].site == site);
      }
      std::byte* slot = parcels_.reserve(site, first + offset, wanted ? 1 : 0);
      if (!wanted) return;
      segment_.add(call_.arrivals, first + offset, {slot, first + offset, 1, 0});
      for (int column = 0; column < topk && !call_.replay; ++column) {
        sent_choices(slot)[column] = {choices[column].position, choices[column].expert, choices[column].owner};
      }
    });
  }

  EXPERTWAY_SHARED void pack(int round, Dealer& dealer) const {
    const Geometry& geometry = call_.geometry;
    const Job* jobs = segment_.jobs(call_.arrivals, round);
    const int piece_bytes = call_.cuts[0].piece_bytes;
    const int pieces = divide_up(geometry.slot_bytes, piece_bytes);
    dealer.deal(segment_.job_count(call_.arrivals, round) * pieces, [&](int item) {
      const Job job = jobs[item / pieces];
      const std::byte* staged =
          channel_.slots(call_.rank) + geometry.slots_offset(team_.channel(), job.first, geometry.holds(call_.tokens));
      team_.copy(
          Copy::kToSlot, staged, Range{0, geometry.slot_bytes}.part(item % pieces * piece_bytes, piece_bytes), 1,
          [&](int) { return job.row; }, [] {});
    });
  }

  EXPERTWAY_SHARED bool receive(int round) {
    parcels_.await(round, Phase::kRows);
    segment_.clear(call_.arrivals);
    if (!gateway_.meet(round + 1)) return false;
    if (round > 0) parcels_.release(round - 1);
    const auto remote = [&](const Entry& entry) { return team_.topology().peers[entry.source].remote; };
    experts_.list_jobs(
        round,
        [&](const Entry& entry, int mail) {
          return remote(entry) ? read_route(entry) : experts_.receive_route(entry, mail);
        },
        [&](const Entry& entry, std::byte* staged) {
          // A replay still has the routes of a home that is gone. What they fetch is zeroed in the end.
          return remote(entry) && !gateway_.links().gone(entry.source) ? parcels_.find(entry.source, entry.token, 0)
                                                                       : staged;
        });
    if (!channel_.sync()) return false;
    Dealer dealer(team_.warp(), Team::kWarps);
    Base::pull(segment_.share(), round, dealer);
    return channel_.sync();
  }

  /// From the choices in the parcel, which are checked against the home's counts before they become a row.
  EXPERTWAY_SHARED Route read_route(const Entry& entry) {
    if (!parcels_.holds(entry.source, entry.token)) return {};
    const SentChoice* choices = sent_choices(parcels_.find(entry.source, entry.token, 0));
    int count = 0;
    int column = 0;
    for (int other = 0; other < call_.topk.value; ++other) {
      if (choices[other].owner == call_.rank && count++ == entry.nth) column = other;
    }
    if (entry.nth >= count) return {};
    const SentChoice choice = choices[column];
    const bool known = choice.expert >= 0 && choice.expert < call_.local_experts;
    if (!known || choice.position < 0 || choice.position >= experts_.rows_from(entry.source, choice.expert)) {
      gateway_.refuse(entry.source, known ? choice.position : choice.expert);
      return {};
    }
    return {experts_.first_row(entry.source, choice.expert) + choice.position, static_cast<uint16_t>(choice.expert),
            static_cast<uint8_t>(column), static_cast<uint8_t>(count)};
  }

  [[nodiscard]] EXPERTWAY_SHARED SentChoice* sent_choices(std::byte* slot) const {
    return reinterpret_cast<SentChoice*>(slot + call_.geometry.slot_bytes);
  }

  Gateway<Team> gateway_;
  Parcels<Team> parcels_;
};

template <class Team>
EXPERTWAY_SHARED void run(CrossingTeam<Team>& team, const Crossed<DispatchCall>& call) {
  Channel channel(team, call);
  CrossDispatch(team, channel, call).run();
  signal_all_experts(team, call);
}

}  // namespace expertway
