// The running totals behind `Exchange::statistics`. Kernels only add to them, and never wait for the result.
#pragma once

#include "core/atomics.hpp"
#include "core/calls.hpp"
#include "core/formats.hpp"
#include "core/team.hpp"

namespace expertway {

/// In the device's memory, so that graph replays count. They are beside the window, whose lanes they would shorten.
struct Meters {
  struct Bytes {
    uint64_t dispatch;
    uint64_t combine;
  };
  struct Waits {
    uint64_t dispatch_ns;
    uint64_t combine_ns;
    uint64_t link_ns;
  };

  // NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.
  uint64_t expert_tokens[kMaxExperts];
  Waits waits[kMaxRanks];
  Bytes bytes[kMaxChannels][kMaxRanks];  // Channels would otherwise queue for the same few words.
  // NOLINTEND(*-avoid-c-arrays)
};

/// Times a wait from inside its loop. After the loop, a warp's lanes would all see the time of the slowest.
class Stopwatch {
 public:
  /// With a null `total` it does nothing.
  EXPERTWAY_SHARED explicit Stopwatch(uint64_t* total) : total_(total) {}

  /// Passes on the answer of one poll. A wait that is over at once never reads the clock.
  template <class Team>
  EXPERTWAY_SHARED bool poll(const Team& team, bool ready) {
    if (ready || total_ == nullptr) return ready;
    last_ = team.now_ns();
    if (first_ == 0) first_ = last_;
    return false;
  }

  EXPERTWAY_SHARED void stop() const {
    if (last_ > first_) fetch_add(total_, last_ - first_);
  }

 private:
  uint64_t* total_;
  int64_t first_ = 0;
  int64_t last_ = 0;
};

/// The total of the waits for `peer` to begin this kind of call. The call must have meters.
EXPERTWAY_SHARED uint64_t* arrival_meter(const Call& call, int peer) {
  Meters::Waits& waits = call.meters->waits[peer];
  return call.fields[kKind] == static_cast<uint32_t>(CallKind::kCombine) ? &waits.combine_ns : &waits.dispatch_ns;
}

/// Once per dispatch and local expert.
EXPERTWAY_SHARED void meter_expert(const DispatchCall& call, int expert, int tokens) {
  if (call.meters != nullptr) [[unlikely]]
    fetch_add(&call.meters->expert_tokens[call.first_expert + expert], tokens);
}

/// A failed batch's choices can hold anything.
EXPERTWAY_SHARED bool has_owner(const Call& call, const Choice& choice) {
  return static_cast<uint32_t>(choice.owner) < static_cast<uint32_t>(call.ranks.value);
}

// Once per call and choice, on the home.

EXPERTWAY_SHARED void meter_choice(const DispatchCall& call, int channel, const Choice& choice) {
  if (call.meters == nullptr) [[likely]]
    return;
  if (!has_owner(call, choice) || choice.order.nth > 0) return;
  fetch_add(&call.meters->bytes[channel][choice.owner].dispatch,
            call.row_bytes + 4 * (call.scale_words + call.weight_words));
}

EXPERTWAY_SHARED void meter_choice(const CombineCall& call, int channel, const Choice& choice) {
  if (!has_owner(call, choice) || (choice.order.nth > 0 && !call.at_home())) return;
  const int values = call.channels_in({0, call.row_bytes}).count;
  fetch_add(&call.meters->bytes[channel][choice.owner].combine,
            call.fp8_slots ? values + divide_up(values, Fp8::kGroup) : call.row_bytes);
}

/// For a call whose choices were recorded earlier. This thread is number `thread` of the `threads` that take part.
template <class AnyCall>
EXPERTWAY_SHARED void meter_slice(const AnyCall& call, int channel, int thread, int threads) {
  if (call.meters == nullptr) [[likely]]
    return;
  const Range slice = call.geometry.slice(call.tokens, channel);
  const int end = (slice.first + slice.count) * call.topk.value;
  EXPERTWAY_NO_UNROLL
  for (int index = slice.first * call.topk.value + thread; index < end; index += threads) {
    meter_choice(call, channel, Choice(call.routing.choices[index]));
  }
}

/// The same by a team that is about to open its channel, from the last thread down: the first warp does the opening.
template <class Team, class AnyCall>
EXPERTWAY_SHARED void meter_slice(const Team& team, const AnyCall& call) {
  if (call.runs(kSend)) meter_slice(call, team.channel(), team.threads() - 1 - team.thread(), team.threads());
  team.sync_lanes();
}

}  // namespace expertway
