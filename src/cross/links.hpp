// One thread's use of the links to partners: write and raise a counter, wait for a counter, and mask a partner.
//
// A link goes through the proxy, unless the partner's region is mapped. That happens only in an exchange that carries
// on, where no rank depends on a third one: every other rank is a partner, and can write only to places of its own.
#pragma once

#include "core/channel.hpp"
#include "cross/crossing.hpp"

namespace expertway {

/// Masking is most of the code, so a kernel that never carries on leaves it out.
template <class Team, bool kMayCarryOn = true>
class Links {
 public:
  EXPERTWAY_SHARED Links(Team& team, Channel<Team>& channel, const Call& call)
      : team_(team), channel_(channel), call_(call) {}

  /// Whether this channel has given up on the peer. Other channels may do so at any time, so each keeps its own
  /// list: a change to it is used only by the thread that made it, or after a `sync`.
  [[nodiscard]] EXPERTWAY_SHARED bool gone(int peer) const { return carries_on() && gone_list()[peer]; }

  /// By the whole team, at the start of a launch. A `sync` must follow.
  EXPERTWAY_SHARED void list_masked() const {
    if (!carries_on()) return;
    each(team_, call_.ranks.value, [&](int peer) { gone_list()[peer] = masked(peer); });
  }

  [[nodiscard]] EXPERTWAY_SHARED bool masked(int peer) const { return load_word(&desk().masked[peer]) != 0; }

  /// For good. The peer is told, so that it need not wait to find out.
  EXPERTWAY_SHARED void mask(int peer) {
    if (swap_word(&desk().masked[peer], 1) == 0) signal({.peer = peer, .counter = net::kLostCounter});
  }

  /// Where to put bytes that `write` is to take to the peer: straight there if that is mapped.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* source_of(const net::Write& write) const {
    return mapped(write.peer) ? directory().regions[write.peer] + write.to : directory().exposed + write.from;
  }

  /// Where the peer's writes land.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* landing(int peer) const {
    return mapped(peer) ? directory().regions[call_.rank] : directory().exposed;
  }
  [[nodiscard]] EXPERTWAY_SHARED bool staged() const { return directory().exposed != directory().regions[call_.rank]; }

  /// What it publishes must have been written by this thread, or before a barrier or an acquire that it has passed.
  EXPERTWAY_SHARED void post(const net::Write& write) {
    if (!gone(write.peer)) signal(write);
  }

  /// Returns whether the counter reached `value`. If not, the channel has failed or the peer is gone.
  /// The time that it took is added to `meter`, if there is one.
  EXPERTWAY_SHARED bool await(int peer, int index, uint64_t value, Phase phase, uint64_t* meter = nullptr) {
    if (carries_on()) pulse(team_.now_ns());
    if (gone(peer)) return false;
    const uint64_t* word = counter(peer, index);
    bool reached = false;
    Vigil vigil;
    Stopwatch stopwatch(meter);
    const bool ok = channel_.wait(phase, peer, [&] {
      // Makes the bytes of the writes that raised it readable. Partner: `signal`, or the proxy's increment.
      reached = stopwatch.poll(team_, load_acquire(word) >= value);
      return reached || (carries_on() && ++vigil.spins % kSpinsPerLook == 0 && gives_up(peer, vigil));
    });
    stopwatch.stop();
    if (ok && !reached) {
      gone_list()[peer] = true;
      mask(peer);
    }
    return ok && reached;
  }

  /// One that `peer` raises.
  [[nodiscard]] EXPERTWAY_SHARED uint64_t* counter(int peer, int index) const {
    return mapped(peer) ? mapped_counter(call_.rank, peer, index)
                        : directory().port.counter(directory().in_proxy[peer], index);
  }

 private:
  static constexpr uint32_t kSpinsPerLook = 16;
  static constexpr int kPulsesPerPatience = 8;

  /// What one wait has seen of its peer.
  struct Vigil {
    uint32_t spins = 0;
    int64_t heard = 0;
    uint64_t pulses = 0;
  };

  [[nodiscard]] EXPERTWAY_SHARED bool carries_on() const { return kMayCarryOn && team_.crossing().carries_on(); }
  [[nodiscard]] EXPERTWAY_SHARED Desk& desk() const { return *team_.crossing().desk; }
  [[nodiscard]] EXPERTWAY_SHARED const Directory& directory() const { return team_.directory(); }
  [[nodiscard]] EXPERTWAY_SHARED bool mapped(int peer) const { return directory().regions[peer] != nullptr; }
  [[nodiscard]] EXPERTWAY_SHARED bool* gone_list() const { return team_.scratch(team_.crossing().gone); }

  /// They follow the owner's region.
  [[nodiscard]] EXPERTWAY_SHARED uint64_t* mapped_counter(int owner, int sender, int index) const {
    return reinterpret_cast<uint64_t*>(directory().regions[owner] + 2 * team_.crossing().lane_bytes) +
           (sender * net::kCounters + index);
  }

  EXPERTWAY_SHARED void signal(net::Write write) {
    const int peer = write.peer;
    if (mapped(peer)) {
      // Publishes the bytes, which are in place already. Partner: `await`.
      fetch_add_ordered(mapped_counter(peer, call_.rank, write.counter), write.amount);
      return;
    }
    const net::Port& port = directory().port;
    write.peer = directory().in_proxy[peer];
    const int ring = (write.peer + write.counter) % net::kRings;
    const uint64_t ticket = port.claim(ring);
    bool room = false;
    channel_.wait(Phase::kQueue, peer, [&] { return room = port.has_room(ring, ticket); });
    if (room) port.publish(ring, ticket, write);
#ifndef __CUDA_ARCH__
    if (!team_.crossing().proxy->help()) team_.crossing().proxy->wake();
#endif
  }

  /// Only silence runs the time out.
  EXPERTWAY_SHARED bool gives_up(int peer, Vigil& vigil) {
    if (masked(peer) || load_word(counter(peer, net::kLostCounter)) != 0) return true;
    const int64_t now = team_.now_ns();
    const uint64_t pulses = load_word(counter(peer, Counters::kPulses));
    if (vigil.heard == 0 || pulses != vigil.pulses) vigil.heard = now;
    vigil.pulses = pulses;
    pulse(now);
    return now - vigil.heard > team_.crossing().patience_ns;
  }

  /// A rank that a failed one holds up is just as late as that one, so a rank says that it is alive while it is in a
  /// call: once per beat, by whichever thread comes first.
  EXPERTWAY_SHARED void pulse(int64_t now) {
    const uint64_t beat = now / divide_up<int64_t>(team_.crossing().patience_ns, kPulsesPerPatience);
    if (load_word(&desk().beat) >= beat || swap_word(&desk().beat, beat) >= beat) return;
    EXPERTWAY_NO_UNROLL
    for (int peer = 0; peer < call_.ranks.value; ++peer) {
      if (peer != call_.rank && !masked(peer)) signal({.peer = peer, .counter = Counters::kPulses});
    }
  }

  Team& team_;
  Channel<Team>& channel_;
  const Call& call_;
};

}  // namespace expertway
