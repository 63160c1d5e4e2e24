// The numbers that travel home beside a row. A slot's tail holds a value per column, then the row's weight.
#pragma once

#include "core/combine_jobs.hpp"

namespace expertway {

EXPERTWAY_SHARED float* tail_of(const CombineCall& call, std::byte* slot) {
  return reinterpret_cast<float*>(slot + call.tail_offset);
}
EXPERTWAY_SHARED const float* tail_of(const CombineCall& call, const Term& term) {
  return reinterpret_cast<const float*>(term.row + call.tail_offset);
}

template <class TermAt>
EXPERTWAY_SHARED float sum_values(const CombineCall& call, TermAt term_at, int count, int column) {
  float sum = 0;
  EXPERTWAY_NO_UNROLL
  for (int nth = 0; nth < count; ++nth) sum += tail_of(call, term_at(nth))[column];
  return sum;
}

template <class Team, class Places>
class CombineTails {
 public:
  EXPERTWAY_SHARED CombineTails(Team& team, Channel<Team>& channel, const CombineCall& call)
      : team_(team), channel_(channel), call_(call), segment_(team, call), jobs_(team, channel, call) {}

  EXPERTWAY_SHARED void push(int round) const {
    const int topk = call_.topk.value;
    const bool values = call_.has_values && segment_.share().has_tail;
    segment_.each_entry(segment_.round_tokens(round), [&](const Entry& entry) {
      const Route* routes = call_.routing.routes + (entry.record - entry.nth);
      if (routes->count == 0 || (entry.nth >= routes->count && !call_.compact())) return;
      const Route route = routes[call_.compact() ? 0 : entry.nth];
      const int last = call_.at_home() ? route.column : routes[routes->count - 1].column;
      float* tail = tail_of(call_, jobs_.slot(entry.source, entry.token, last));
      if (values && call_.compact()) tail[entry.nth] = call_.values[int64_t{route.row} * topk + entry.nth];
      if (values && !call_.compact()) tail[route.column] = call_.values[route.row];
      if (call_.returns_weights()) tail[topk] = call_.weights[route.row];
      channel_.count_traffic(entry.source, kCombineTraffic, (values ? 4 : 0) + (call_.returns_weights() ? 4 : 0));
    });
  }

  /// Before the round's sums. Returns false on failure.
  EXPERTWAY_SHARED bool collect(int round) const {
    jobs_.each_own_choice(segment_.round_tokens(round), [&](int token, int column, int index) {
      const Choice choice = jobs_.places().choice(index);
      if (call_.returns_weights() && choice.owner >= 0) {
        Term& term = jobs_.returned(token)[place_of(call_, choice.order)];
        term.weight = tail_of(call_, term)[call_.topk.value];
      }
      if (call_.has_values && segment_.share().has_tail) call_.out_values[index] = value_of(token, column, choice);
    });
    return !call_.returns_weights() || channel_.sync();
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED float value_of(int token, int column, const Choice& choice) const {
    if (!call_.add_values) {
      if (choice.owner < 0) return 0;
      return tail_of(call_,
                     jobs_.returned_slot(token, choice, call_.at_home() ? column : choice.order.last_column))[column];
    }
    return sum_values(
        call_, [&](int nth) -> const Term& { return jobs_.returned(token)[nth]; }, choice.order.owners, column);
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
  Segment<Team> segment_;
  CombineJobs<Team, Places> jobs_;
};

}  // namespace expertway
