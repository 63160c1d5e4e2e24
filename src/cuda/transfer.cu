#include "cuda/crossing.cuh"
#include "transfer/run.hpp"

namespace expertway::cuda {
namespace {

/// The same bytes, as the argument of that task's kernels.
template <Task kTask>
struct TaskCall : TransferCall {};

template <class Team, Task kTask>
__device__ __forceinline__ void run(Team& team, const TaskCall<kTask>& call) {
  run_task<kTask>(team, call);
}

template <Task kTask, class Element, bool kAligned>
const void* kernel_of(bool crossing) {
  static_assert(sizeof(Crossed<TaskCall<kTask>>) == sizeof(Crossed<TransferCall>) &&
                sizeof(TaskCall<kTask>) == sizeof(TransferCall));
  static_assert(sizeof(Crossed<TransferCall>) <= 4096, "the most that every driver takes as a kernel's arguments");
  return crossing ? reinterpret_cast<const void*>(run_crossing<TaskCall<kTask>, Element, kAligned>)
                  : reinterpret_cast<const void*>(run_channels<TaskCall<kTask>, Element, kAligned>);
}

template <Task kTask>
const void* pick_task_kernel(KernelVariant variant, bool crossing) {
  return pick_kernel(variant, [&]<class Element, bool kAligned>(Variant<Element, kAligned>) {
    constexpr bool kSums = (kTask == Task::kCollective || kTask == Task::kReplicas) && !std::is_same_v<Element, Extras>;
    constexpr bool kUsesMover = kTask != Task::kMeet && kTask != Task::kLookUp;
    return kernel_of < kTask, std::conditional_t<kSums, Element, float>, kAligned || !kUsesMover > (crossing);
  });
}

}  // namespace

const void* transfer_kernel(Task task, KernelVariant variant, bool crossing) {
  return with_task(task, [&](auto chosen) { return pick_task_kernel<decltype(chosen)::value>(variant, crossing); });
}

}  // namespace expertway::cuda
