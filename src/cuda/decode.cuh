// What the two decode kernels share. They serve batches that fit the window whole, in a single round.
//
// Such a call's time is the instructions on its longest path, at about ten cycles each, and those that must be fetched.
// So these kernels drop the rounds, segments and signal warps of the streaming ones, and plan with warp intrinsics in
// fixed tables. They use the same lanes, headers, flags, slots, movers and routing records.
#pragma once

#include "core/segment.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

/// The last warp carries the flag, so that the others work on during its fence.
inline constexpr int kFlagWarp = kDecodeWarps - 1;
inline constexpr int kMovingWarps = kFlagWarp;

template <class Element, bool kAligned>
using DecodeTeam = Team<Element, kAligned, kDecodeWarps>;

template <class Tables>
__device__ __forceinline__ Tables& decode_tables() {
  extern __shared__ uint4 scratch_memory[];
  static_assert(sizeof(Opening) + sizeof(Tables) <= kDecodeScratchBytes);
  return *reinterpret_cast<Tables*>(reinterpret_cast<Opening*>(scratch_memory) + 1);
}

/// A first read of each line of a kernel's arguments stalls for a tenth of a microsecond. Warps take one each.
template <class AnyCall>
__device__ __forceinline__ void warm_arguments(const AnyCall& call) {
  constexpr int kLineWords = 16;
  const uint32_t word = smaller<uint32_t>(threadIdx.x / kWarpLanes * kLineWords, sizeof(AnyCall) / 4 - 1);
  // Any use that the compiler cannot remove will do.
  if (reinterpret_cast<const uint32_t*>(&call)[word] == 0x9E3779B9U) __nanosleep(0);
}

template <class AnyCall, template <class, bool> class Kernel, class Element, bool kAligned, bool kTimesWaits>
__global__ __launch_bounds__(kDecodeThreads, 1) void run_decode(const __grid_constant__ AnyCall call) {
  __shared__ Signals signals;
  if (threadIdx.x == 0) signals.faults = 0;
  using AnyTeam = DecodeTeam<Element, kAligned>;
  Kernel<AnyTeam, kTimesWaits>::reset();
  warm_arguments(call);
  __syncthreads();
  await_earlier_kernel();
  AnyTeam team(signals);
  Channel channel(team, call);
  Kernel<AnyTeam, kTimesWaits>{team, channel, call}.run();
}

template <class AnyCall, template <class, bool> class Kernel>
const void* pick_decode_kernel(KernelVariant variant) {
  return pick_kernel(variant, [&]<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return variant.times_waits ? run_decode<AnyCall, Kernel, Element, kAligned, true>
                               : run_decode<AnyCall, Kernel, Element, kAligned, false>;
  });
}

}  // namespace expertway::cuda
