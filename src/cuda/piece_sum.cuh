// One warp's FP32 sum of a piece of several rows. Lane l holds vector l of every 32.
#pragma once

#include "core/jobs.hpp"
#include "cuda/casts.cuh"

namespace expertway::cuda {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): offsets are under kMaxRowBytes, and
// 64-bit arithmetic is slow on the GPU.

/// The piece is up to `kBytes` of a row of `Element`. `kRows` are in flight at a time: more would not leave registers
/// for the sums.
template <class Element, bool kAligned, int kBytes>
class PieceSum {
 public:
  __device__ __forceinline__ explicit PieceSum(Range bytes)
      : bytes_(bytes), end_(bytes.first + bytes.count), first_(bytes.first + lane_index() * kVectorBytes) {
    // Lanes past the end load the last vector again, which is cheaper than a condition on every load.
#pragma unroll
    for (int i = 0; i < kVectors; ++i) offsets_[i] = smaller(first_ + i * kStep, (end_ - 1) & -kVectorBytes);
  }

  template <int kRows>
  __device__ __forceinline__ void add_rows(const Term* terms, int count) {
    const auto load = [&](const Term& term, uint4(&vectors)[kVectors]) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i] = load_vector<kAligned>(term.row + offsets_[i], end_ - offsets_[i], Keep::kBriefly);
      }
    };
    const auto add = [&](const Term& term, const uint4(&vectors)[kVectors]) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) sums_[i].add(vectors[i], term.weight);
    };
    add_terms<uint4[kVectors], kRows>(terms, count, load, add);
  }

  /// Slots are padded, and `store_fp8` fills whole vectors, so the last one can be read as any other.
  template <int kRows>
  __device__ __forceinline__ void add_fp8_slots(const Term* terms, int count, int scales_offset) {
    struct Loaded {
      E4m3s<Element> values[kVectors];
      uint32_t exponent;  // Lane l has that of the piece's group l.
    };
    const uint32_t scale = scales_offset + smaller(group_at(bytes_.first) + lane_index(), group_at(end_ - 1));
    const auto load = [&](const Term& term, Loaded& slot) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        slot.values[i] = __ldcs(reinterpret_cast<const E4m3s<Element>*>(term.row + offsets_[i] / kSize));
      }
      slot.exponent = __ldcg(reinterpret_cast<const uint8_t*>(term.row + scale));
    };
    const auto add = [&](const Term& term, const Loaded& slot) {
      const float factor = power_of_two<float>(slot.exponent) * term.weight;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int group = group_at(lane_index() * kVectorBytes + i * kStep);
        sums_[i].add(from_e4m3<Element>(slot.values[i]), __shfl_sync(kAllLanes, factor, group));
      }
    };
    add_terms<Loaded, kRows>(terms, count, load, add);
  }

  __device__ __forceinline__ void store(Copy kind, std::byte* to) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int offset = first_ + i * kStep;
      if (offset < end_) store_vector<kAligned>(to + offset, sums_[i].rounded(), end_ - offset, keep_for(kind));
    }
  }

  /// Lanes past the end hold the last vector's sums again, which leaves the last group's largest as it is.
  __device__ __forceinline__ void store_fp8(std::byte* slot, int scales_offset) const {
    float amax[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (const float value : sums_[i].values) amax[i] = fmaxf(amax[i], fabsf(value));
    }
    const Range elements{static_cast<int>(bytes_.first / kSize), static_cast<int>(bytes_.count / kSize)};
    store_cast<Element>(Fp8{kSlotScales}, slot, slot + scales_offset, elements, amax, [&](int i) { return sums_[i]; });
  }

 private:
  static constexpr int kVectors = kBytes / kStep;
  static constexpr uint32_t kSize = sizeof(Element);

  __device__ __forceinline__ static int group_at(uint32_t byte) {
    return static_cast<int>(byte / (kSize * Fp8::kGroup));
  }

  template <class Loaded, int kRows, class Load, class Add>
  __device__ __forceinline__ static void add_terms(const Term* terms, int count, Load load, Add add) {
    // Cleared, or the compiler would carry what a skipped load leaves in these registers from call to call.
    Loaded rows[kRows] = {};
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
  }

  Range bytes_;
  int end_;
  int first_;
  uint32_t offsets_[kVectors];
  Floats<Element> sums_[kVectors] = {};
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
