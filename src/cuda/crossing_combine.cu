#include "cross/combine.hpp"
#include "cuda/crossing.cuh"

namespace expertway::cuda {

const void* crossing_combine_kernel(KernelVariant variant) { return pick_crossing_kernel<CombineCall>(variant); }

}  // namespace expertway::cuda
