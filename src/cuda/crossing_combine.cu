#include "cross/combine.hpp"
#include "cuda/crossing.cuh"

namespace expertway::cuda {

const void* crossing_combine_kernel(DType dtype, bool aligned) {
  return pick_crossing_kernel<CombineCall>(dtype, aligned);
}

}  // namespace expertway::cuda
