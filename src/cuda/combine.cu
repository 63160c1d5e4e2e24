#include "core/combine.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* combine_kernel(DType dtype, bool aligned) {
  return aligned ? kernel_for<CombineCall, true>(dtype) : kernel_for<CombineCall, false>(dtype);
}

}  // namespace expertway::cuda
