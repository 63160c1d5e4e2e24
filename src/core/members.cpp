#include "core/members.hpp"

#include <algorithm>
#include <array>

#include "core/collective.hpp"
#include "core/require.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

void require_agreement(const Group& group, const Config& config) {
  constexpr std::array kNames{"whether the device is a GPU",
                              "carry_on",
                              "size",
                              "window_bytes",
                              "first_call",
                              "experts",
                              "topk",
                              "hidden",
                              "sms",
                              "the mode (1 is relay, 2 is direct)",
                              "network_bytes",
                              "the timeout (in milliseconds) of an exchange that carries on"};
  const auto everyones =
      gather(group, std::array<int64_t, kNames.size()>{
                        config.device == kCpu ? 0 : 1, config.carry_on ? 1 : 0, config.size, config.window_bytes,
                        static_cast<int64_t>(config.first_call), config.experts, config.topk, config.hidden, config.sms,
                        static_cast<int64_t>(config.mode), config.network_bytes,
                        // A rank's pulses are spaced by its own timeout.
                        config.carry_on ? static_cast<int64_t>(config.timeout_seconds * 1e3) : 0});
  for (int rank = 1; rank < group.size; ++rank) {
    for (size_t field = 0; field < kNames.size(); ++field) {
      if (everyones[rank][field] == everyones[0][field]) continue;
      raise(ErrorCode::kMismatch, "ranks disagree about {}: rank 0 has {}, and rank {} has {}", kNames[field],
            everyones[0][field], rank, everyones[rank][field]);
    }
  }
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
  require_agreement(group, config);
  const std::vector<int> ranks = gather(group, config.rank.value_or(group.rank));
  for (int process = 0; process < group.size; ++process) {
    const auto first = std::ranges::find(ranks, ranks[process]) - ranks.begin();
    require(first == process, "processes {} and {} of the group are both rank {}; give a new one its own `rank`", first,
            process, ranks[process]);
  }
  return {ranks, find_nodes(group, config.device)};
}

}  // namespace expertway
