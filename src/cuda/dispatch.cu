#include "core/dispatch.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* dispatch_kernel(DType dtype, bool aligned) {
  return aligned ? kernel_for<DispatchCall, true>(dtype) : kernel_for<DispatchCall, false>(dtype);
}

}  // namespace expertway::cuda
