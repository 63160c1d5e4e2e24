// The two kinds of sum in a combine. An experts' rank pushes the sum of its rows for a token into a slot in the home's
// window; the home sums the token's slots into its output.
#pragma once

#include "core/formats.hpp"
#include "core/segment.hpp"

namespace expertway {

/// Where `owner` returns a token's row. There is a slot per rank if those are few, and otherwise per column.
template <class Team>
EXPERTWAY_SHARED std::byte* return_slot(const Channel<Team>& channel, const CombineCall& call, int channel_index,
                                        int home, int token, int owner, int column, bool whole) {
  const int index = call.slot_per_rank ? owner : column;
  return channel.slots(home) + call.geometry.slots_offset(channel_index, token, whole) +
         index * call.geometry.slot_bytes;
}

EXPERTWAY_SHARED const std::byte* row_of(const CombineCall& call, Route route) {
  return call.y + call.y_strides.offset(route.row, route.expert);
}

/// Whether a token's `nth` route is the last term of a push.
EXPERTWAY_SHARED bool ends_push(const CombineCall& call, Route route, int nth) {
  return call.at_home() || nth + 1 == route.count;
}

EXPERTWAY_SHARED Job push_job(const CombineCall& call, Route last, std::byte* slot, int last_term, int home) {
  const int count = call.at_home() || call.compact() ? 1 : last.count;
  return {slot, last_term + 1 - count, static_cast<int16_t>(count), static_cast<int16_t>(home)};
}

/// Late weights arrive in the token's words from `mail` on, by column.
template <class Team>
EXPERTWAY_SHARED Term push_term(Channel<Team>& channel, const CombineCall& call, Route route, int mail, int home) {
  Term term{row_of(call, route), 1, 0};
  if (call.mails_weights()) {
    term.weight = bits_as<float>(static_cast<uint32_t>(channel.take(mail + route.column, home, Phase::kWeights)));
  } else if (call.weighting == Weights::kWithDispatch && !call.at_home()) {
    term.weight = call.weights[route.row];
  }
  return term;
}

/// Where a combine's rows are when all ranks are on one node. A token is given by its index in a channel's slice.
template <class Team>
class NodePlaces {
 public:
  EXPERTWAY_SHARED NodePlaces(Team& team, Channel<Team>& channel, const CombineCall& call)
      : team_(team), channel_(channel), call_(call) {}

  [[nodiscard]] EXPERTWAY_SHARED Choice choice(int index) const { return call_.routing.choices[index]; }

  /// Where `owner` leaves its row.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* slot(int home, int token, int owner, int column, bool whole) const {
    return return_slot(channel_, call_, team_.channel(), home, token, owner, column, whole);
  }

  /// Where the home finds the row of the column that gives a term.
  [[nodiscard]] EXPERTWAY_SHARED std::byte* returned(int token, const Choice& choice, int column, bool whole) const {
    return slot(call_.rank, token, choice.owner, column, whole);
  }

  EXPERTWAY_SHARED Term term(const Entry& entry, Route route, int mail) {
    return push_term(channel_, call_, route, mail, entry.source);
  }

 private:
  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
};

/// A choice's place among its token's terms, after the biases.
EXPERTWAY_SHARED int place_of(const CombineCall& call, const Order& order) {
  return call.at_home() ? order.at_home : (call.sum == Sum::kByRank ? order.by_rank : order.by_column);
}

struct OwnChoice {
  int token;  // Of the batch.
  int in_slice;
  int column;
  int first_record;  // Of this rank's batch, among all ranks' tokens.
  bool whole;
};

/// A choice gives a term if rows are summed at home, or if it is the last that names its rank. A token's first also
/// lists its biases, and calls `add(job)`.
template <class Places, class Add>
EXPERTWAY_SHARED void list_choice(const Places& places, const CombineCall& call, OwnChoice own, Term* terms,
                                  int first_term, Add add) {
  const int index = own.token * call.topk.value + own.column;
  const Choice choice = places.choice(index);
  if (own.column == 0) {
    EXPERTWAY_NO_UNROLL
    for (int nth = 0; nth < call.biases; ++nth) {
      terms[first_term + nth] = {call.bias[nth] + own.token * call.bias_stride[nth], 1, 0};
    }
    const int count = call.biases + (call.at_home() ? choice.order.chosen : choice.order.owners);
    add(Job{call.out + own.token * call.out_stride, first_term, static_cast<int16_t>(count), 0});
  }
  if (choice.owner < 0 || (!call.at_home() && choice.order.last_column != own.column)) return;
  Term term{places.returned(own.in_slice, choice, own.column, own.whole), 1, 1};
  if (call.own_rows_in_place && choice.owner == call.rank) {
    const int64_t record = int64_t{own.first_record + own.token} * call.topk.value + choice.order.nth;
    term = {row_of(call, call.routing.routes[record]), 1, 0};
  }
  if (call.at_home() && call.weighting == Weights::kAtCombine) term.weight = call.weights[index];
  terms[first_term + call.biases + place_of(call, choice.order)] = term;
}

/// By a whole warp: its turns of a round's pushes or sums.
template <class Team>
EXPERTWAY_SHARED void sum_jobs(Team& team, const Channel<Team>& channel, const CombineCall& call, const Share& share,
                               const Job* jobs, int count, const Term* terms, bool pushing, Dealer& dealer) {
  const Copy kind = pushing ? Copy::kToSlot : (call.large ? Copy::kToLargeOutput : Copy::kToOutput);
  const auto move = [&](Job job, Range bytes, bool /*last*/) {
    if (bytes.count == 0) return;
    team.sum(call, kind, job.row, bytes, terms + job.first, job.count);
    int scale_bytes = 0;
    if constexpr (Team::kExtras) {
      if (call.fp8_slots) {
        bytes = call.channels_in(bytes);
        scale_bytes = divide_up(bytes.count, int{Fp8::kGroup});
      }
    }
    if (!pushing && !share.whole) team.forget(terms + job.first, job.count, bytes);
    if (pushing && team.lane() == 0) channel.count_traffic(job.peer, kCombineTraffic, bytes.count + scale_bytes);
  };
  work_on(share, jobs, count, dealer, move);
}

/// After a failure, so that kernels queued behind this one cannot take the output for a result. All ones is NaN.
template <class Team>
EXPERTWAY_SHARED void spoil_output(const Team& team, const CombineCall& call, const Share& share) {
  const Range tokens = call.geometry.slice(call.tokens, share.slice);
  Dealer(team.warp(), Team::kWarps).deal(tokens.count, [&](int index) {
    team.fill(call.out + (tokens.first + index) * call.out_stride, share.bytes, 0xFF);
  });
}

}  // namespace expertway
