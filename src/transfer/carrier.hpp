// What every kind of transfer builds on: a channel's pipes, its stripe of a tensor, and copies and sums by its warps.
#pragma once

#include "transfer/pipes.hpp"

namespace expertway {

template <class Team>
struct Carrier {
  EXPERTWAY_SHARED Carrier(Team& own_team, Channel<Team>& own_channel, const TransferCall& own_call)
      : team(own_team), channel(own_channel), call(own_call), pipes(own_team, own_channel, own_call) {}

  [[nodiscard]] EXPERTWAY_SHARED int64_t stripe_bytes(const Item& item) const {
    return Span::stripe_bytes(item.shard_bytes, call.geometry.channels.value);
  }

  /// Equal for all shards, ranks and channels, though the last steps of some are empty.
  [[nodiscard]] EXPERTWAY_SHARED int64_t steps(const Item& item) const {
    return divide_up(stripe_bytes(item), call.step_bytes);
  }

  /// This channel's part of a shard.
  [[nodiscard]] EXPERTWAY_SHARED Span stripe(const Item& item, Span shard) const {
    return shard.part(team.channel(), stripe_bytes(item));
  }

  /// Warps take pieces in turn, and pass no barrier.
  EXPERTWAY_SHARED void copy(Copy kind, std::byte* to, const std::byte* from, int64_t bytes) {
    const int64_t length = call.pieces.copy_bytes;
    dealer.deal(static_cast<int>(divide_up(bytes, length)), [&](int index) {
      const Span piece = Span{0, bytes}.part(index, length);
      const auto target = [&](int) { return to + piece.first; };
      team.copy(kind, from + piece.first, {0, static_cast<int>(piece.bytes)}, 1, target, [] {});
    });
  }

  EXPERTWAY_SHARED bool send_copy(int peer, const std::byte* from, int64_t bytes, Copy kind = Copy::kToSlot) {
    std::byte* slot = pipes.reserve(peer);
    if (slot == nullptr) return false;
    copy(kind, slot, from, bytes);
    return pipes.send(peer, bytes);
  }

  EXPERTWAY_SHARED bool receive_copy(int peer, std::byte* to, int64_t bytes) {
    const std::byte* slot = pipes.await(peer);
    if (slot == nullptr) return false;
    copy(call.outputs, to, slot, bytes);
    return pipes.release(peer);
  }

  /// Any thread may set one, for the next `sum`.
  [[nodiscard]] EXPERTWAY_SHARED Term& term(int index) const { return team.scratch(call.terms)[index]; }

  /// Of at most a step. `to` may be one of the terms.
  EXPERTWAY_SHARED bool sum(std::byte* to, int64_t bytes, int terms) {
    if (!channel.sync()) return false;
    const Range all{0, static_cast<int>(bytes)};
    const int length = call.pieces.sum_bytes;
    dealer.deal(divide_up(all.count, length), [&](int index) {
      team.sum_plain(call.dtype, Copy::kToSlot, to, all.part(index * length, length), &term(0), terms);
    });
    return channel.sync();
  }

  Team& team;
  Channel<Team>& channel;
  const TransferCall& call;
  Pipes<Team> pipes;
  Dealer dealer{team.warp(), team.warps()};
};

}  // namespace expertway
