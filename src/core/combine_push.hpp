// The experts' side of a combine: it sums its rows for a token, and writes that one row into the home's window.
#pragma once

#include "core/segment.hpp"

namespace expertway {

/// A token's slots on its home. A slot holds a row, then its tail: a value per column, then the row's weight.
struct ReturnSlots {
  const CombineCall& call;
  bool whole;

  /// A slot per rank if there are few, and otherwise per column: the last that names the rank.
  [[nodiscard]] EXPERTWAY_SHARED int index(int rank, int column) const {
    return !call.at_home() && call.ranks.value <= call.topk.value ? rank : column;
  }
  [[nodiscard]] EXPERTWAY_SHARED int64_t offset(int channel, int token, int slot) const {
    return call.geometry.slots_offset(channel, token, whole) + int64_t{slot} * call.geometry.slot_bytes;
  }
  [[nodiscard]] EXPERTWAY_SHARED float* tail(const std::byte* slot) const {
    return reinterpret_cast<float*>(const_cast<std::byte*>(slot) + call.tail_offset);  // NOLINT(*-const-cast)
  }
};

template <class Team>
class Push {
 public:
  EXPERTWAY_SHARED Push(Team& team, Channel<Team>& channel, const CombineCall& call, const Share& share, bool whole)
      : team_(team), channel_(channel), call_(call), share_(share), slots_{call, whole}, segment_(team, call) {}

  /// The home's part when the weights come late: it posts each to the rank that applies it.
  EXPERTWAY_SHARED void mail_weights(int number) const {
    const int topk = call_.topk.value;
    const Range tokens = call_.geometry.slice(call_.tokens, share_.slice)
                             .part(number << call_.geometry.segment_log2, call_.geometry.segment());
    each_beside(team_, tokens.count * topk, [&](int index) {
      const int owner = call_.routing.choices[tokens.first * topk + index].owner;
      const float weight = call_.weights[tokens.first * topk + index];
      const int token = call_.topk.divide(index);
      const int mail = segment_.mail(team_.channel(), number, token * call_.ranks.value + call_.rank);
      if (owner >= 0) channel_.post(owner, mail + index - token * topk, bits_as<uint32_t>(weight));
    });
  }

  EXPERTWAY_SHARED bool send(int round, Dealer& dealer) {
    const int number = segment_.begun_by(round);
    if (number > 0 && !leave_segment(number)) return false;
    if (number >= 0 && !load_segment(number)) return false;
    team_.mark(2);
    prefetch(round + call_.knobs.v[kAhead]);

    const Range bytes = share_.bytes(call_.row_bytes);
    const int rows = segment_.round_tokens(share_, round).count * smaller(call_.ranks.value, call_.topk.value);
    const Pieces pieces{bytes, Team::sum_piece_log2(int64_t{bytes.count} * rows)};
    const int items = pieces.count() + ((call_.has_values && share_.has_tail()) || call_.returns_weights() ? 1 : 0);
    segment_.each_arrival(share_, round, [&](int token, int home, int first_route) {
      dealer.deal(items, [&](int piece) {
        if (piece == pieces.count()) {
          push_tail(token, home, first_route);
        } else {
          push_rows(token, home, first_route, pieces[piece]);
        }
      });
    });
    return true;
  }

 private:
  [[nodiscard]] EXPERTWAY_SHARED const std::byte* row_of(Route route) const {
    return call_.y + call_.y_strides.offset(route.row, route.expert);
  }

  [[nodiscard]] EXPERTWAY_SHARED std::byte* slot_for(int token, int home, Route last) const {
    return channel_.slots(home) + slots_.offset(team_.channel(), token, slots_.index(call_.rank, last.column));
  }

  EXPERTWAY_SHARED bool leave_segment(int number) {
    // Waits for the warps that still use the last segment's routes.
    if (!channel_.sync()) return false;
    if (!call_.mails_weights() || number + 1 >= call_.geometry.segments(share_.length)) return true;
    // A rank that has sent a round of a segment has emptied that segment's mailbox.
    if (!channel_.await_sent(call_.geometry.first_round(number - 1) + 1)) return false;
    mail_weights(number + 1);
    return true;
  }

