// One warp's work on a piece of a row. Each routine issues all its loads before it uses one, because a warp's speed is
// the bytes that it has in flight.
#pragma once

#include "core/calls.hpp"
#include "core/team.hpp"
#include "cuda/casts.cuh"
#include "cuda/kernels.hpp"

namespace expertway::cuda {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): offsets are under kMaxRowBytes, and
// 64-bit arithmetic is slow on the GPU.

/// `Element` is the type that is summed or cast. The decode kernels have more warps, with fewer registers each.
template <class Element, bool kAligned, bool kDecode>
class Mover {
 public:
  static constexpr PieceSizes kPieces = kDecode ? kDecodePieces : kStreamingPieces;
  static constexpr bool kTailWithRow = kPieces.tail_with_row;
  static constexpr bool kExtraFormats = false;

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

  __device__ __forceinline__ void sum(Copy kind, std::byte* to, DType /*dtype*/, Range bytes, const Term* terms,
                                      int count) const {
    sum_vectors<kPieces.sum_bytes / kStep, kRowsInFlight>(kind, to, bytes, terms, count);
  }

  __device__ __forceinline__ void fill(std::byte* to, Range bytes, uint8_t value) const {
    const uint32_t word = value * 0x01010101U;
#pragma unroll 1
    for (int offset = lane() * kVectorBytes; offset < bytes.count; offset += kStep) {
      store_vector<kAligned>(to + bytes.first + offset, {word, word, word, word}, bytes.count - offset,
                             keep_for(Copy::kToOutput));
    }
  }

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

 private:
  static constexpr int kRowsInFlight = kDecode ? 4 : 3;
  static constexpr int kStep = kWarpLanes * kVectorBytes;

  __device__ static Keep keep_for(Copy kind) { return kind == Copy::kToSlot ? Keep::kNormally : Keep::kBriefly; }

  /// `kRows` are in flight at a time: more would not leave registers for the sums.
  template <int kVectors, int kRows>
  __device__ __forceinline__ void sum_vectors(Copy kind, std::byte* to, Range bytes, const Term* terms,
                                              int count) const {
    const int end = bytes.first + bytes.count;
    const int first = bytes.first + lane() * kVectorBytes;
    // Lanes past the end load the last vector again, which is cheaper than a condition on every load.
    uint32_t offsets[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) offsets[i] = smaller(first + i * kStep, (end - 1) & -kVectorBytes);
    const auto load = [&](const Term& term, uint4(&vectors)[kVectors]) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i] = load_vector<kAligned>(term.row + offsets[i], end - offsets[i], Keep::kBriefly);
      }
    };
    Floats<Element> sums[kVectors] = {};
    const auto add = [&](const Term& term, const uint4(&vectors)[kVectors]) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) sums[i].add(vectors[i], term.weight);
    };

    // Cleared, or the compiler would carry what a skipped load leaves in these registers from call to call.
    uint4 rows[kRows][kVectors] = {};
#pragma unroll 1
    for (int left = count; left > 0; left -= kRows, terms += kRows) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row < left) load(terms[row], rows[row]);
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= left) break;
        add(terms[row], rows[row]);
      }
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int offset = first + i * kStep;
      if (offset < end) store_vector<kAligned>(to + offset, sums[i].rounded(), end - offset, keep_for(kind));
    }
  }
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
