// Round trips through the public interface, checked against what the inputs alone imply.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "expertway/options.hpp"
#include "memory.hpp"
#include "numbers.hpp"

namespace expertway::test {

/// What combine takes home beside the rows.
enum class Extras : uint8_t { kNone, kValues, kAddedValues };

struct Scenario {
  std::string name;
  Layout layout = Layout::kGrouped;
  bool exact = true;
  bool split = false;  // Two calls are in flight at a time.
  int alignment = 1;
  Format format = kBFloat16;
  Sum sum = Sum::kByRank;
  Quantize quantize = Quantize::kNone;  // In dispatch.
  bool fp8_combine = false;
  bool late_weights = false;  // They are given to combine.
  Extras extras = Extras::kNone;
  int biases = 0;
  int max_tokens = 24;
  int hidden = 200;
  int sms = 2;
  int64_t window_bytes = 4 << 20;
  Mode mode = Mode::kAuto;
  bool carry_on = false;
  std::vector<int> seeds{0, 2};  // Each is for two routings: its own and the next.
};

std::vector<Scenario> scenarios();

/// Collective. Dispatches, combines and replays several batches with one exchange.
void run_round_trips(const Group& group, const Scenario& scenario, const Memory& memory = {});

/// Collective. Sends a third dispatch as soon as it has received the first, whose lane that one takes.
void run_overlapping_dispatches(const Group& group, Mode mode, bool carry_on);

}  // namespace expertway::test
