// Passes file descriptors between the ranks of one host.
#pragma once

#include <vector>

#include "expertway/options.hpp"
#include "memory/system.hpp"

namespace expertway {

/// Collective. Gives every rank the descriptors that were offered, in rank order; `mine` may be empty.
/// The ranks must belong to one user.
std::vector<Descriptor> gather_descriptors(const Group& group, Descriptor mine);

}  // namespace expertway
