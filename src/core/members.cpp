#include "core/members.hpp"

#include <algorithm>

#include "core/collective.hpp"
#include "core/require.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

std::vector<Setting> settings_of(const Config& config) {
  // A rank's pulses are spaced by its own timeout.
  const int64_t timeout = config.carry_on ? static_cast<int64_t>(config.timeout_seconds * 1e3) : 0;
  return {{"whether the device is a GPU", config.device == kCpu ? 0 : 1},
          {"carry_on", config.carry_on ? 1 : 0},
          {"size", config.size},
          {"window_bytes", config.window_bytes},
          {"first_call", static_cast<int64_t>(config.first_call)},
          {"experts", config.experts},
          {"topk", config.topk},
          {"hidden", config.hidden},
          {"sms", config.sms},
          {"the mode (1 is relay, 2 is direct)", static_cast<int64_t>(config.mode)},
          {"network_bytes", config.network_bytes},
          {"the timeout (in milliseconds) of an exchange that carries on", timeout}};
}

}  // namespace

void settle_rank(const Group& group, Config& config) {
  require(config.carry_on || (config.size == 0 && !config.rank), "rank or size was given without carry_on");
  require(config.size == 0 || (config.size >= group.size && config.size <= kMaxRanks),
          "size is {}; expected from the group's {} ranks to {}", config.size, group.size, kMaxRanks);
  config.size = config.size != 0 ? config.size : group.size;
  const int rank = config.rank.value_or(group.rank);
  require(rank >= 0 && rank < config.size, "rank is {}; expected 0 to {}", rank, config.size - 1);
  config.rank = rank;
}

Members meet_members(const Group& group, const Config& config) {
  require_agreement(group, settings_of(config));
  const std::vector<int> ranks = gather(group, config.rank.value_or(group.rank));
  for (int process = 0; process < group.size; ++process) {
    const auto first = std::ranges::find(ranks, ranks[process]) - ranks.begin();
    require(first == process, "processes {} and {} of the group are both rank {}; give a new one its own `rank`", first,
            process, ranks[process]);
  }
  return {ranks, find_nodes(group, config.device)};
}

}  // namespace expertway
