// The expert rank's half of a dispatch's plan: it turns every home's counts and routes into row numbers.
#pragma once

#include "core/segment.hpp"

namespace expertway {

/// Every channel works out the same sums in its own scratch memory.
template <class Team>
class ExpertPlan {
 public:
  EXPERTWAY_SHARED ExpertPlan(Team& team, Channel<Team>& channel, const DispatchCall& call)
      : team_(team), channel_(channel), call_(call) {}

  /// Waits for the peers' headers, and divides the work. Ends with a `sync`.
  EXPERTWAY_SHARED bool receive_sizes() {
    channel_.check_headers(0, team_.scratch(call_.source_tokens));
    if (!channel_.sync()) return false;
    if (team_.warp() == 0) place_sources();
    return channel_.sync();
  }

  /// Waits for the counts, and finds where each home's rows for each expert begin. Ends with a `sync`.
  EXPERTWAY_SHARED bool receive_counts() {
    each(team_, call_.ranks.value * columns(), [&](int index) {
      const int source = call_.count_columns.divide(index);
      bases()[index] = static_cast<int32_t>(channel_.take(call_.geometry.counts + index, source, Phase::kCounts));
    });
    if (!channel_.sync()) return false;
    each(team_, columns(), [&](int column) { sum_sources(column); });
    if (!channel_.sync()) return false;
    // Only grouped rows depend on the other experts' counts.
    if (call_.layout != Layout::kGrouped && !keeps_summary()) return true;
    if (team_.warp() == 0) place_experts();
    return channel_.sync();
  }

  /// For a replay. A `sync` must follow.
  EXPERTWAY_SHARED void recall_counts() const {
    each(team_, columns(), [&](int column) {
      offsets()[column] = call_.routing.offsets[column];
      if (column < experts()) counts()[column] = call_.routing.counts[column];
      if (column == experts() && call_.compact()) counts()[column] = call_.routing.source_ends[call_.ranks.value - 1];
    });
  }

  /// If compact.
  [[nodiscard]] EXPERTWAY_SHARED int arrived_tokens() const { return counts()[experts()]; }

  /// The last channel has the least else to do.
  [[nodiscard]] EXPERTWAY_SHARED bool keeps_summary() const {
    return team_.channel() == call_.geometry.channels.value - 1;
  }

  EXPERTWAY_SHARED void write_summary() const {
    const RoutingView& routing = call_.routing;
    each(team_, columns(), [&](int column) {
      routing.offsets[column] = offsets()[column];
      if (column == experts()) return;
      routing.counts[column] = counts()[column];
      routing.ends[column] = offsets()[column] + counts()[column];
      if (call_.expert_load != nullptr) call_.expert_load[column] += counts()[column];
      meter_expert(call_, column, counts()[column]);
    });
    each(team_, call_.ranks.value * columns(), [&](int index) {
      const int source = call_.count_columns.divide(index);
      const int column = index - source * columns();
      const int end = source + 1 < call_.ranks.value ? bases()[index + columns()] : counts()[column];
      if (column < experts()) {
        routing.source_counts[index - source] = end - bases()[index];
      } else {
        routing.source_ends[source] = end;
      }
    });
    each_beside(team_, call_.ranks.value + 1, [&](int source) {
      routing.source_starts[source] = team_.scratch(call_.source_starts)[source];
      if (source < call_.ranks.value) routing.source_tokens[source] = team_.scratch(call_.source_tokens)[source];
    });
  }

  /// After a failure, so that kernels queued behind this one see an empty batch. Each channel that fails does all of
  /// it, since the others may have finished.
  EXPERTWAY_SHARED void abandon() const {
    const RoutingView& routing = call_.routing;
    const auto zero = [&](int32_t* values, int count) {
      each(team_, count, [&](int index) { store_relaxed(values + index, 0); });
    };
    if (team_.thread() == 0) store_word(routing.id, 0);
    zero(routing.offsets, columns());
    zero(routing.counts, experts());
    zero(routing.ends, experts());
    zero(routing.source_counts, call_.ranks.value * experts());
    zero(routing.source_tokens, call_.ranks.value);
    zero(routing.source_ends, call_.ranks.value);
  }

