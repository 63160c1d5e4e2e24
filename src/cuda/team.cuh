// A thread block as a Team (core/team.hpp), and the kernel that runs a call on one block per channel.
#pragma once

#include <type_traits>

#include "cuda/mover.cuh"
#include "cuda/signals.cuh"

namespace expertway::cuda {

template <class Element, bool kAligned>
class Team : public Mover<Element, kAligned> {
 public:
  static constexpr int kWarps = kWorkerWarps;
  static constexpr int kLanes = kWarpLanes;
  using Mover<Element, kAligned>::lane;

  __device__ Team(Signals& signals, const Knobs& knobs) : Mover<Element, kAligned>{knobs}, signals_(signals) {}

  __device__ static int channel() { return static_cast<int>(blockIdx.x); }
  __device__ static int warp() { return static_cast<int>(threadIdx.x / kLanes); }

  template <class T>
  __device__ static T* scratch(Scratch<T> array) {
    extern __shared__ uint4 scratch_memory[];
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(scratch_memory) + array.offset);
  }

  __device__ static bool sync(bool ok) { return barrier_and<kWarps * kLanes>(ok); }
  __device__ static void add(int32_t* counter) { atomicAdd(counter, 1); }

  __device__ static uint32_t ballot(bool value) { return __ballot_sync(kAllLanes, value); }
  __device__ static int least(int value) { return __reduce_min_sync(kAllLanes, value); }
  __device__ static int most(int value) { return __reduce_max_sync(kAllLanes, value); }
  template <class T>
  __device__ static T last(T value) {
    return __shfl_sync(kAllLanes, value, kLanes - 1);
  }
  template <class T>
  __device__ static T running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const T below = __shfl_up_sync(kAllLanes, value, distance);
      if (lane() >= distance) value += below;
    }
    return value;
  }

  __device__ void connect(ProgressLine line) const { signals_.own_line = line; }

  __device__ void announce(Progress progress) const {
    __syncwarp();
    // Publishes this warp's accesses to slots. Partner: `Signals::run_announcer`.
    if (lane() == 0) store_release_shared(&signals_.reached[warp()], progress.pack());
  }

  __device__ void watch(ProgressLine line, bool to_the_end) const {
    signals_.watched_line = line;
    // Publishes the line. Partner: `Signals::run_watcher`.
    store_release_shared(&signals_.watch, to_the_end ? Signals::kToTheEnd : Signals::kUntilAllSent);
  }

  [[nodiscard]] __device__ Progress slowest() const {
    // Makes the slots up to that progress usable. Partner: `Signals::run_watcher`.
    return Progress::unpack(load_acquire_shared(&signals_.slowest));
  }

  /// After the workers' last barrier.
  __device__ void finish() const {
    // Publishes every worker's last progress. Partner: `Signals::run_announcer`.
    if (threadIdx.x == 0) store_release_shared(&signals_.done, 1);
  }

  __device__ static bool pause(uint32_t spins) { return spins % 1024 == 0; }
  __device__ static int64_t now_ns() { return global_timer_ns(); }

  /// Not sooner: the next kernel's blocks could take the SMs that a peer on this GPU needs in order to answer.
  __device__ void no_more_waits() const { if (this->knobs.v[kPdl] == 1) allow_next_kernel(); }

  __device__ void mark(int point) const {
#ifdef EXPERTWAY_TRACE
    if (this->knobs.v[kTrace] && threadIdx.x == 0) {
      auto* at = reinterpret_cast<int64_t*>(this->knobs.v[kTrace]) + (trace_row * 132 + blockIdx.x) * 16;
      at[point] = clock64();
      if (point == 0) at[14] = global_timer_ns();
      if (point == 9) at[15] = global_timer_ns();
    }
#endif
  }
  int trace_row = 0;

 private:
  Signals& signals_;
};

template <class AnyCall, class Element, bool kAligned>
__global__ __launch_bounds__(kBlockThreads, 1) void run_channels(const __grid_constant__ AnyCall call) {
  __shared__ Signals signals;
  signals.reset();
  __syncthreads();
  await_earlier_kernel();
  Team<Element, kAligned> team(signals, call.knobs);
  team.trace_row = std::is_same_v<AnyCall, CombineCall> ? 1 : 0;
  if (team.warp() < kWorkerWarps) {
    run(team, call);
    team.finish();
  } else if constexpr (std::is_base_of_v<RoutedCall, AnyCall>) {
    team.warp() == kAnnouncerWarp ? signals.run_announcer(team, call) : signals.run_watcher(team, call);
  }
}

/// The instance for a call's row type and alignment. Rows of other types are only ever copied.
template <class AnyCall, bool kAligned>
const void* kernel_for(DType dtype) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const void*>(run_channels<AnyCall, float, kAligned>);
  if (dtype == DType::kFloat16) return reinterpret_cast<const void*>(run_channels<AnyCall, __half, kAligned>);
  return reinterpret_cast<const void*>(run_channels<AnyCall, __nv_bfloat16, kAligned>);
}

}  // namespace expertway::cuda
