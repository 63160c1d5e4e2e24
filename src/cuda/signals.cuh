// Two warps of each block do nothing but carry progress flags, so that the warps that move rows never stall on a
// system-wide fence or on a poll of L2. They talk to those warps through shared memory.
#pragma once

#include "core/progress.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ptx.cuh"

namespace expertway::cuda {

inline constexpr int kAnnouncerWarp = kWorkerWarps;

struct Signals {
  enum Watch : uint64_t { kNotYet, kUntilAllSent, kToTheEnd };

  uint64_t reached[kWorkerWarps];  // Each worker's packed Progress.
  uint64_t slowest;                // What every rank has reached.
  uint64_t watch;
  uint64_t done;
  uint32_t faults;
  Fault first_fault;
  ProgressLine own_line;
  ProgressLine watched_line;

  /// A block-wide barrier must follow.
  __device__ __forceinline__ void reset() {
    if (threadIdx.x < kWorkerWarps) reached[threadIdx.x] = 0;
    if (threadIdx.x == 0) slowest = watch = done = faults = 0;
  }

  /// Posts what all the workers have reached, whenever that changes. Steps made during a fence share the next.
  template <class Team>
  __device__ __forceinline__ void run_announcer(const Team& team, const Call& call) {
    uint64_t posted = 0;
    for (bool last = false; !last;) {
      // Once this is set, the workers' last progress is readable. Partner: `Team::finish`.
      last = team.ballot(load_acquire_shared(&done) == 0) == 0;
      // Takes over the worker's accesses to slots, for `post` to publish. Partner: `Team::announce`.
      const Progress one = Progress::unpack(load_acquire_shared(&reached[team.lane() % kWorkerWarps]));
      const Progress all{team.least(one.sent), team.least(one.received)};
      if (all.pack() == posted) continue;
      __syncwarp();
      own_line.post(team, call, all);
      posted = all.pack();
    }
  }

  template <class Team>
  __device__ __forceinline__ void run_watcher(const Team& team, const Call& call) {
    const auto workers_are_done = [&] { return team.ballot(load_acquire_shared(&done) != 0) != 0; };
    // Makes `watched_line` readable. Partner: `Team::watch`.
    while (team.ballot(load_acquire_shared(&watch) == kNotYet) != 0) {
      if (workers_are_done()) return;
    }
    const ProgressLine line = watched_line;
    const bool to_the_end = watch == kToTheEnd;
    uint64_t seen = 0;
    while (!workers_are_done()) {
      const Progress progress = line.slowest(team, call);
      if (progress.pack() == seen) continue;
      seen = progress.pack();
      __syncwarp();
      // Hands what `slowest` acquired from the peers on to the workers. Partner: `Team::slowest`.
      if (team.lane() == 0) store_release_shared(&slowest, seen);
      if (progress.sent == Progress::kAll && !to_the_end) return;
    }
  }
};

}  // namespace expertway::cuda
