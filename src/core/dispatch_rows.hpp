// What a round of dispatch moves. A slot holds a row, then its tail: scales, then the token's weights.
#pragma once

#include "core/segment.hpp"

namespace expertway {

template <class Team>
class DispatchRows {
 public:
  EXPERTWAY_SHARED DispatchRows(Team& team, const Channel<Team>& channel, const DispatchCall& call)
      : team_(team), channel_(channel), call_(call) {}

  /// The home copies or casts tokens into its own window. The first is its slice's token `first_index`.
  EXPERTWAY_SHARED void stage(Range tokens, int first_index, bool whole, Dealer& dealer) const {
    const Cut& cut = call_.stage_cut;
    dealer.deal(tokens.count * cut.items.value, [&](int item) {
      const int index = cut.items.divide(item);
      const int piece = item - index * cut.items.value;
      const Range bytes = Range{0, call_.row_bytes}.part(piece * cut.piece_bytes, cut.piece_bytes);
      const std::byte* row = call_.x + (tokens.first + index) * call_.x_stride;
      std::byte* slot =
          channel_.slots(call_.rank) + call_.geometry.slots_offset(team_.channel(), first_index + index, whole);
      const auto tail = [&] {
        if (call_.stages_tail && piece + 1 == cut.items.value)
          stage_tail(tokens.first + index, slot + call_.tail_offset);
      };
      if (!call_.casts()) return copy(Copy::kToSlot, row, bytes, 1, [&](int) { return slot; }, tail);
      if (bytes.count == 0) return tail();
      team_.cast(call_, slot, slot + call_.tail_offset, row, bytes);
    });
  }

  /// The experts' rank reads each token that it needs once, and writes it to every row that wants it.
  EXPERTWAY_SHARED void pull(const Share& share, const Job* jobs, int count, const Target* targets,
                             Dealer& dealer) const {
    work_on(share, jobs, count, dealer, [&](Job job, Range bytes, bool last) {
      const auto tail = [&] {
        if (!last || !share.has_tail || !call_.pulls_tail) return;
        pull_tail(reinterpret_cast<const uint32_t*>(job.row + call_.tail_offset), targets + job.first, job.count);
        count_traffic(job.peer, 4 * (call_.scale_words + call_.weight_words));
      };
      copy(
          call_.large ? Copy::kToLargeOutput : Copy::kToOutput, job.row, bytes, job.count,
          [&](int nth) { return targets[job.first + nth].row; }, tail);
      count_traffic(job.peer, bytes.count);
    });
  }

  /// By one warp.
  EXPERTWAY_SHARED void zero_row(int row, int expert) const {
    team_.fill(call_.out + call_.out_strides.offset(row, expert), {0, call_.row_bytes}, 0);
    each_lane(team_, call_.scale_words, [&](int word) { scale(row, expert, word) = 0; });
    const int weights = call_.compact() ? call_.weight_words : smaller(call_.weight_words, 1);
    each_lane(team_, weights, [&](int column) { call_.out_weights[int64_t{row} * weights + column] = 0; });
  }

  /// Compact layout, by one warp.
  EXPERTWAY_SHARED void clear_row_ids(int row) const {
    each_lane(team_, call_.topk.value, [&](int column) { write_id(int64_t{row} * call_.topk.value + column, -1); });
  }

  /// Compact layout, by every channel: marks the rows from `used` on as choosing nothing.
  EXPERTWAY_SHARED void clear_ids(int used) const {
    const int64_t end = int64_t{call_.rows} * call_.topk.value;
    const int step = team_.threads() * call_.geometry.channels.value;
    EXPERTWAY_NO_UNROLL
    for (int64_t index = int64_t{used} * call_.topk.value + (team_.channel() * team_.threads() + team_.thread());
         index < end; index += step) {
      write_id(index, -1);
    }
  }

  /// Compact layout, by a channel that has failed: marks every row so.
  EXPERTWAY_SHARED void abandon_ids() const {
    const int64_t words = int64_t{call_.rows} * call_.topk.value * (call_.ids.wide ? 2 : 1);
    EXPERTWAY_NO_UNROLL
    for (int64_t word = team_.thread(); word < words; word += team_.threads()) {
      store_relaxed(static_cast<int32_t*>(call_.out_ids) + word, -1);
    }
  }

 private:
  /// `tail` does nothing unless this is the row's last item.
  template <class To, class Tail>
  EXPERTWAY_SHARED void copy(Copy kind, const std::byte* from, Range bytes, int targets, To to, Tail tail) const {
    if constexpr (Team::kTailWithRow) {
      team_.copy(kind, from, bytes, targets, to, tail);
    } else if (bytes.count > 0) {
      team_.copy(kind, from, bytes, targets, to, [] {});
    } else {
      tail();
    }
  }

  EXPERTWAY_SHARED void write_id(int64_t index, int id) const {
    if (call_.ids.wide) {
      static_cast<int64_t*>(call_.out_ids)[index] = id;
    } else {
      static_cast<int32_t*>(call_.out_ids)[index] = id;
    }
  }

