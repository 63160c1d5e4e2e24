// The launch that turns logical experts into slots, just before a dispatch that has an `expert_map`.
#pragma once

#include "core/calls.hpp"
#include "cross/crossing.hpp"

namespace expertway {

/// It waits for no peer, and takes no call number. It is a `Call` so that it can fail in its dispatch's name.
struct MapCall : Call {
  Crossing crossing;  // Without a desk, unless the dispatch's has one.
  int tokens = 0;
  Ids logical;
  Ids map;  // [logical experts, width]
  int width = 0;
  void* slots = nullptr;  // Receives the dispatch's ids, of the same type as `logical`.
};

}  // namespace expertway
