// The mover of the kernels for the extra formats (`KernelVariant`). It branches on the rows' type for each piece, which
// spares an instantiation of each kernel for each type.
#pragma once

#include "cuda/mover.cuh"

namespace expertway::cuda {

/// In place of a kernel's `Element`.
struct ExtraFormats {};

template <bool kAligned, bool kDecode>
class FormatMover : public Mover<float, kAligned, kDecode> {
  using Base = Mover<float, kAligned, kDecode>;

 public:
  static constexpr bool kExtraFormats = true;
  using Base::kPieces;

  __device__ __forceinline__ void cast(const DispatchCall& call, std::byte* slot, std::byte* scales,
                                       const std::byte* row, Range bytes) const {
    const auto cast_to = [&]<class Format>(const Format& format) {
      const Range elements{bytes.first * Format::kPerByte, bytes.count * Format::kPerByte};
      with_element(call.dtype, [&]<class Element>(Element) {
        cast_piece<Element, kAligned, kPieces.cast_elements>(format, slot, scales, row, elements);
      });
    };
    call.quantize == Quantize::kNvfp4 ? cast_to(Nvfp4(call.global_scale)) : cast_to(Mxfp8{});
  }

 private:
  template <class Work>
  __device__ __forceinline__ static void with_element(DType dtype, Work work) {
    if (dtype == DType::kBFloat16) return work(__nv_bfloat16{});
    if (dtype == DType::kFloat16) return work(__half{});
    work(float{});
  }
};

template <class Element, bool kAligned, bool kDecode>
using MoverFor = std::conditional_t<std::is_same_v<Element, ExtraFormats>, FormatMover<kAligned, kDecode>,
                                    Mover<Element, kAligned, kDecode>>;

}  // namespace expertway::cuda
