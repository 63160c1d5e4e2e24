// A thread block as a Team (core/team.hpp), and the kernel that runs a call on one block per channel.
#pragma once

#include <type_traits>

#include "cuda/extras_mover.cuh"
#include "cuda/signals.cuh"

namespace expertway::cuda {

template <class Element, bool kAligned, int kTeamWarps>
class Team : public MoverFor<Element, kAligned, kTeamWarps == kDecodeWarps> {
 public:
  static constexpr int kWarps = kTeamWarps;
  static constexpr int kLanes = kWarpLanes;
  static constexpr bool kCrosses = false;
  using MoverFor<Element, kAligned, kTeamWarps == kDecodeWarps>::lane;

  __device__ explicit Team(Signals& signals) : signals_(signals) {}

  __device__ static int channel() { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] __device__ int warp() const { return warp_ - first_warp_; }
  [[nodiscard]] __device__ int warps() const { return warps_; }

  [[nodiscard]] __device__ int thread() const { return static_cast<int>(threadIdx.x) - first_warp_ * kLanes; }
  [[nodiscard]] __device__ int threads() const { return warps_ * kLanes; }

  /// Returns this thread's crew: 0, 1 or 2.
  __device__ int split(int first_warps, int second_warps) {
    const int crew = warp_ < first_warps ? 0 : (warp_ < first_warps + second_warps ? 1 : 2);
    first_warp_ = crew == 0 ? 0 : (crew == 1 ? first_warps : first_warps + second_warps);
    warps_ = crew == 0 ? first_warps : (crew == 1 ? second_warps : kWarps - first_warp_);
    barrier_ = kTeamBarrier + 1 + crew;
    return crew;
  }

  __device__ void join() {
    first_warp_ = 0;
    warps_ = kWarps;
    barrier_ = kTeamBarrier;
  }

  template <class T>
  __device__ static T* scratch(Scratch<T> array) {
    extern __shared__ uint4 scratch_memory[];
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(scratch_memory) + array.offset);
  }

  __device__ bool sync(bool ok) const { return barrier_and(barrier_, threads(), ok); }
  __device__ static void sync_lanes() { __syncwarp(); }
  __device__ static int add(int32_t* counter) { return atomicAdd(counter, 1); }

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
    if (lane() == 0) store_release_shared(&signals_.reached[warp_], progress.pack());
  }

  __device__ void watch(ProgressLine line, bool to_the_end) const {
    signals_.watched_line = line;
    // Publishes the line. Partner: `Signals::run_watcher`.
    store_release_shared(&signals_.watch, to_the_end ? Signals::kToTheEnd : Signals::kUntilAllSent);
  }

  [[nodiscard]] __device__ ProgressLine watched_line() const { return signals_.watched_line; }

  [[nodiscard]] __device__ Progress slowest() const {
    // Makes the slots up to that progress usable. Partner: `Signals::run_watcher`.
    return Progress::unpack(load_acquire_shared(&signals_.slowest));
  }

  /// After the workers' last barrier.
  __device__ void finish() const {
    // Publishes every worker's last progress. Partner: `Signals::run_announcer`.
    if (threadIdx.x == 0) store_release_shared(&signals_.done, 1);
  }

  __device__ void note(const Fault& fault) const {
    if (atomicExch(&signals_.faults, 1) == 0) signals_.first_fault = fault;
  }
  [[nodiscard]] __device__ bool has_fault() const { return *static_cast<volatile uint32_t*>(&signals_.faults) != 0; }
  /// After a barrier, and only if there is one.
  [[nodiscard]] __device__ Fault fault() const { return signals_.first_fault; }

  __device__ static bool pause(uint32_t spins) { return spins % 1024 == 0; }
  __device__ static int64_t now_ns() { return global_timer_ns(); }

  /// Not sooner: the next kernel's blocks could take the SMs that a peer on this GPU needs in order to answer.
  __device__ static void no_more_waits() { allow_next_kernel(); }

 private:
  static constexpr int kTeamBarrier = 1;  // Barrier 0 is the whole block's.

  Signals& signals_;
  // Through a shuffle, which tells the compiler that it is uniform: branches on it then cost less.
  int warp_ = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kLanes), 0);
  int first_warp_ = 0;
  int warps_ = kWarps;
  int barrier_ = kTeamBarrier;
};

template <class AnyCall, class Element, bool kAligned>
__global__ __launch_bounds__(kBlockThreads, 1) void run_channels(const __grid_constant__ AnyCall call) {
  __shared__ Signals signals;
  signals.reset();
  __syncthreads();
  await_earlier_kernel();
  Team<Element, kAligned, kWorkerWarps> team(signals);
  if (team.warp() < kWorkerWarps) {
    run(team, call);
    team.finish();
  } else if constexpr (std::is_base_of_v<RoutedCall, AnyCall>) {
    team.warp() == kAnnouncerWarp ? signals.run_announcer(team, call) : signals.run_watcher(team, call);
  }
}

template <class Element, bool kAligned>
struct Variant {};

/// `instance(Variant)` for a call's row type and alignment. Rows of other types are only ever copied.
template <class Instance>
const void* pick_kernel(KernelVariant wanted, Instance instance) {
  const auto pick = [&]<class Element>(Variant<Element, true> variant) {
    return reinterpret_cast<const void*>(wanted.aligned ? instance(variant) : instance(Variant<Element, false>{}));
  };
  if (wanted.extras) return pick(Variant<Extras, true>{});
  if (wanted.dtype == DType::kFloat32) return pick(Variant<float, true>{});
  if (wanted.dtype == DType::kFloat16) return pick(Variant<__half, true>{});
  return pick(Variant<__nv_bfloat16, true>{});
}

}  // namespace expertway::cuda
