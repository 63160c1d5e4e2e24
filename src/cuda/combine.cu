#include "core/combine.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* combine_kernel(DType dtype, bool aligned) {
  return pick_kernel(dtype, aligned, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_channels<CombineCall, Element, kAligned>;
  });
}

}  // namespace expertway::cuda
