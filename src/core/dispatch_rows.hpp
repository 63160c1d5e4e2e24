// What a round of dispatch moves. A slot holds a row, then its tail: scales, then the token's weights.
#pragma once

#include "core/fp8_scale.hpp"
#include "core/segment.hpp"

namespace expertway {

template <class Team>
class DispatchRows {
 public:
  EXPERTWAY_SHARED DispatchRows(Team& team, const Channel<Team>& channel, const DispatchCall& call)
      : team_(team), channel_(channel), call_(call), dealer_(team.warp(), Team::kWarps) {}

  EXPERTWAY_SHARED void prefetch(int round) const {
    const Range tokens = own_tokens(round);
    if (!call_.knobs.v[kDispatchAhead]) return;
    each_beside(team_, tokens.count, [&](int index) {
      team_.prefetch(call_.x + (tokens.first + index) * call_.x_stride, call_.x_row_bytes);
    });
  }

  /// The home copies or casts a round of its tokens into its own window.
  EXPERTWAY_SHARED void stage(int round) {
    const Range tokens = own_tokens(round);
    const Pieces pieces{{0, call_.row_bytes}, call_.cast ? Team::kCastLog2 : Team::kCopyLog2};
    const bool whole = call_.geometry.holds(call_.tokens);
    // The cast writes its own scales, except for the spare bytes of a packed word.
    const bool has_tail = call_.weight_words > 0 || (call_.cast ? spare_scale_bytes() > 0 : call_.scale_words > 0);
    EXPERTWAY_NO_UNROLL
    for (int index = 0; index < tokens.count; ++index) {
      dealer_.deal(pieces.count() + (has_tail ? 1 : 0), [&](int piece) {
        const int64_t token = tokens.first + index;
        const std::byte* row = call_.x + token * call_.x_stride;
        std::byte* slot = channel_.slots(call_.rank) +
                          call_.geometry.slots_offset(team_.channel(), (round << call_.geometry.chunk_log2) + index, whole);
        if (piece == pieces.count()) {
          stage_tail(token, slot + call_.tail_offset);
        } else if (call_.cast) {
          team_.cast(slot, slot + call_.tail_offset, row, call_.dtype, pieces[piece], call_.scale_format);
        } else {
          team_.copy(Copy::kToSlot, row, pieces[piece], 1, [&](int) { return slot; });
        }
      });
    }
  }

  /// The experts' rank reads each token that it needs once, and writes it to every row that wants it.
  EXPERTWAY_SHARED void pull(const Share& share, int round) {
    const Segment segment(team_, call_);
    const Pieces pieces{share.bytes(call_.row_bytes), Team::kCopyLog2};
    const bool has_tail = share.has_tail() && (call_.scale_words + call_.weight_words > 0 || call_.compact());
    segment.each_arrival(share, round, [&](int token, int source, int first_route) {
      dealer_.deal(pieces.count() + (has_tail ? 1 : 0), [&](int piece) {
        const Route* routes = segment.routes() + first_route;
        const int rows = call_.compact() ? 1 : routes->count;
        const std::byte* slot =
            channel_.slots(source) +
            call_.geometry.slots_offset(share.slice, token, call_.geometry.holds(segment.tokens_of(source)));
        if (piece == pieces.count()) {
          pull_tail(reinterpret_cast<const uint32_t*>(slot + call_.tail_offset), routes, rows);
          count_traffic(source, 4 * (call_.scale_words + call_.weight_words));
        } else {
          team_.copy(call_.large ? Copy::kToLargeOutput : Copy::kToOutput, slot, pieces[piece], rows, [&](int nth) {
            return call_.out + call_.out_strides.offset(routes[nth].row, routes[nth].expert);
          });
          count_traffic(source, pieces[piece].count);
        }
      });
    });
  }

  /// By one warp.
  EXPERTWAY_SHARED void zero_row(int row, int expert) const {
    team_.fill(call_.out + call_.out_strides.offset(row, expert), {0, call_.row_bytes}, 0);
    each_lane(team_, call_.scale_words, [&](int word) { scale(row, expert, word) = 0; });
    const int weights = call_.compact() ? call_.weight_words : smaller(call_.weight_words, 1);
    each_lane(team_, weights, [&](int column) { call_.out_weights[int64_t{row} * weights + column] = 0; });
  }

  EXPERTWAY_SHARED void write_id(int64_t index, int id) const {
    if (call_.ids.wide) {
      static_cast<int64_t*>(call_.out_ids)[index] = id;
    } else {
      static_cast<int32_t*>(call_.out_ids)[index] = id;
    }
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED Range own_tokens(int round) const {
    const Geometry& geometry = call_.geometry;
    return geometry.slice(call_.tokens, team_.channel()).part(round << geometry.chunk_log2, geometry.chunk());
  }

  [[nodiscard]] EXPERTWAY_SHARED int spare_scale_bytes() const {
    if (call_.scale_format != ScaleFormat::kUe8m0) return 0;
    return 4 * call_.scale_words - divide_up(call_.row_bytes, kScaleGroup);
  }

  [[nodiscard]] EXPERTWAY_SHARED uint32_t& scale(int row, int expert, int word) const {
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
    const int given = call_.cast ? 0 : scales;
    move_words(
        {scales - given, given + call_.weight_words},
        [&](int word) {
          return *(word < scales ? call_.scales + token * call_.scale_row_stride + word * call_.scale_column_stride
                                 : call_.weights + token * call_.weight_words + (word - scales));
        },
        [&](int word, uint32_t value) { reinterpret_cast<uint32_t*>(tail)[word] = value; });
    if (call_.cast) each_lane(team_, spare_scale_bytes(), [&](int spare) { tail[4 * scales - 1 - spare] = {}; });
  }

  EXPERTWAY_SHARED void pull_tail(const uint32_t* tail, const Route* routes, int rows) const {
    const int scales = call_.scale_words;
    const int sent = scales + call_.weight_words;
    move_words(
        {0, call_.compact() ? scales + call_.topk.value : sent}, [&](int word) { return word < sent ? tail[word] : 0; },
        [&](int word, uint32_t value) {
          if (word >= scales && call_.compact()) return write_compact_column(routes, word - scales, value);
          EXPERTWAY_NO_UNROLL
          for (int nth = 0; nth < rows; ++nth) {
            const Route route = routes[nth];
            if (word < scales) {
              scale(route.row, route.expert, word) = value;
            } else if (route.column == word - scales) {
              call_.out_weights[route.row] = value;
            }
          }
        });
  }

  EXPERTWAY_SHARED void write_compact_column(const Route* routes, int column, uint32_t weight) const {
    int expert = -1;
    EXPERTWAY_NO_UNROLL
    for (int nth = 0; nth < routes->count; ++nth) expert = routes[nth].column == column ? routes[nth].expert : expert;
    const int64_t index = int64_t{routes->row} * call_.topk.value + column;
    write_id(index, expert);
    if (call_.weight_words > 0) call_.out_weights[index] = expert >= 0 || call_.foreign_weights ? weight : 0;
  }

  EXPERTWAY_SHARED void count_traffic(int source, int bytes) const {
    if (team_.lane() == 0) channel_.count_traffic(source, kDispatchTraffic, bytes);
  }

  Team& team_;
  const Channel<Team>& channel_;
  const DispatchCall& call_;
  Dealer dealer_;
};

}  // namespace expertway
