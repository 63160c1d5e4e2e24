// The kernel of a call across nodes. Its channels meet at barriers, so it has no warps that only carry flags.
#pragma once

#include "cross/crossing.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

template <class AnyCall, class Element, bool kAligned>
__global__ __launch_bounds__(kCrossingThreads, 1) void run_crossing(const __grid_constant__ Crossed<AnyCall> call) {
  __shared__ Signals signals;
  signals.reset();
  // Every acquire empties L1, so in the desk each of the many look-ups would be a trip to L2.
  __shared__ Directory directory;
  static_assert(sizeof(Directory) <= kCrossingThreads * sizeof(uint4) &&
                sizeof(Signals) + sizeof(Directory) <= kStaticSharedBytes);
  if (threadIdx.x < sizeof(Directory) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&directory)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&call.crossing.desk->directory)[threadIdx.x];
  }
  __syncthreads();
  await_earlier_kernel();
  CrossingTeam<Team<Element, kAligned, kWorkerWarps>> team(call.crossing, directory, signals);
  run(team, call);
}

template <class AnyCall>
const void* pick_crossing_kernel(KernelVariant variant) {
  return pick_kernel(variant, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_crossing<AnyCall, Element, kAligned>;
  });
}

}  // namespace expertway::cuda
