// Counting a batch's choices. Ids that name no expert count nowhere.
#pragma once

#include "core/calls.hpp"
#include "core/team.hpp"

namespace expertway {

/// Adds each of the tokens' choices to `counters[expert]`.
template <class Team>
EXPERTWAY_SHARED void tally_experts(const Team& team, const Ids& ids, int topk, Range tokens, int32_t* counters) {
  constexpr int kInFlight = 4;
  const int end = (tokens.first + tokens.count) * topk;
  EXPERTWAY_NO_UNROLL
  for (int first = tokens.first * topk + thread_of(team); first < end; first += kInFlight * kThreadsOf<Team>) {
    int64_t chosen[kInFlight];  // NOLINT(*-avoid-c-arrays)
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kThreadsOf<Team>;
      chosen[i] = index < end ? ids[index] : -1;
    }
    for (const int64_t id : chosen) {
      if (ids.names_expert(id)) team.add(counters + id);
    }
  }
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
