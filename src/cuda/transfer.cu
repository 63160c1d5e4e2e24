#include "cuda/crossing.cuh"
#include "transfer/run.hpp"

namespace expertway::cuda {

static_assert(sizeof(Crossed<TransferCall>) <= 4096, "the most that every driver takes as a kernel's arguments");

/// A transfer has no extras.
template <class Element>
using Plain = std::conditional_t<std::is_same_v<Element, Extras>, float, Element>;

const void* transfer_kernel(KernelVariant variant) {
  return pick_kernel(variant, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_channels<TransferCall, Plain<Element>, kAligned>;
  });
}

const void* crossing_transfer_kernel(KernelVariant variant) {
  return pick_kernel(variant, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_crossing<TransferCall, Plain<Element>, kAligned>;
  });
}

}  // namespace expertway::cuda
