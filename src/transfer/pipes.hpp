// One channel's ways to the same channel of other ranks: meetings within a node, and a pipe to each linked peer.
//
// A pipe is a ring of slots at the receiver, freed by credits. Channels share nothing, so none waits for another.
// Every function is for the whole team. After a failure they return false or null on all its threads.
#pragma once

#include "core/channel.hpp"
#include "cross/links.hpp"
#include "transfer/call.hpp"

namespace expertway {

template <class Team>
class Pipes {
 public:
  EXPERTWAY_SHARED Pipes(Team& team, Channel<Team>& channel, const TransferCall& call)
      : team_(team), channel_(channel), call_(call), purpose_(call.purpose) {}

  /// For arguments that only the device can see.
  EXPERTWAY_SHARED void add_to_digest(uint32_t digest) { purpose_.digest += digest; }

  [[nodiscard]] EXPERTWAY_SHARED int node_ranks() const {
    if constexpr (Team::kCrosses) return team_.topology().neighbour_count;
    return call_.ranks.value;
  }
  [[nodiscard]] EXPERTWAY_SHARED int neighbour(int seat) const {
    if constexpr (Team::kCrosses) return team_.topology().neighbours[seat];
    return seat;
  }
  [[nodiscard]] EXPERTWAY_SHARED bool remote(int rank) const {
    if constexpr (Team::kCrosses) return team_.topology().peers[rank].remote;
    return false;
  }
  /// On this node: the rank's own or, if it is remote, its relay's.
  [[nodiscard]] EXPERTWAY_SHARED int seat(int rank) const {
    if constexpr (Team::kCrosses) return team_.topology().peers[team_.topology().peers[rank].relay].seat;
    return rank;
  }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* storage(int seat) const { return shared(seat) + call_.mesh.storage; }

  /// Outward links lead to this rank's relays, and homeward ones to its guests.
  [[nodiscard]] EXPERTWAY_SHARED int links(Direction direction) const {
    if constexpr (Team::kCrosses) return team_.topology().link_count[direction];
    return 0;
  }
  [[nodiscard]] EXPERTWAY_SHARED int linked(Direction direction, int index) const {
    if constexpr (Team::kCrosses) return team_.topology().links[direction][index].rank;
    return 0;
  }

  /// A barrier among this node's ranks, which orders their accesses to each other's storage.
  EXPERTWAY_SHARED bool meet(Phase phase) {
    if (!settle()) return false;
    uint64_t& meetings = counts(call_.rank).sent;
    const uint64_t number = meetings + 1;
    const int own = seat(call_.rank);
    each(team_, node_ranks(), [&](int other) {
      Note& note = note_at(other, number, own);
      note.purpose = purpose_;
      // Publishes the purpose and all that the channel has done. Partner: the load below.
      store_release(&note.number, number);
    });
    each(team_, node_ranks(), [&](int other) {
      const Note& note = note_at(own, number, other);
      const int peer = neighbour(other);
      // Takes over the neighbour's accesses. Partner: the store above.
      if (channel_.wait(phase, peer, [&] { return load_acquire(&note.number) == number; })) compare(peer, note);
    });
    if (!channel_.sync()) return false;
    if (team_.thread() == 0) meetings = number;
    return true;
  }

  /// On return every rank of every node has begun the call. Within a node that holds for any channel.
  EXPERTWAY_SHARED bool meet_all() {
    if (!meet(Phase::kHeader)) return false;
    if constexpr (Team::kCrosses) {
      const Topology& topology = team_.topology();
      const int partners = team_.channel() == 0 ? topology.partner_count : 0;
      EXPERTWAY_NO_UNROLL
      for (int index = 0; index < partners; ++index) {
        if (reserve(topology.partners[index]) == nullptr || !send(topology.partners[index], 0)) return false;
      }
      EXPERTWAY_NO_UNROLL
      for (int index = 0; index < partners; ++index) {
        if (await(topology.partners[index]) == nullptr || !release(topology.partners[index])) return false;
      }
    }
    return true;
  }

  /// Waits for a free slot, and returns where to put the next message.
  EXPERTWAY_SHARED std::byte* reserve(int peer) {
    if (team_.thread() == 0 && counts(peer).sent >= depth()) await_credits(peer, counts(peer).sent - depth() + 1);
    return channel_.sync() ? outgoing(peer, counts(peer).sent) + kLineBytes : nullptr;
  }

  EXPERTWAY_SHARED bool send(int peer, int64_t bytes, int64_t count = 0) {
    if (!settle()) return false;
    each(team_, 1, [&](int) {
      const uint64_t sent = counts(peer).sent++;
      auto* note = reinterpret_cast<Note*>(outgoing(peer, sent));
      note->purpose = purpose_;
      note->count = count;
      if (remote(peer)) {
        post({.peer = peer,
              .counter = counter(sent % depth()),
              .from = slot_offset(call_.mesh.ring_here[peer], sent),
              .to = inboxes() + slot_offset(call_.mesh.ring_there[peer], sent),
              .bytes = kLineBytes + round_up<int64_t>(bytes, net::kWriteUnit)});
      } else {
        // Publishes the slot. Partner: `await_slot`.
        store_release(&note->number, sent + 1);
      }
    });
    return true;
  }

  /// Waits for the peer's next message, which stays in place until `release`.
  EXPERTWAY_SHARED const std::byte* await(int peer) {
    if (team_.thread() == 0) await_slot(peer, counts(peer).received);
    return channel_.sync() ? incoming(peer, counts(peer).received) + kLineBytes : nullptr;
  }

