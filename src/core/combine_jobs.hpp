// Lists a segment's pushes and sums.
#pragma once

#include "core/combine_terms.hpp"
#include "core/expert_signals.hpp"

namespace expertway {

template <class Team, class Places>
class CombineJobs {
 public:
  EXPERTWAY_SHARED CombineJobs(Team& team, Channel<Team>& channel, const CombineCall& call)
      : team_(team), channel_(channel), call_(call), segment_(team, call) {}

  /// The home's part when the weights come late: it posts each to the rank that applies it.
  EXPERTWAY_SHARED void mail_weights(int number) const {
    const int topk = call_.topk.value;
    const Range tokens = call_.geometry.slice(call_.tokens, team_.channel())
                             .part(number << call_.geometry.segment_log2, call_.geometry.segment());
    each(team_, tokens.count * topk, [&](int index) {
      const int owner = call_.routing.choices[tokens.first * topk + index].owner;
      const float weight = call_.weights[tokens.first * topk + index];
      const int token = call_.topk.divide(index);
      const int mail = segment_.mail(team_.channel(), number, token * call_.ranks.value + call_.rank);
      if (owner >= 0) channel_.post(owner, mail + index - token * topk, bits_as<uint32_t>(weight));
    });
  }

  /// It also waits for the rows' signals. A `sync` must follow.
  EXPERTWAY_SHARED void list_pushes(int number) {
    segment_.each_entry(segment_.tokens(number), [&](const Entry& entry) {
      if (call_.own_rows_in_place && entry.source == call_.rank) return;
      const Route route = call_.routing.routes[entry.record];
      if (route.count == 0) return;
      if (ends_push(call_, route, entry.nth)) {
        std::byte* to = slot(entry.source, entry.token, route.column);
        segment_.add(call_.arrivals, entry.token, push_job(call_, route, to, entry.index, entry.source));
      }
      const int mail = segment_.mail(segment_.share().slice, number, entry.pair);
      team_.scratch(call_.terms)[entry.index] = places().term(entry, route, mail);
      if constexpr (Team::kExtras) {
        if (call_.has_signals()) await_signal(channel_, call_, block_of(call_, route));
      }
    });
  }

  EXPERTWAY_SHARED void list_sums(int number) const {
    const int first = own_slice().first;
    const int first_record = segment_.source(call_.rank).first_record - first;
    each_own_choice(segment_.tokens(number), [&](int token, int column, int /*index*/) {
      list_choice(places(), call_, {first + token, token, column, first_record, segment_.share().whole},
                  team_.scratch(call_.terms), first_term(token),
                  [&](Job job) { segment_.add(call_.sums, token, job); });
    });
  }

  /// Spreads `visit(token of the slice, column, index in the batch)` over the team.
  template <class Visit>
  EXPERTWAY_SHARED void each_own_choice(Range tokens, Visit visit) const {
    const Range mine = own_slice().part(tokens.first, tokens.count);
    each(team_, mine.count * call_.topk.value, [&](int index) {
      const int offset = call_.topk.divide(index);
      visit(tokens.first + offset, index - offset * call_.topk.value, mine.first * call_.topk.value + index);
    });
  }

  [[nodiscard]] EXPERTWAY_SHARED Places places() const { return {team_, channel_, call_}; }
  [[nodiscard]] EXPERTWAY_SHARED std::byte* slot(int home, int token, int column) const {
    return places().slot(home, token, call_.rank, column, segment_.share().whole);
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* returned_slot(int token, const Choice& choice, int column) const {
    return places().returned(token, choice, column, segment_.share().whole);
  }

  /// The token's terms after its biases.
  [[nodiscard]] EXPERTWAY_SHARED Term* returned(int token) const {
    return team_.scratch(call_.terms) + first_term(token) + call_.biases;
  }

  [[nodiscard]] EXPERTWAY_SHARED Range own_slice() const {
    return call_.geometry.slice(call_.tokens, segment_.share().slice);
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED int first_term(int token) const {
    return call_.first_sum_term + (token & (call_.geometry.segment() - 1)) * (call_.biases + call_.topk.value);
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
  Segment<Team> segment_;
};

}  // namespace expertway