  EXPERTWAY_SHARED bool load_segment(int number) {
    const int prefetched_pairs = (call_.knobs.v[kAhead] << call_.geometry.chunk_log2) * call_.ranks.value;
    segment_.each_entry(share_, number, [&](int index, const SegmentEntry& entry) {
      const bool pushes = entry.exists && !(call_.own_rows_in_place && entry.source == call_.rank);
      const Route route = pushes ? call_.routing.routes[entry.record] : Route{};
      segment_.routes()[index] = route;
      if (route.count == 0) return;
      // The rows are on their way while the weights are.
      if (entry.pair < prefetched_pairs) prefetch(route, entry.nth);
      float weight = 1;
      if (call_.mails_weights()) {
        const int mail = segment_.mail(team_.channel(), number, entry.pair) + route.column;
        weight = bits_as<float>(static_cast<uint32_t>(channel_.take(mail, entry.source, Phase::kWeights)));
      } else if (call_.weighting == Weights::kWithDispatch) {
        weight = call_.weights[route.row];
      }
      team_.scratch(call_.route_weights)[index] = weight;
    });
    if (!channel_.sync()) return false;
    if (call_.mails_weights()) segment_.recycle_mail(channel_, share_, number);
    return true;
  }

  EXPERTWAY_SHARED void prefetch(Route route, int nth) const {
    const Range bytes = share_.bytes(call_.row_bytes);
    if (nth < (call_.compact() ? 1 : route.count) && route.count > 0) team_.prefetch(row_of(route) + bytes.first, bytes.count);
  }

  EXPERTWAY_SHARED void prefetch(int round) const {
    const int ahead = call_.knobs.v[kAhead];
    const int shift = call_.geometry.segment_log2 - call_.geometry.chunk_log2;
    if (ahead == 0 || (round >> shift) != ((round - ahead) >> shift)) return;
    const Range tokens = segment_.round_tokens(share_, round);
    const int per_token = call_.ranks.value * call_.topk.value;
    const Route* routes = segment_.routes() + (tokens.first & (call_.geometry.segment() - 1)) * per_token;
    each_beside(team_, tokens.count * per_token,
                [&](int index) { prefetch(routes[index], index - call_.topk.divide(index) * call_.topk.value); });
  }

  EXPERTWAY_SHARED void push_rows(int token, int home, int first_route, Range bytes) const {
    const Route* routes = segment_.routes() + first_route;
    const float* weights = team_.scratch(call_.route_weights) + first_route;
    const int count = routes->count;
    const int sums = call_.at_home() ? count : 1;
    const int terms = call_.at_home() || call_.compact() ? 1 : count;
    EXPERTWAY_NO_UNROLL
    for (int first = 0; first < sums; ++first) {
      std::byte* slot = slot_for(token, home, routes[call_.at_home() ? first : count - 1]);
      team_.sum(Copy::kToSlot, slot, call_.dtype, bytes, terms, [&](int nth) {
        return Term{row_of(routes[first + nth]), call_.at_home() ? 1.0F : weights[nth], false};
      });
      if (team_.lane() == 0) channel_.count_traffic(home, kCombineTraffic, bytes.count);
    }
  }

  EXPERTWAY_SHARED void push_tail(int token, int home, int first_route) const {
    const Route* routes = segment_.routes() + first_route;
    const int topk = call_.topk.value;
    const int count = routes->count;
    const bool values = call_.has_values && share_.has_tail();
    each_lane(team_, call_.compact() ? topk : count, [&](int nth) {
      float* tail = slots_.tail(slot_for(token, home, routes[call_.at_home() ? nth : count - 1]));
      if (call_.compact()) {
        tail[nth] = call_.values[int64_t{routes->row} * topk + nth];
      } else if (values) {
        tail[routes[nth].column] = call_.values[routes[nth].row];
      }
      if (call_.returns_weights()) tail[topk] = team_.scratch(call_.route_weights)[first_route + nth];
      channel_.count_traffic(home, kCombineTraffic, (values ? 4 : 0) + (call_.returns_weights() ? 4 : 0));
    });
  }

  Team& team_;
  Channel<Team>& channel_;
  const CombineCall& call_;
  const Share& share_;
  ReturnSlots slots_;
  Segment<Team> segment_;
};

}  // namespace expertway
