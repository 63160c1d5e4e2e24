// The mover of the kernels for the extras (`KernelVariant`). It branches on the rows' type for each piece, which
// spares an instantiation of each kernel for each type.
#pragma once

#include "cuda/mover.cuh"

namespace expertway::cuda {

/// In place of a kernel's `Element`.
struct Extras {};

template <bool kAligned, bool kDecode>
class ExtrasMover : public Mover<float, kAligned, kDecode> {
  using Base = Mover<float, kAligned, kDecode>;

 public:
  static constexpr bool kExtras = true;
  using Base::kPieces;

  __device__ __forceinline__ void cast(const DispatchCall& call, std::byte* slot, std::byte* scales,
                                       const std::byte* row, Range bytes) const {
    const auto cast_to = [&]<class Format>(const Format& format) {
      const Range elements{bytes.first * Format::kPerByte, bytes.count * Format::kPerByte};
      with_element(call.dtype, [&]<class Element>(Element) {
        cast_piece<Element, kAligned, kPieces.cast_elements>(format, slot, scales, row, elements);
      });
    };
    if (call.quantize == Quantize::kFp8) return cast_to(Fp8{call.scale_format});
    if (call.quantize == Quantize::kMxfp8) return cast_to(Mxfp8{});
    call.scale_format == ScaleFormat::kUe8m0 ? cast_to(Nvfp4Ue8m0{}) : cast_to(Nvfp4(call.global_scale()));
  }

  /// In an FP8 combine a rank sums its rows into a slot, a relay slots into a slot, and a home biases and slots.
  __device__ __forceinline__ void sum(const CombineCall& call, Copy kind, std::byte* to, Range bytes, const Term* terms,
                                      int count) const {
    const bool casts = call.fp8_slots && kind == Copy::kToSlot;
    int rows = count;
    if (call.fp8_slots) rows = casts ? (terms->in_window != 0 ? 0 : count) : call.biases;
    with_element(call.dtype, [&]<class Element>(Element) {
      PieceSum<Element, kAligned, kPieces.sum_bytes> sum(bytes);
      sum.template add_rows<Base::kRowsInFlight>(terms, rows);
      sum.template add_fp8_slots<kSlotsInFlight>(terms + rows, count - rows, call.scales_offset());
      casts ? sum.store_fp8(to, call.scales_offset()) : sum.store(kind, to);
    });
  }

 private:
  static constexpr int kSlotsInFlight = 4;

  template <class Work>
  __device__ __forceinline__ static void with_element(DType dtype, Work work) {
    if (dtype == DType::kBFloat16) return work(__nv_bfloat16{});
    if (dtype == DType::kFloat16) return work(__half{});
    work(float{});
  }
};

template <class Element, bool kAligned, bool kDecode>
using MoverFor = std::conditional_t<std::is_same_v<Element, Extras>, ExtrasMover<kAligned, kDecode>,
                                    Mover<Element, kAligned, kDecode>>;

}  // namespace expertway::cuda
