#include "core/dispatch.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* dispatch_kernel(KernelVariant variant) {
  return pick_kernel(variant, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_channels<DispatchCall, Element, kAligned>;
  });
}

}  // namespace expertway::cuda
