#include "core/dispatch.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* dispatch_kernel(DType dtype, bool aligned) {
  return pick_kernel(dtype, aligned, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_channels<DispatchCall, Element, kAligned>;
  });
}

}  // namespace expertway::cuda
