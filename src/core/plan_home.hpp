// The home's half of a dispatch's plan: it numbers its choices, and tells each expert's rank the counts and routes.
#pragma once

#include "core/order.hpp"
#include "core/segment.hpp"
#include "core/tally.hpp"

namespace expertway {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): indices are under kMaxChoices, and
// 64-bit arithmetic is slow on the GPU.

/// A channel tallies the batch up to its slice by itself. That repeats cheap work, but needs no grid-wide barrier.
template <class Team>
class HomePlan {
 public:
  EXPERTWAY_SHARED HomePlan(Team& team, Channel<Team>& channel, const DispatchCall& call)
      : team_(team), channel_(channel), call_(call) {}

  /// A `sync` must follow before `send`.
  EXPERTWAY_SHARED void prepare() const {
    each_beside(team_, experts() + call_.ranks.value, [&](int index) { earlier()[index] = totals()[index] = 0; });
  }

  /// Records the slice's choices, and posts the counts and the first two segments' routes.
  EXPERTWAY_SHARED bool send() {
    const Range slice = own_slice();
    const bool posts_counts = team_.channel() == 0;
    if (slice.count == 0 && !posts_counts) return true;
    const int tile_tokens = call_.topk.divide(DispatchCall::kTileChoices);
    // Channel 0 has no earlier tokens, so it is the one with time to tally the whole batch.
    Range uncounted{0, posts_counts ? call_.tokens : slice.first};
    int done = 0;
    do {
      const bool whole_batch = posts_counts && done == 0;
      int32_t* counters = whole_batch ? totals() : earlier();
      const Range tile = slice.part(done, tile_tokens);
      if (whole_batch || !call_.compact()) {
        // Channel 0 sees every id before it posts the counts, so no rank gets a summary of a bad batch.
        const int bad = tally_experts(team_, call_.ids, call_.topk.value, uncounted, counters);
        if (bad >= 0 && whole_batch) {
          channel_.fail(Problem::kBadId, bad % call_.topk.value, bad / call_.topk.value, call_.ids[bad], experts());
        }
      }
      if (call_.compact()) tally_ranks(team_, call_.ids, call_.topk.value, uncounted, counters + experts());
      load_tile(tile);
      if (!channel_.sync()) return false;
      if (whole_batch) post_counts();
      number_tile(tile);
      if (!channel_.sync()) return false;
      uncounted = tile;
      done += tile_tokens;
    } while (done < slice.count);
    EXPERTWAY_NO_UNROLL
    for (int number = 0; number < smaller(2, call_.geometry.segments(slice.count)); ++number) post_routes(number);
    // This crew would otherwise idle while the routes travel, and combine would have to do it before its first row.
    each(team_, slice.count * call_.topk.value, [&](int index) { order_choice(slice.first, index); });
    return true;
  }

  /// Posts a later segment, once every rank has emptied the mailbox that it shares with the one before last.
  EXPERTWAY_SHARED bool send_segment(int number) {
    if (number >= call_.geometry.segments(own_slice().count)) return true;
    if (!channel_.await({0, call_.geometry.first_round(number - 2) + 1})) return false;
    post_routes(number);
    return true;
  }

  /// For each token, each rank gets the number of its experts that were chosen, then those choices.
  EXPERTWAY_SHARED void post_routes(int number) const {
    const Range tokens = own_slice().part(number << call_.geometry.segment_log2, call_.geometry.segment());
    const int topk = call_.topk.value;
    const int first_mail = Segment(team_, call_).mail(team_.channel(), number, call_.rank);
    const int token_words = call_.ranks.value * (topk + 1);
    const Choice* choices = call_.routing.choices + tokens.first * topk;
    each(team_, tokens.count * topk, [&](int index) {
      const int token = call_.topk.divide(index);
      const int column = index - token * topk;
      const Choice& choice = choices[index];
      const int nth = count_owner(choices + token * topk, column, choice.owner);
      if (choice.owner >= 0)
        channel_.post(choice.owner, first_mail + token * token_words + 1 + nth, choice.pack(column));
    });
    each_beside(team_, tokens.count * call_.ranks.value, [&](int index) {
      const int token = call_.ranks.divide(index);
      const int peer = index - token * call_.ranks.value;
      channel_.post(peer, first_mail + token * token_words, count_owner(choices + token * topk, topk, peer));
    });
  }

  /// Where a rank that has `experts` experts finds one of `home`'s counts.
  [[nodiscard]] EXPERTWAY_SHARED int count_word(int home, int experts, int column) const {
    return call_.geometry.counts + home * (experts + 1) + column;
  }

