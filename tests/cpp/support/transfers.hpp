// Checked calls of a pipeline, tables, collectives and replicas, for any device and any nodes.
#pragma once

#include "expertway/options.hpp"
#include "memory.hpp"

namespace expertway::test {

/// On every rank. No barrier lies between the calls, so a rank that runs ahead meets the protocol's safeguards alone.
void run_transfers(const Group& group, const Memory& memory = {});

}  // namespace expertway::test
