// One warp's work on a piece of a row. Each routine issues all its loads before it uses one, because a warp's speed is
// the bytes that it has in flight.
#pragma once

#include "core/calls.hpp"
#include "cuda/casts.cuh"
#include "cuda/kernels.hpp"
#include "cuda/piece_sum.cuh"

namespace expertway::cuda {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): offsets are under kMaxRowBytes, and
// 64-bit arithmetic is slow on the GPU.

/// `Element` is the type that is summed or cast. The decode kernels have more warps, with fewer registers each.
template <class Element, bool kAligned, bool kDecode>
class Mover {
 public:
  static constexpr PieceSizes kPieces = kDecode ? kDecodePieces : kStreamingPieces;
  static constexpr bool kTailWithRow = kPieces.tail_with_row;
  static constexpr bool kExtras = false;

  __device__ static int lane() { return lane_index(); }

  /// `meanwhile` runs while the loads are in flight.
  template <class Target, class Meanwhile>
  __device__ __forceinline__ void copy(Copy kind, const std::byte* from, Range bytes, int targets, Target target,
                                       Meanwhile meanwhile) const {
    constexpr int kVectors = kPieces.copy_bytes / kStep;
    const int offset = bytes.first + lane() * kVectorBytes;
    const int left = bytes.count - lane() * kVectorBytes;
    // Other ranks read the same slot.
    const Keep keep = kind == Copy::kToSlot ? Keep::kBriefly : Keep::kNormally;
    uint4 vectors[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (i * kStep < left) vectors[i] = load_vector<kAligned>(from + offset + i * kStep, left - i * kStep, keep);
    }
    meanwhile();
#pragma unroll 1
    for (int nth = 0; nth < targets; ++nth) {
      std::byte* to = target(nth) + offset;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * kStep < left) store_vector<kAligned>(to + i * kStep, vectors[i], left - i * kStep, keep_for(kind));
      }
    }
  }

  __device__ __forceinline__ void cast(const DispatchCall& call, std::byte* slot, std::byte* scales,
                                       const std::byte* row, Range bytes) const {
    cast_piece<Element, kAligned, kPieces.cast_elements>(Fp8{call.scale_format}, slot, scales, row, bytes);
  }

  __device__ __forceinline__ void sum(const CombineCall& call, Copy kind, std::byte* to, Range bytes, const Term* terms,
                                      int count) const {
    sum_plain(call.dtype, kind, to, bytes, terms, count);
  }

  __device__ __forceinline__ void sum_plain(DType /*dtype*/, Copy kind, std::byte* to, Range bytes, const Term* terms,
                                            int count) const {
    PieceSum<Element, kAligned, kPieces.sum_bytes> sum(bytes);
    sum.template add_rows<kRowsInFlight>(terms, count);
    sum.store(kind, to);
  }

  __device__ __forceinline__ void fill(std::byte* to, Range bytes, uint8_t value) const {
    const uint32_t word = value * 0x01010101U;
#pragma unroll 1
    for (int offset = lane() * kVectorBytes; offset < bytes.count; offset += kStep) {
      store_vector<kAligned>(to + bytes.first + offset, {word, word, word, word}, bytes.count - offset,
                             keep_for(Copy::kToOutput));
    }
  }

  /// A barrier orders every kind of store here.
  __device__ static void finish_stores() {}

  /// Slots that have been summed need never reach memory. Their rows are padded to whole lines.
  __device__ __forceinline__ void forget(const Term* terms, int count, Range bytes) const {
    if constexpr (kDecode) return;
    __syncwarp();
    const int offset = lane() * kLineBytes;
#pragma unroll 1
    for (int nth = 0; nth < count; ++nth) {
      if (terms[nth].in_window && offset < bytes.count) discard_line(terms[nth].row + bytes.first + offset);
    }
  }

 protected:
  static constexpr int kRowsInFlight = kDecode ? 4 : 3;
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
