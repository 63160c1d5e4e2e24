// Counting a batch's choices. Ids that name no expert count nowhere.
#pragma once

#include "core/calls.hpp"
#include "core/team.hpp"

namespace expertway {

template <class Team, class Id>
EXPERTWAY_SHARED int tally_ids(const Team& team, const Ids& ids, const Id* data, Range indices, int32_t* counters) {
  // One channel may go through a whole batch, and a trip to memory takes as long as counting this many.
  constexpr int kInFlight = 16;
  const int end = indices.first + indices.count;
  int bad = -1;
  EXPERTWAY_NO_UNROLL
  for (int first = indices.first + team.thread(); first < end; first += kInFlight * team.threads()) {
    Id chosen[kInFlight];  // NOLINT(*-avoid-c-arrays)
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * team.threads();
      chosen[i] = index < end ? data[index] : -1;
    }
    for (int i = 0; i < kInFlight; ++i) {
      if (ids.names_expert(chosen[i])) team.add(counters + static_cast<int>(chosen[i]));
      if (!ids.allows(chosen[i])) bad = first + i * team.threads();
    }
  }
  return bad;
}

/// Adds each of the tokens' choices to `counters[expert]`. Returns the index of a bad id that this thread saw, or -1.
template <class Team>
EXPERTWAY_SHARED int tally_experts(const Team& team, const Ids& ids, int topk, Range tokens, int32_t* counters) {
  const Range indices{tokens.first * topk, tokens.count * topk};
  return ids.wide ? tally_ids(team, ids, static_cast<const int64_t*>(ids.data), indices, counters)
                  : tally_ids(team, ids, static_cast<const int32_t*>(ids.data), indices, counters);
}

/// Calls `visit(rank)` once for each rank that holds one of the token's experts.
template <class Visit>
EXPERTWAY_SHARED void for_each_owner(const Ids& ids, int topk, int token, Visit visit) {
  constexpr int kInFlight = 8;
  RankSet seen;
  EXPERTWAY_NO_UNROLL
  for (int first = 0; first < topk; first += kInFlight) {
    int64_t chosen[kInFlight];  // NOLINT(*-avoid-c-arrays)
    for (int i = 0; i < kInFlight; ++i) chosen[i] = first + i < topk ? ids[token * topk + first + i] : -1;
    for (const int64_t id : chosen) {
      if (!ids.names_expert(id)) continue;
      const int owner = ids.placement.owner(static_cast<int>(id));
      if (!seen.contains(owner)) visit(owner);
      seen.insert(owner);
    }
  }
}

/// Adds each token to `counters[rank]`, once for every rank that it goes to.
template <class Team>
EXPERTWAY_SHARED void tally_ranks(const Team& team, const Ids& ids, int topk, Range tokens, int32_t* counters) {
  each_beside(team, tokens.count, [&](int index) {
    for_each_owner(ids, topk, tokens.first + index, [&](int owner) { team.add(counters + owner); });
  });
}

/// The first channel counts experts and the last ranks, while all share the writing of `token_in_rank`.
template <class Team>
EXPERTWAY_SHARED void run(Team& team, const CountCall& call) {
  const int experts = call.ids.placement.experts;
  const int ranks = call.ranks.value;
  const bool counts_experts = team.channel() == 0;
  const bool counts_ranks = team.channel() == call.geometry.channels.value - 1;
  int32_t* tally = team.scratch(call.tally);
  each(team, experts + ranks, [&](int index) { tally[index] = 0; });
  team.sync(true);
  if (counts_experts) tally_experts(team, call.ids, call.topk.value, {0, call.tokens}, tally);
  if (counts_ranks) tally_ranks(team, call.ids, call.topk.value, {0, call.tokens}, tally + experts);
  const Range slice = call.geometry.slice(call.tokens, team.channel());
  each(team, slice.count, [&](int index) {
    uint8_t* in_rank = call.token_in_rank + static_cast<int64_t>(slice.first + index) * ranks;
    for (int rank = 0; rank < ranks; ++rank) in_rank[rank] = 0;
    for_each_owner(call.ids, call.topk.value, slice.first + index, [&](int owner) { in_rank[owner] = 1; });
  });
  team.sync(true);
  if (counts_experts) each(team, experts, [&](int expert) { call.choices_per_expert[expert] = tally[expert]; });
  if (counts_ranks) each(team, ranks, [&](int rank) { call.tokens_per_rank[rank] = tally[experts + rank]; });
}

}  // namespace expertway