  [[nodiscard]] EXPERTWAY_SHARED uint32_t& scale(int row, int expert, int word) const {
    if (Team::kExtras && call_.tiled_scales) {
      // A tile is one word of 128 rows, in which rows that are 32 apart are neighbours.
      const int in_tile = (row - expert * call_.slab_rows) & (DispatchCall::kScaleTileRows - 1);
      return call_.out_scales[call_.out_scale_strides.offset(row - in_tile, expert) +
                              (word * DispatchCall::kScaleTileRows + (in_tile & 31) * 4 + (in_tile >> 5))];
    }
    return call_.out_scales[call_.out_scale_strides.offset(row, expert) + word * call_.out_scale_column_stride];
  }

  /// `store(i, load(i))` over a warp's lanes, with two loads in flight: a usual tail then takes one trip to memory.
  template <class Load, class Store>
  EXPERTWAY_SHARED void move_words(Range words, Load load, Store store) const {
    const int end = words.first + words.count;
    EXPERTWAY_NO_UNROLL
    for (int first = words.first + team_.lane(); first < end; first += 2 * Team::kLanes) {
      const int second = first + Team::kLanes;
      const uint32_t first_value = load(first);
      const uint32_t second_value = second < end ? load(second) : 0;
      store(first, first_value);
      if (second < end) store(second, second_value);
    }
  }

  EXPERTWAY_SHARED void stage_tail(int64_t token, std::byte* tail) const {
    const int scales = call_.scale_words;
    const int given = call_.casts() ? 0 : scales;
    move_words(
        {scales - given, given + call_.weight_words},
        [&](int word) {
          return *(word < scales ? call_.scales + token * call_.scale_row_stride + word * call_.scale_column_stride
                                 : call_.weights + token * call_.weight_words + (word - scales));
        },
        [&](int word, uint32_t value) { reinterpret_cast<uint32_t*>(tail)[word] = value; });
    each_lane(team_, call_.spare_scale_bytes, [&](int spare) { tail[4 * scales - 1 - spare] = {}; });
  }

  /// With enough loads in flight that a usual row's scales take one trip to memory. NVFP4 has twice as many as FP8.
  EXPERTWAY_SHARED void pull_scales(const uint32_t* tail, const Target* targets, int rows) const {
    constexpr int kInFlight = Team::kExtras ? 4 : 2;
    const int scales = call_.scale_words;
    EXPERTWAY_NO_UNROLL
    for (int word = team_.lane(); word < scales; word += kInFlight * Team::kLanes) {
      const auto exists = [&](int i) { return i == 0 || word + i * Team::kLanes < scales; };
      uint32_t values[kInFlight];  // NOLINT(*-avoid-c-arrays): std::array's members are host functions.
      for (int i = 0; i < kInFlight; ++i) values[i] = exists(i) ? tail[word + i * Team::kLanes] : 0;
      EXPERTWAY_NO_UNROLL
      for (int nth = 0; nth < rows; ++nth) {
        uint32_t* to = &scale(targets[nth].route.row, targets[nth].route.expert, word);
        for (int i = 0; i < kInFlight; ++i) {
          if (exists(i)) to[call_.out_scale_column_stride * i * Team::kLanes] = values[i];
        }
      }
    }
  }

  EXPERTWAY_SHARED void pull_tail(const uint32_t* tail, const Target* targets, int rows) const {
    const int scales = call_.scale_words;
    const bool weighted = call_.weight_words > 0;
    const auto weight = [&](int column) { return weighted && column < call_.topk.value ? tail[scales + column] : 0; };
    // Asked for now, so that it arrives with the scales.
    const int column = call_.compact() ? team_.lane() : targets[smaller(team_.lane(), rows - 1)].route.column;
    const uint32_t first_weight = weight(column);
    pull_scales(tail, targets, rows);
    if (call_.compact()) {
      each_lane(team_, call_.topk.value, [&](int index) {
        write_compact_column(targets, index, index < Team::kLanes ? first_weight : weight(index));
      });
    } else if (weighted) {
      each_lane(team_, rows, [&](int nth) {
        const Route route = targets[nth].route;
        call_.out_weights[route.row] = nth < Team::kLanes ? first_weight : weight(route.column);
      });
    }
  }

  EXPERTWAY_SHARED void write_compact_column(const Target* targets, int column, uint32_t weight) const {
    int expert = -1;
    EXPERTWAY_NO_UNROLL
    for (int nth = 0; nth < targets->route.count; ++nth) {
      expert = targets[nth].route.column == column ? targets[nth].route.expert : expert;
    }
    const int64_t index = int64_t{targets->route.row} * call_.topk.value + column;
    write_id(index, expert);
    if (call_.weight_words > 0) call_.out_weights[index] = expert >= 0 || call_.foreign_weights ? weight : 0;
  }

  EXPERTWAY_SHARED void count_traffic(int source, int bytes) const {
    if (team_.lane() == 0) channel_.count_traffic(source, kDispatchTraffic, bytes);
  }

  Team& team_;
  const Channel<Team>& channel_;
  const DispatchCall& call_;
};

}  // namespace expertway
