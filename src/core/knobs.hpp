#pragma once
#include <cstdint>
namespace expertway {
// TUNING
enum Knob { kDepthKnob, kLeadKnob, kDispatchRound, kCombineRound, kAhead, kDiscard, kPdl, kAcquire, kInputPolicy, kSlotStorePolicy, kSlotLoadPolicy, kOutputPolicy, kParts, kTrace, kDispatchAhead, kSpare, kKnobs };
struct Knobs { int64_t v[kKnobs]; };
extern Knobs knobs;
}
