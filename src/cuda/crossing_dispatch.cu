#include "cross/dispatch.hpp"
#include "cuda/crossing.cuh"

namespace expertway::cuda {

const void* crossing_dispatch_kernel(DType dtype, bool aligned) {
  return pick_crossing_kernel<DispatchCall>(dtype, aligned);
}

const void* crossing_barrier_kernel() { return reinterpret_cast<const void*>(run_crossing<Call, float, true>); }

}  // namespace expertway::cuda
