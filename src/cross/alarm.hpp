// How a failure crosses the network: as the proxy's notice. Each function is for one thread.
#pragma once

#include "core/alarm.hpp"
#include "cross/crossing.hpp"

namespace expertway {

static_assert(sizeof(Failure) <= sizeof(net::Notice));

/// Whether the proxy has heard of a failure on another node, or found a broken link.
EXPERTWAY_SHARED bool network_failed(const Directory& directory) {
  const net::Board* board = directory.port.board;
  return board != nullptr && load_word(&board->heard) != 0;
}

/// A remote home's words come through its relay, which may be the rank that is missing.
EXPERTWAY_SHARED Fault suspect_relay(const Topology& topology, int rank, Fault fault) {
  const auto phase = static_cast<Phase>(fault.detail);
  if (fault.problem != Problem::kTimeout || (phase != Phase::kHeader && phase != Phase::kCounts)) return fault;
  const int relay = topology.peers[fault.peer].relay;
  if (relay == fault.peer || relay == rank) return fault;
  return {Problem::kRelayedTimeout, fault.peer, fault.detail, relay, fault.limit};
}

/// Reports the first of: what another node has said, a broken link, and this channel's own fault.
template <class Team>
EXPERTWAY_SHARED void raise_alarm_everywhere(const Team& team, const Call& call, const Fault& own) {
  if (!claim_failure(call)) return;
  // The others carry on without this rank, so they get no notice.
  const bool alone = team.crossing().carries_on();
  net::Board* board = team.directory().port.board;
  // Makes the notice or the peer readable. Partner: the proxy's store to `heard`.
  const uint64_t heard = board == nullptr ? 0 : load_acquire(&board->heard);
  const Topology& topology = team.directory().topology;
  Failure failure = failure_of(call, heard == net::kBrokenLink
                                         ? Fault{Problem::kBrokenLink, alone ? call.rank : board->broken_peer, 0, 0, 0}
                                         : suspect_relay(topology, call.rank, own));
  if (heard == net::kNotice) {
    memcpy(&failure, &board->incoming, sizeof(failure));
  } else if (board != nullptr && !alone) {
    memcpy(&board->outgoing, &failure, sizeof(failure));
    // Publishes the notice. Partner: the proxy's load of `raised`.
    store_release(&board->raised, 1);
  }
  tell_host(call, failure);
  EXPERTWAY_NO_UNROLL
  for (int seat = 0; seat < topology.neighbour_count; ++seat) {
    alarm_window(call, topology.peers[topology.neighbours[seat]].window, failure);
  }
}

}  // namespace expertway