 private:
  /// Read with one instruction.
  struct alignas(16) Four {
    static constexpr int kCount = 4;
    int32_t values[kCount];  // NOLINT(*-avoid-c-arrays)
  };

  [[nodiscard]] EXPERTWAY_SHARED int experts() const { return call_.ids.placement.experts; }
  [[nodiscard]] EXPERTWAY_SHARED int32_t* earlier() const { return team_.scratch(call_.earlier); }
  [[nodiscard]] EXPERTWAY_SHARED int32_t* totals() const { return team_.scratch(call_.totals); }
  [[nodiscard]] EXPERTWAY_SHARED Range own_slice() const { return call_.geometry.slice(call_.tokens, team_.channel()); }

  /// The counter that numbers a choice.
  [[nodiscard]] EXPERTWAY_SHARED int counter_of(int id) const {
    return call_.compact() ? experts() + call_.ids.placement.owner(id) : id;
  }

  EXPERTWAY_SHARED void load_tile(Range tile) const {
    const int topk = call_.topk.value;
    each(team_, tile.count * topk, [&](int index) {
      const int64_t id = call_.ids[tile.first * topk + index];
      team_.scratch(call_.tile)[index] = call_.ids.names_expert(id) ? counter_of(static_cast<int>(id)) : -1;
    });
  }

  EXPERTWAY_SHARED void number_tile(Range tile) const {
    const int topk = call_.topk.value;
    const int32_t* counters = team_.scratch(call_.tile);
    each(team_, tile.count * topk, [&](int index) {
      const int counter = counters[index];
      Choice choice{0, 0, -1, {}};
      if (counter >= 0) {
        const auto id = static_cast<int>(call_.ids[tile.first * topk + index]);
        const int owner = call_.ids.placement.owner(id);
        choice = {earlier()[counter] + matches_before(counters, index),
                  static_cast<int16_t>(id - call_.ids.placement.first(owner)),
                  static_cast<int16_t>(owner),
                  {}};
      }
      call_.routing.choices[tile.first * topk + index] = choice;
    });
  }

  /// The tile's earlier choices on the same counter or, if compact, its earlier tokens with one.
  [[nodiscard]] EXPERTWAY_SHARED int matches_before(const int32_t* counters, int index) const {
    const int counter = counters[index];
    int matches = 0;
    if (!call_.compact()) {
      EXPERTWAY_UNROLL(2)
      for (int first = 0; first < index; first += Four::kCount) {
        const Four four = *reinterpret_cast<const Four*>(counters + first);
        for (int i = 0; i < Four::kCount; ++i) matches += first + i < index && four.values[i] == counter ? 1 : 0;
      }
      return matches;
    }
    const int topk = call_.topk.value;
    EXPERTWAY_NO_UNROLL
    for (int first = 0; first + topk <= index; first += topk) {
      int found = 0;
      EXPERTWAY_UNROLL(4)
      for (int column = 0; column < topk; ++column) found |= counters[first + column] == counter ? 1 : 0;
      matches += found;
    }
    return matches;
  }

  /// Each rank gets a count per expert of its own, then the number of whole tokens.
  EXPERTWAY_SHARED void post_counts() const {
    const Placement& placement = call_.ids.placement;
    each_beside(team_, experts() + call_.ranks.value, [&](int index) {
      const int peer = index < experts() ? placement.owner(index) : index - experts();
      const int column = index < experts() ? index - placement.first(peer) : placement.count(peer);
      channel_.post(peer, count_word(call_.rank, placement.count(peer), column), totals()[index]);
    });
  }

  EXPERTWAY_SHARED static int count_owner(const Choice* choices, int columns, int owner) {
    constexpr int kInFlight = 8;
    int count = 0;
    EXPERTWAY_NO_UNROLL
    for (int first = 0; first < columns; first += kInFlight) {
      for (int i = 0; i < kInFlight; ++i) {
        const int theirs = first + i < columns ? choices[first + i].owner : -1;
        count += theirs == owner ? 1 : 0;
      }
    }
    return count;
  }

  /// Fills in the fields that only combine reads.
  EXPERTWAY_SHARED void order_choice(int first_token, int index) const {
    const int topk = call_.topk.value;
    Choice* choices = call_.routing.choices + (first_token + index / topk) * topk;
    const int column = index % topk;
    choices[column].order = order_of(topk, column, [&](int other) { return choices[other].owner; });
    meter_choice(call_, team_.channel(), choices[column]);
  }

  Team& team_;
  Channel<Team>& channel_;
  const DispatchCall& call_;
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway
