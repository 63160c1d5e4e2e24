// A channel that copies experts' weights to their replicas, or adds the replicas' gradients to their owners'.
//
// The owner does the work, in its neighbours' storage. All ranks go through the slots in the same order, and in each
// step send before they wait, so the pipes between nodes cannot block each other.
#pragma once

#include "transfer/carrier.hpp"

namespace expertway {

template <class Team>
class ReplicaChannel : Carrier<Team> {
  using Base = Carrier<Team>;
  using Base::call;
  using Base::channel;
  using Base::pipes;
  using Base::team;

 public:
  using Base::Base;

  EXPERTWAY_SHARED void run() {
    if (!read_mapping() || !pipes.meet_all()) return;
    EXPERTWAY_NO_UNROLL
    for (int index = 0; index < call.item_count; ++index) {
      const Item& item = call.items[index];
      const Span stripe = this->stripe(item, {0, item.shard_bytes});
      const int64_t steps = this->steps(item);
      EXPERTWAY_NO_UNROLL
      for (int slot = 0; slot < map().slots; ++slot) {
        EXPERTWAY_NO_UNROLL
        for (int64_t step = 0; step < steps; ++step) {
          const Piece piece{item, slot, stripe.part(step, call.step_bytes)};
          if (!(call.purpose.kind == CallKind::kCopyWeights ? copy_out(piece) : add_back(piece))) return;
        }
      }
    }
    pipes.meet(Phase::kData);
  }

 private:
  struct Piece {
    const Item& item;
    int slot;
    Span span;  // Within a row.
  };

  [[nodiscard]] EXPERTWAY_SHARED const ReplicaMap& map() const { return call.replicas; }

  EXPERTWAY_SHARED bool read_mapping() {
    int32_t* experts = team.scratch(map().experts);
    const int count = call.ranks.value * map().slots;
    if (team.warp() == 0) {
      const auto read = [&](int index) {
        const int32_t expert = experts[index] = map().mapping[index];
        if (expert < -1 || expert >= map().placement.experts) {
          channel.fail(Problem::kBadMapping, index % map().slots, index / map().slots, expert, map().placement.experts);
        }
        return int64_t{Purpose::mix(index, expert)};
      };
      const int64_t digest = exclusive_sums(team, count, read, [](int, int64_t) {});
      if (team.lane() == 0) experts[count] = static_cast<int32_t>(digest);
    }
    if (!channel.sync()) return false;
    pipes.add_to_digest(experts[count]);
    return true;
  }

  [[nodiscard]] EXPERTWAY_SHARED int expert(int holder, const Piece& piece) const {
    return team.scratch(map().experts)[holder * map().slots + piece.slot];
  }

  /// Which of this rank's experts is in the holder's slot, or -1.
  [[nodiscard]] EXPERTWAY_SHARED int local_expert(int holder, const Piece& piece) const {
    const int local = expert(holder, piece) - map().placement.first(call.rank);
    return local >= 0 && local < map().placement.count(call.rank) ? local : -1;
  }

  EXPERTWAY_SHARED static std::byte* original(int local, const Piece& piece) {
    return piece.item.own + local * piece.item.shard_bytes + piece.span.first;
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* replica(int holder, const Piece& piece) const {
    return pipes.storage(pipes.seat(holder)) + piece.item.stored.first + piece.slot * piece.item.shard_bytes +
           piece.span.first;
  }

  /// Of the expert in this rank's slot, if it is on another node. Otherwise -1.
  [[nodiscard]] EXPERTWAY_SHARED int remote_owner(const Piece& piece) const {
    const int held = expert(call.rank, piece);
    return held >= 0 && pipes.remote(map().placement.owner(held)) ? map().placement.owner(held) : -1;
  }

  EXPERTWAY_SHARED bool copy_out(const Piece& piece) {
    EXPERTWAY_NO_UNROLL
    for (int holder = 0; holder < call.ranks.value; ++holder) {
      const int local = local_expert(holder, piece);
      if (local < 0) continue;
      const std::byte* row = original(local, piece);
      if (!pipes.remote(holder)) {
        this->copy(call.outputs, replica(holder, piece), row, piece.span.bytes);
      } else if (!this->send_copy(holder, row, piece.span.bytes)) {
        return false;
      }
    }
    const int owner = remote_owner(piece);
    return owner < 0 || this->receive_copy(owner, replica(call.rank, piece), piece.span.bytes);
  }

  EXPERTWAY_SHARED bool add_back(const Piece& piece) {
    const int owner = remote_owner(piece);
    if (owner >= 0 && !this->send_copy(owner, replica(call.rank, piece), piece.span.bytes)) return false;
    EXPERTWAY_NO_UNROLL
    for (int holder = 0; holder < call.ranks.value; ++holder) {
      const int local = local_expert(holder, piece);
      if (local < 0) continue;
      std::byte* row = original(local, piece);
      const std::byte* gradient = pipes.remote(holder) ? pipes.await(holder) : replica(holder, piece);
      if (gradient == nullptr) return false;
      each(team, 2, [&](int index) { this->term(index) = {index == 0 ? row : gradient, 1, 0}; });
      if (!this->sum(row, piece.span.bytes, 2) || (pipes.remote(holder) && !pipes.release(holder))) return false;
    }
    return true;
  }
};

}  // namespace expertway