  EXPERTWAY_SHARED bool report_counts() {
    Report* report = call_.report;
    each(team_, experts(), [&](int expert) { report->counts[expert] = counts()[expert]; });
    each_beside(team_, 1, [&](int) {
      report->rows = call_.compact() ? counts()[experts()] : offsets()[experts()];
      report->all_tokens = team_.scratch(call_.source_starts)[call_.ranks.value];
      report->most_tokens = Segment(team_, call_).share().most_tokens;
    });
    if (!channel_.sync()) return false;
    // Publishes the sizes. Partner: `Engine::await_counts`.
    if (team_.thread() == 0) store_release(&report->counted, call_.serial);
    return true;
  }

  /// Lists a segment's jobs. New routes come from the mailbox, and are recorded in the batch.
  EXPERTWAY_SHARED void list_jobs(int number) {
    list_jobs(
        number, [&](const Entry& entry, int mail) { return receive_route(entry, mail); },
        [](const Entry& /*entry*/, std::byte* staged) { return staged; });
  }

  /// The same with new routes from `route_of(entry, mail)`, and rows from `slot_of(entry, where its home staged it)`.
  template <class RouteOf, class SlotOf>
  EXPERTWAY_SHARED void list_jobs(int number, RouteOf route_of, SlotOf slot_of) {
    const Segment segment(team_, call_);
    const int slice = segment.share().slice;
    segment.each_entry(segment.tokens(number), [&](const Entry& entry) {
      const Route route =
          call_.replay ? call_.routing.routes[entry.record] : route_of(entry, segment.mail(slice, number, entry.pair));
      if (!call_.replay && segment.share().has_tail) call_.routing.routes[entry.record] = route;
      if (route.count == 0) return;
      team_.scratch(call_.targets)[entry.index] = {call_.out + call_.out_strides.offset(route.row, route.expert),
                                                   route};
      if (entry.nth > 0) return;
      std::byte* slot = channel_.slots(entry.source) + call_.geometry.slots_offset(slice, entry.token, entry.whole);
      segment.add(call_.arrivals, entry.token,
                  {slot_of(entry, slot), entry.index, static_cast<int16_t>(call_.compact() ? 1 : route.count),
                   static_cast<int16_t>(entry.source)});
    });
  }

  /// Calls `visit(rows, expert)` for each run of rows that holds no token: the alignment's gaps, or all of them.
  template <class Visit>
  EXPERTWAY_SHARED void each_empty_run(bool only_gaps, Visit visit) const {
    if (call_.compact()) {
      if (!only_gaps) visit(Range{0, call_.rows}.part(counts()[experts()], call_.rows), 0);
      return;
    }
    const bool slabs = call_.layout == Layout::kSlabs;
    EXPERTWAY_NO_UNROLL
    for (int expert = 0; expert < experts(); ++expert) {
      const int first = slabs ? expert * call_.rows : offsets()[expert];
      const int room = slabs ? call_.rows : call_.rows - first;
      const bool to_the_end = !only_gaps && (slabs || expert + 1 == experts());
      const int count = counts()[expert];
      const int length = to_the_end ? room : static_cast<int>(smaller<int64_t>(aligned(count), room));
      visit(Range{first, length}.part(count, length), expert);
    }
    if (experts() == 0 && !slabs && !only_gaps) visit(Range{0, call_.rows}, 0);
  }

  [[nodiscard]] EXPERTWAY_SHARED int first_row(int source, int expert) const {
    if (call_.compact()) return bases()[source * columns() + experts()];
    return bases()[source * columns() + expert] +
           (call_.layout == Layout::kSlabs ? expert * call_.rows : offsets()[expert]);
  }

