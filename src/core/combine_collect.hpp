// The home's side of a combine: it adds the rows that came back for each of its tokens.
#pragma once

#include "core/combine_push.hpp"

namespace expertway {

template <class Team>
class Collect {
 public:
  EXPERTWAY_SHARED Collect(Team& team, Channel<Team>& channel, const CombineCall& call, const Share& share, bool whole)
      : team_(team), channel_(channel), call_(call), share_(share), slots_{call, whole} {}

  [[nodiscard]] EXPERTWAY_SHARED Range slice() const { return call_.geometry.slice(call_.tokens, share_.slice); }

  /// Lists the terms of each token in a segment, in the order of the sum. Ends with a `sync`.
  EXPERTWAY_SHARED bool load_segment(int number) {
    const int first = number << call_.geometry.segment_log2;
    const int tokens = slice().part(first, call_.geometry.segment()).count;
    each(team_, tokens * call_.topk.value, [&](int index) {
      const int token = call_.topk.divide(index);
      list_term(first + token, index - token * call_.topk.value);
    });
    each_beside(team_, tokens * call_.biases, [&](int index) {
      const int token = call_.biases == 1 ? index : index / CombineCall::kMostBiases;
      const int nth = index - token * call_.biases;
      terms(token)[nth] = {call_.bias[nth] + (slice().first + first + token) * call_.bias_stride[nth], 1, false};
    });
    return channel_.sync();
  }

  EXPERTWAY_SHARED bool receive(int round, Dealer& dealer) {
    const int number = Segment(team_, call_).begun_by(round);
    // The first barrier waits for the warps that still use the last segment's terms.
    if (number > 0 && !(channel_.sync() && load_segment(number))) return false;
    team_.mark(8);
    const Range tokens = Range{0, slice().count}.part(round << call_.geometry.chunk_log2, call_.geometry.chunk());
    const Range bytes = share_.bytes(call_.row_bytes);
    const Pieces pieces{bytes, Team::sum_piece_log2(int64_t{bytes.count} * tokens.count)};
    EXPERTWAY_NO_UNROLL
    for (int token = tokens.first; token < tokens.first + tokens.count; ++token) {
      dealer.deal(pieces.count() + (call_.has_values && share_.has_tail() ? 1 : 0), [&](int piece) {
        if (piece == pieces.count()) {
          collect_values(token);
        } else {
          collect_rows(token, pieces[piece]);
        }
      });
    }
    return true;
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED int in_segment(int token) const { return token & (call_.geometry.segment() - 1); }
  [[nodiscard]] EXPERTWAY_SHARED Term* terms(int token) const {
    return team_.scratch(call_.terms) + in_segment(token) * (call_.biases + call_.topk.value);
  }
  [[nodiscard]] EXPERTWAY_SHARED int32_t& term_count(int token) const {
    return team_.scratch(call_.term_counts)[in_segment(token)];
  }
  [[nodiscard]] EXPERTWAY_SHARED int32_t& column_slot(int token, int column) const {
    return team_.scratch(call_.column_slots)[in_segment(token) * call_.topk.value + column];
  }
  [[nodiscard]] EXPERTWAY_SHARED const std::byte* slot(int token, int index) const {
    return channel_.slots(call_.rank) + slots_.offset(team_.channel(), token, index);
  }

  /// A column gives a term if rows are summed at home, or if it is the last that names its rank.
  EXPERTWAY_SHARED void list_term(int token, int column) const {
    const int topk = call_.topk.value;
    const int first_choice = (slice().first + token) * topk;
    const Choice* choices = call_.routing.choices + first_choice;
    const int owner = choices[column].owner;
    RankSet all;
    RankSet from_here;
    int chosen = 0;
    int chosen_before = 0;
    int same_before = 0;
    int last = column;
    EXPERTWAY_UNROLL(4)
    for (int other = 0; other < topk; ++other) {
      const int rank = choices[other].owner;
      if (rank < 0) continue;
      all.insert(rank);
      if (other >= column) from_here.insert(rank);
      ++chosen;
      chosen_before += other < column ? 1 : 0;
      same_before += other < column && rank == owner ? 1 : 0;
      last = rank == owner && !call_.at_home() ? other : last;
    }
    if (column == 0) term_count(token) = call_.biases + (call_.at_home() ? chosen : all.size());
    column_slot(token, column) = owner < 0 ? -1 : slots_.index(owner, last);
    if (owner < 0 || last != column) return;

    Term term{slot(token, slots_.index(owner, column)), 1, true};
    if (call_.own_rows_in_place && owner == call_.rank) {
      const int64_t record = Segment(team_, call_).first_record(owner, slice().first + token) + same_before;
      const Route route = call_.routing.routes[record];
      term = {call_.y + call_.y_strides.offset(route.row, route.expert), 1, false};
    }
    if (call_.at_home() && call_.weighting == Weights::kAtCombine) term.weight = call_.weights[first_choice + column];
    const int by_rank = call_.sum == Sum::kByRank ? all.count_below(owner) : all.size() - from_here.size();
    terms(token)[call_.biases + (call_.at_home() ? chosen_before : by_rank)] = term;
  }

  EXPERTWAY_SHARED void collect_rows(int token, Range bytes) const {
    const Term* listed = terms(token);
    const int count = term_count(token);
    std::byte* out = call_.out + (slice().first + token) * call_.out_stride;
    team_.sum(call_.large ? Copy::kToLargeOutput : Copy::kToOutput, out, call_.dtype, bytes, count, [&](int nth) {
      Term term = listed[nth];
      if (call_.returns_weights() && term.in_window) term.weight = slots_.tail(term.row)[call_.topk.value];
      return term;
    });
    team_.forget(listed, count, bytes);
  }

  EXPERTWAY_SHARED void collect_values(int token) const {
    each_lane(team_, call_.topk.value, [&](int column) {
      float value = 0;
      if (call_.add_values) {
        for (int nth = call_.biases; nth < term_count(token); ++nth) value += slots_.tail(terms(token)[nth].row)[column];
      } else if (column_slot(token, column) >= 0) {
        value = slots_.tail(slot(token, column_slot(token, column)))[column];
      }
      call_.out_values[(slice().first + token) * call_.topk.value + column] = value;
    });
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
  const Share& share_;
  ReturnSlots slots_;
};

}  // namespace expertway
