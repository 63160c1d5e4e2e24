// Which of an exchange's ranks the processes of a group are. Only an exchange that carries on can have others.
#pragma once

#include <vector>

#include "expertway/options.hpp"

namespace expertway {

/// Each has an entry per process of the group.
struct Members {
  std::vector<int> ranks;
  std::vector<int> nodes;
};

/// Fills in `rank` and `size`, and checks them and the group.
void settle_rank(const Group& group, Config& config);

/// Collective, and throws on all unless the processes agree about `config` and are different ranks.
Members meet_members(const Group& group, const Config& config);

}  // namespace expertway
