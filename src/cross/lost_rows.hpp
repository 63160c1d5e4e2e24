// A rank that is masked in the middle of a dispatch has rows set aside for it, of which any number have arrived.
#pragma once

#include "core/dispatch_rows.hpp"
#include "cross/links.hpp"

namespace expertway {

/// By every channel, after its last `sync`. The last to come zeroes all the rows of masked ranks.
template <class Team>
EXPERTWAY_SHARED void zero_lost_rows(Team& team, Channel<Team>& channel, const DispatchCall& call) {
  uint64_t* done = &team.crossing().desk->channels_done;
  // Hands this channel's rows, masks and summary to the last channel. Partner: the same line.
  const bool last =
      team.thread() == 0 && static_cast<int>(fetch_add_ordered(done, 1)) + 1 == call.geometry.channels.value;
  if (team.sync(!last)) return;
  if (last) store_word(done, 0);

  const Links links(team, channel, call);
  const DispatchRows rows(team, channel, call);
  const RoutingView& routing = call.routing;
  bool lost = false;
  each_lane(team, call.ranks.value,
            [&](int source) { lost = lost || (routing.source_tokens[source] > 0 && links.masked(source)); });
  if (team.ballot(lost) == 0) return;

  Dealer dealer(team.warp(), Team::kWarps);
  EXPERTWAY_NO_UNROLL
  for (int expert = 0; expert < (call.compact() ? 1 : call.local_experts); ++expert) {
    int first = call.compact() ? 0 : routing.offsets[expert];
    EXPERTWAY_NO_UNROLL
    for (int source = 0; source < call.ranks.value; ++source) {
      const int count = call.compact() ? routing.source_ends[source] - first
                                       : routing.source_counts[source * call.local_experts + expert];
      dealer.deal(links.masked(source) ? count : 0, [&](int index) {
        rows.zero_row(first + index, expert);
        if (call.compact()) rows.clear_row_ids(first + index);
      });
      first += count;
    }
  }
}

}  // namespace expertway