  /// What `send` was given.
  EXPERTWAY_SHARED static int64_t count_of(const std::byte* message) {
    return reinterpret_cast<const Note*>(message - kLineBytes)->count;
  }

  EXPERTWAY_SHARED bool release(int peer) {
    if (!channel_.sync()) return false;
    each(team_, 1, [&](int) {
      const uint64_t received = ++counts(peer).received;
      if (remote(peer)) {
        post({.peer = peer, .counter = counter(depth())});
      } else {
        // Frees the slot. Partner: `await_credits`.
        store_release(&counts_at(seat(peer), call_.rank).credits, received);
      }
    });
    return true;
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED uint64_t depth() const { return call_.mesh.depth; }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* shared(int seat) const {
    return call_.mesh.shared + seat * call_.mesh.stride;
  }

  [[nodiscard]] EXPERTWAY_SHARED PipeCounts& counts_at(int seat, int peer) const {
    return reinterpret_cast<PipeCounts*>(shared(seat))[team_.channel() * call_.mesh.row + peer];
  }
  /// Thread 0 changes an entry only after a barrier, and the others read it only after a later one.
  [[nodiscard]] EXPERTWAY_SHARED PipeCounts& counts(int peer) const { return counts_at(seat(call_.rank), peer); }

  /// Meetings alternate between two places, since a neighbour can be one ahead.
  [[nodiscard]] EXPERTWAY_SHARED Note& note_at(int reader, uint64_t number, int writer) const {
    const int row = 2 * team_.channel() + static_cast<int>(number % 2);
    return reinterpret_cast<Note*>(shared(reader) + call_.mesh.notes)[row * call_.mesh.row + writer];
  }

  [[nodiscard]] EXPERTWAY_SHARED int64_t slot_offset(int ring, uint64_t message) const {
    const MeshLayout& mesh = call_.mesh;
    const int slot = (ring * mesh.channels + team_.channel()) * mesh.depth + static_cast<int>(message % depth());
    return slot * (kLineBytes + mesh.slot_bytes);
  }

  /// The first half of the network's region holds outboxes.
  [[nodiscard]] EXPERTWAY_SHARED int64_t inboxes() const {
    if constexpr (Team::kCrosses) return team_.crossing().lane_bytes;
    return 0;
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* outgoing(int peer, uint64_t message) const {
    if constexpr (Team::kCrosses) {
      if (remote(peer)) return team_.directory().exposed + slot_offset(call_.mesh.ring_here[peer], message);
    }
    return shared(seat(peer)) + call_.mesh.rings + slot_offset(call_.mesh.ring_there[peer], message);
  }

  [[nodiscard]] EXPERTWAY_SHARED const std::byte* incoming(int peer, uint64_t message) const {
    const int64_t offset = slot_offset(call_.mesh.ring_here[peer], message);
    if constexpr (Team::kCrosses) {
      if (remote(peer)) return team_.directory().exposed + inboxes() + offset;
    }
    return shared(seat(call_.rank)) + call_.mesh.rings + offset;
  }

  /// Writes can overtake each other, so each slot has a counter of its own. The credits have one more.
  [[nodiscard]] EXPERTWAY_SHARED int counter(uint64_t slot) const {
    return team_.channel() * (call_.mesh.depth + 1) + static_cast<int>(slot);
  }

  EXPERTWAY_SHARED void post([[maybe_unused]] const net::Write& write) {
    if constexpr (Team::kCrosses) Links<Team, false>(team_, channel_, call_).post(write);
  }

  /// For `word` or, if the peer is remote, for the network's counter of `slot`.
  EXPERTWAY_SHARED bool reach(int peer, Phase phase, const uint64_t* word, [[maybe_unused]] uint64_t slot,
                              uint64_t value) {
    if constexpr (Team::kCrosses) {
      if (remote(peer)) return Links<Team, false>(team_, channel_, call_).await(peer, counter(slot), value, phase);
    }
    // Takes over a slot, full or free. Partners: `send` and `release`.
    return channel_.wait(phase, peer, [&] { return load_acquire(word) >= value; });
  }

  /// A credit also shows that the outbox has been read.
  EXPERTWAY_SHARED void await_credits(int peer, uint64_t credits) {
    reach(peer, Phase::kRoom, &counts(peer).credits, depth(), credits);
  }

  EXPERTWAY_SHARED void await_slot(int peer, uint64_t message) {
    const auto* note = reinterpret_cast<const Note*>(incoming(peer, message));
    const uint64_t value = (remote(peer) ? message / depth() : message) + 1;
    if (reach(peer, Phase::kData, &note->number, message % depth(), value)) compare(peer, *note);
  }

  EXPERTWAY_SHARED void compare(int peer, const Note& note) {
    const Purpose theirs = note.purpose;
    const auto same = [&](Purpose::Part part, int64_t their, int64_t our) {
      if (their != our) channel_.fail(Problem::kOtherPurpose, peer, part, their, our);
    };
    same(Purpose::kKind, static_cast<int>(theirs.kind), static_cast<int>(purpose_.kind));
    same(Purpose::kBytes, theirs.bytes, purpose_.bytes);
    same(Purpose::kDigest, theirs.digest, purpose_.digest);
  }

  /// Lets one thread's release publish what all have stored.
  EXPERTWAY_SHARED bool settle() {
    team_.finish_stores();
    return channel_.sync();
  }

  Team& team_;
  Channel<Team>& channel_;
  const TransferCall& call_;
  Purpose purpose_;
};

}  // namespace expertway
