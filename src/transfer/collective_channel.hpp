// A channel of an all-gather, a reduce-scatter or an all-reduce.
//
// Within a node ranks read each other's storage. A slice crosses the network once per node: a relay sums its node's
// terms for a guest, and keeps a guest's slice for its neighbours to read.
#pragma once

#include "transfer/carrier.hpp"

namespace expertway {

template <class Team>
class CollectiveChannel : Carrier<Team> {
  using Base = Carrier<Team>;
  using Base::call;
  using Base::pipes;
  using Base::team;

 public:
  using Base::Base;

  /// The last meeting keeps every rank's storage as it is until its readers are done.
  EXPERTWAY_SHARED void run() {
    if (call.item_count == 0) {
      pipes.meet_all();  // No message would otherwise tell other nodes of the call.
      return;
    }
    const CallKind kind = call.purpose.kind;
    if (kind == CallKind::kAllGather) {
      take_sources();
    } else if (!pipes.meet(Phase::kHeader) || !reduce()) {
      return;
    }
    if (kind != CallKind::kReduceScatter) {
      if (!spread() || !pipes.meet(kind == CallKind::kAllGather ? Phase::kHeader : Phase::kData)) return;
      pull();
    }
    pipes.meet(Phase::kRoom);
  }

 private:
  struct Step {
    int item = -1;
    int64_t index = 0;
  };

  [[nodiscard]] EXPERTWAY_SHARED std::byte* own_storage() const { return pipes.storage(pipes.seat(call.rank)); }

  [[nodiscard]] EXPERTWAY_SHARED Span slice(const Item& item, int rank) const {
    return this->stripe(item, item.stored.part(rank, item.shard_bytes));
  }
  [[nodiscard]] EXPERTWAY_SHARED Span piece(Step step, int rank) const {
    return slice(call.items[step.item], rank).part(step.index, call.step_bytes);
  }

  /// Sends each step before it takes the one before, so that the wire is not idle meanwhile.
  template <class Send, class Take>
  EXPERTWAY_SHARED bool stream(Send send, Take take) {
    Step before;
    EXPERTWAY_NO_UNROLL
    for (Step step{0, 0}; step.item < call.item_count || before.item >= 0;) {
      const bool more = step.item < call.item_count;
      if (more && !send(step)) return false;
      if (before.item >= 0 && !take(before)) return false;
      before = more ? step : Step{};
      if (more && ++step.index >= this->steps(call.items[step.item])) step = {step.item + 1, 0};
    }
    return true;
  }

  EXPERTWAY_SHARED void list_node_terms(Span span) {
    each(team, pipes.node_ranks(),
         [&](int seat) { this->term(seat) = {pipes.storage(seat) + span.first, call.scale, 0}; });
  }

  EXPERTWAY_SHARED bool send_sums(Step step) {
    EXPERTWAY_NO_UNROLL
    for (int link = 0; link < pipes.links(kHomeward); ++link) {
      const int guest = pipes.linked(kHomeward, link);
      const Span span = piece(step, guest);
      std::byte* slot = pipes.reserve(guest);
      if (slot == nullptr) return false;
      list_node_terms(span);
      if (!this->sum(slot, span.bytes, pipes.node_ranks()) || !pipes.send(guest, span.bytes)) return false;
    }
    return true;
  }

  EXPERTWAY_SHARED bool sum_own(Step step) {
    const Span span = piece(step, call.rank);
    const int sites = pipes.links(kOutward);
    list_node_terms(span);
    EXPERTWAY_NO_UNROLL
    for (int site = 0; site < sites; ++site) {
      const std::byte* slot = pipes.await(pipes.linked(kOutward, site));
      if (slot == nullptr) return false;
      if (team.thread() == 0) this->term(pipes.node_ranks() + site) = {slot, 1, 0};
    }
    bool ok = this->sum(own_storage() + span.first, span.bytes, pipes.node_ranks() + sites);
    EXPERTWAY_NO_UNROLL
    for (int site = 0; site < sites && ok; ++site) ok = pipes.release(pipes.linked(kOutward, site));
    return ok;
  }

  EXPERTWAY_SHARED bool reduce() {
    return stream([&](Step step) { return send_sums(step); }, [&](Step step) { return sum_own(step); });
  }

  EXPERTWAY_SHARED void take_sources() {
    EXPERTWAY_NO_UNROLL
    for (int index = 0; index < call.item_count; ++index) {
      const Item& item = call.items[index];
      if (item.own == nullptr) continue;
      const Span source = this->stripe(item, {0, item.shard_bytes});
      this->copy(Copy::kToSlot, own_storage() + slice(item, call.rank).first, item.own + source.first, source.bytes);
    }
  }

  EXPERTWAY_SHARED bool spread() {
    if constexpr (!Team::kCrosses) return true;
    const auto send = [&](Step step) {
      const Span span = piece(step, call.rank);
      bool ok = true;
      EXPERTWAY_NO_UNROLL
      for (int site = 0; site < pipes.links(kOutward) && ok; ++site) {
        ok = this->send_copy(pipes.linked(kOutward, site), own_storage() + span.first, span.bytes);
      }
      return ok;
    };
    const auto take = [&](Step step) {
      bool ok = true;
      EXPERTWAY_NO_UNROLL
      for (int link = 0; link < pipes.links(kHomeward) && ok; ++link) {
        const Span span = piece(step, pipes.linked(kHomeward, link));
        ok = this->receive_copy(pipes.linked(kHomeward, link), own_storage() + span.first, span.bytes);
      }
      return ok;
    };
    return stream(send, take);
  }

  EXPERTWAY_SHARED void pull() {
    const int ranks = call.ranks.value;
    EXPERTWAY_NO_UNROLL
    for (int index = 0; index < call.item_count; ++index) {
      // Each rank begins with another, so that they do not all read the same one.
      EXPERTWAY_NO_UNROLL
      for (int distance = 1; distance < ranks; ++distance) {
        const int rank = call.rank + distance - (call.rank + distance < ranks ? 0 : ranks);
        if (pipes.seat(rank) == pipes.seat(call.rank)) continue;
        const Span span = slice(call.items[index], rank);
        this->copy(call.outputs, own_storage() + span.first, pipes.storage(pipes.seat(rank)) + span.first, span.bytes);
      }
    }
  }
};

}  // namespace expertway
