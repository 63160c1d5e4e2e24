// How a failure crosses the network: as the proxy's notice. Each function is for one thread.
#pragma once

#include "core/alarm.hpp"
#include "cross/crossing.hpp"

namespace expertway {

static_assert(sizeof(Failure) <= sizeof(net::Notice));

/// Whether the proxy has heard of a failure on another node, or found a broken link.
EXPERTWAY_SHARED bool network_failed(const Crossing& crossing) { return load_word(&crossing.port.board->heard) != 0; }

/// Reports the first of: what another node has said, a broken link, and this channel's own fault.
template <class Team>
EXPERTWAY_SHARED void raise_alarm_everywhere(const Team& team, const Call& call, const Fault& own) {
  if (!claim_failure(call)) return;
  net::Board* board = team.crossing().port.board;
  // Makes the notice or the peer readable. Partner: the proxy's store to `heard`.
  const uint64_t heard = load_acquire(&board->heard);
  Failure failure =
      failure_of(call, heard == net::kBrokenLink ? Fault{Problem::kBrokenLink, board->broken_peer, 0, 0, 0} : own);
  if (heard == net::kNotice) {
    memcpy(&failure, &board->incoming, sizeof(failure));
  } else {
    memcpy(&board->outgoing, &failure, sizeof(failure));
    // Publishes the notice. Partner: the proxy's load of `raised`.
    store_release(&board->raised, 1);
  }
  tell_host(call, failure);
  const Topology& topology = team.topology();
  EXPERTWAY_NO_UNROLL
  for (int seat = 0; seat < topology.neighbour_count; ++seat) {
    alarm_window(call, topology.peers[topology.neighbours[seat]].window, failure);
  }
}

}  // namespace expertway