  EXPERTWAY_SHARED Route receive_route(const Entry& entry, int mail) {
    const auto count = static_cast<int>(channel_.take(mail, entry.source, Phase::kRoutes));
    if (entry.nth >= count) return {};
    Route route = Route::unpack(channel_.take(mail + 1 + entry.nth, entry.source, Phase::kRoutes), count);
    route.row += first_row(entry.source, route.expert);
    return route;
  }

  /// How many rows begin at `first_row`.
  [[nodiscard]] EXPERTWAY_SHARED int rows_from(int source, int expert) const {
    const int column = call_.compact() ? experts() : expert;
    const int index = source * columns() + column;
    return (source + 1 < call_.ranks.value ? bases()[index + columns()] : counts()[column]) - bases()[index];
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED int experts() const { return call_.local_experts; }
  [[nodiscard]] EXPERTWAY_SHARED int columns() const { return call_.count_columns.value; }
  [[nodiscard]] EXPERTWAY_SHARED int32_t* bases() const { return team_.scratch(call_.bases); }
  [[nodiscard]] EXPERTWAY_SHARED int32_t* counts() const { return team_.scratch(call_.counts); }
  [[nodiscard]] EXPERTWAY_SHARED int32_t* offsets() const { return team_.scratch(call_.offsets); }

  [[nodiscard]] EXPERTWAY_SHARED int64_t aligned(int count) const {
    return call_.alignment == 1 ? count : round_up<uint32_t>(count, call_.alignment);
  }

  EXPERTWAY_SHARED void sum_sources(int column) {
    int64_t total = 0;
    EXPERTWAY_NO_UNROLL
    for (int source = 0; source < call_.ranks.value; ++source) {
      int32_t& cell = bases()[source * columns() + column];
      const int count = cell;
      cell = static_cast<int32_t>(total);
      total += count;
    }
    counts()[column] = static_cast<int32_t>(total);
    const bool slab = call_.layout == Layout::kSlabs;
    const int limit = slab || (call_.compact() && column == experts()) ? call_.rows : INT32_MAX;
    if (total > limit) {
      channel_.fail(Problem::kTooManyRows, 0, slab ? call_.first_expert + column : -1, total, limit);
    }
  }

  EXPERTWAY_SHARED void place_sources() {
    static_assert(kMaxRanks * kMaxTokens <= INT32_MAX);
    int32_t* starts = team_.scratch(call_.source_starts);
    const int total = exclusive_sums(
        team_, call_.ranks.value, [&](int source) { return team_.scratch(call_.source_tokens)[source]; },
        [&](int source, int start) { starts[source] = start; });
    if (team_.lane() == 0) starts[call_.ranks.value] = total;
    if (total > call_.table_tokens) channel_.fail(Problem::kTooManyTokens, 0, 0, total, call_.table_tokens);
    team_.sync_lanes();
    Segment(team_, call_).divide(starts);
  }

  EXPERTWAY_SHARED void place_experts() {
    // Exact slabs get their length only after the counts have been reported.
    const int64_t slab_rows = call_.runs(kReceive) ? call_.rows : 0;
    const int64_t total = exclusive_sums(
        team_, experts(),
        [&](int expert) { return call_.layout == Layout::kSlabs ? slab_rows : aligned(counts()[expert]); },
        [&](int expert, int64_t offset) { offsets()[expert] = static_cast<int32_t>(offset); });
    if (team_.lane() == 0) offsets()[experts()] = static_cast<int32_t>(total);
    const int limit = call_.layout == Layout::kGrouped ? call_.rows : INT32_MAX;
    if (total > limit) channel_.fail(Problem::kTooManyRows, 0, -1, total, limit);
  }

  Team& team_;
  Channel<Team>& channel_;
  const DispatchCall& call_;
};

}  // namespace expertway
