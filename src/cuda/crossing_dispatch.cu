#include "cross/dispatch.hpp"
#include "cuda/crossing.cuh"

namespace expertway::cuda {

const void* crossing_dispatch_kernel(KernelVariant variant) { return pick_crossing_kernel<DispatchCall>(variant); }

const void* crossing_barrier_kernel() { return reinterpret_cast<const void*>(run_crossing<Call, float, true>); }

}  // namespace expertway::cuda
