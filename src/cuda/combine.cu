#include "core/combine.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* combine_kernel(KernelVariant variant) {
  return pick_kernel(variant, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_channels<CombineCall, Element, kAligned>;
  });
}

}  // namespace expertway::cuda
