// Puts a decode kernel's jobs in the order of their experts, for a call that has signals.
#pragma once

#include "cuda/decode.cuh"

namespace expertway::cuda {

inline constexpr int kJobBuckets = kWarpLanes;

/// By the whole block: sorts up to `kDecodeRoutes` jobs by `bucket_of(job)`. Returns the number in each bucket.
template <class AnyTeam, class BucketOf>
__device__ __forceinline__ const int32_t* sort_jobs(const AnyTeam& team, Job* jobs, int count, BucketOf bucket_of) {
  constexpr int kPerThread = divide_up(kDecodeRoutes, kDecodeThreads);
  __shared__ int32_t sizes[kJobBuckets];
  if (team.thread() < kJobBuckets) sizes[team.thread()] = 0;
  team.sync(true);

  Job mine[kPerThread] = {};
  int buckets[kPerThread] = {};
  int places[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int index = team.thread() + (i * kDecodeThreads);
    if (index >= count) break;
    mine[i] = jobs[index];
    buckets[i] = bucket_of(mine[i]);
    places[i] = atomicAdd(&sizes[buckets[i]], 1);
  }
  team.sync(true);

  const int start = team.running_sum(sizes[team.lane()]) - sizes[team.lane()];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int place = __shfl_sync(kAllLanes, start, buckets[i]) + places[i];
    if (team.thread() + (i * kDecodeThreads) < count) jobs[place] = mine[i];
  }
  team.sync(true);
  return sizes;
}

}  // namespace expertway::cuda
