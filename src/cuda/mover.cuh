// One warp's work on a piece of a row. Each routine issues all its loads before it uses one, because a warp's speed is
// the bytes that it has in flight.
#pragma once

#include <cuda_fp8.h>

#include "core/fp8_scale.hpp"
#include "core/indexing.hpp"
#include "core/knobs.hpp"
#include "core/records.hpp"
#include "core/team.hpp"
#include "core/window.hpp"
#include "cuda/vectors.cuh"

namespace expertway::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

/// `Element` is the type that is summed or cast.
template <class Element, bool kAligned>
class Mover {
 public:
  static constexpr int kCopyLog2 = 12;
  static constexpr int kCastLog2 = 10;
  const Knobs& knobs;

  /// Long pieces keep more bytes in flight, but a short round needs short ones to give every warp a share.
  __device__ static int sum_piece_log2(int64_t round_bytes) {
    return round_bytes <= (16 << 10) ? 10 : (round_bytes <= (32 << 10) ? 11 : 12);
  }

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }

  template <class Target>
  __device__ __forceinline__ void copy(Copy kind, const std::byte* from, Range bytes, int targets, Target target) const {
    constexpr int kVectors = (1 << kCopyLog2) / kStep;
    const int offset = bytes.first + lane() * kVectorBytes;
    const int left = bytes.count - lane() * kVectorBytes;
    const CachePolicy policy = CachePolicy::of(kind == Copy::kToSlot ? knobs.v[kInputPolicy] : knobs.v[kSlotLoadPolicy]);
    uint4 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (i * kStep < left) vectors[i] = load_vector<kAligned>(from + offset + i * kStep, left - i * kStep, policy);
    }
#pragma unroll 1
    for (int nth = 0; nth < targets; ++nth) {
      std::byte* to = target(nth) + offset;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * kStep < left) store_vector<kAligned>(to + i * kStep, vectors[i], left - i * kStep, store_policy(kind));
      }
    }
  }

  /// `to` is a slot, so it is aligned and padded.
  __device__ __forceinline__ void cast(std::byte* to, std::byte* scales, const std::byte* from, DType /*dtype*/,
                                       Range elements, ScaleFormat format) const {
    constexpr int kPerLane = Floats<Element>::kCount;
    constexpr int kPerStep = kPerLane * kWarpLanes;
    constexpr int kVectors = (1 << kCastLog2) / kPerStep;
    constexpr int kGroupLanes = kScaleGroup / kPerLane;
    constexpr int kSize = sizeof(Element);
    const int first = elements.first + lane() * kPerLane;
    const int left = elements.count - lane() * kPerLane;
    uint4 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = i * kPerStep < left ? load_vector<kAligned>(from + (first + i * kPerStep) * kSize,
                                                               (left - i * kPerStep) * kSize, CachePolicy::of(knobs.v[kInputPolicy]))
                                       : uint4{};
    }
    // A stage at a time over all the vectors, so that their shuffles overlap.
    float amax[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto floats = Floats<Element>::from(vectors[i]);
#pragma unroll
      for (const float value : floats.values) amax[i] = fmaxf(amax[i], fabsf(value));
    }
#pragma unroll
    for (int distance = kGroupLanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& mine : amax) mine = fmaxf(mine, __shfl_xor_sync(kAllLanes, mine, distance));
    }
    // Lane i of a group works out vector i's scale, so a warp divides once.
    const int turn = lane() % kGroupLanes;
    float my_amax = amax[0];
#pragma unroll
    for (int i = 1; i < kVectors; ++i) my_amax = turn == i ? amax[i] : my_amax;
    const Fp8Scale scale = Fp8Scale::of(my_amax, format);
    const int group_start = (lane() - turn) * kPerLane + turn * kPerStep;
    if (turn < kVectors && group_start < elements.count) {
      scale.store(scales, (elements.first + group_start) / kScaleGroup, format);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float factor = __shfl_sync(kAllLanes, scale.factor, i, kGroupLanes);
      const auto floats = Floats<Element>::from(vectors[i]);
      struct alignas(kPerLane) {
        __nv_fp8x2_storage_t pairs[kPerLane / 2];
      } packed;
#pragma unroll
      for (int pair = 0; pair < kPerLane / 2; ++pair) {
        const float2 scaled{floats.values[2 * pair] * factor, floats.values[2 * pair + 1] * factor};
        packed.pairs[pair] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
      }
      using Packed = std::conditional_t<kPerLane == 8, uint2, uint32_t>;
      if (i * kPerStep < left) *reinterpret_cast<Packed*>(to + first + i * kPerStep) = bits_as<Packed>(packed);
    }
  }

  /// Sixteen vectors per lane are in flight: many of each row if there are few rows, and few if there are many.
  template <class Terms>
  __device__ __forceinline__ void sum(Copy kind, std::byte* to, DType /*dtype*/, Range bytes, int count,
                                      Terms term) const {
    if (kAligned && count <= 2 && bytes.count > 4 * kStep) return sum_few<8>(kind, to, bytes, count, term);
    if (kAligned && count <= 4 && bytes.count > 2 * kStep) return sum_few<4>(kind, to, bytes, count, term);
    sum_many(kind, to, bytes, count, term);
  }

  __device__ __forceinline__ void fill(std::byte* to, Range bytes, uint8_t value) const {
    const uint32_t word = value * 0x01010101U;
#pragma unroll 1
    for (int offset = lane() * kVectorBytes; offset < bytes.count; offset += kStep) {
      store_vector<kAligned>(to + bytes.first + offset, {word, word, word, word}, bytes.count - offset,
                             store_policy(Copy::kToOutput));
    }
  }

  /// Slots that have been summed need never reach memory. Their rows are padded to whole lines.
  __device__ __forceinline__ void forget(const Term* terms, int count, Range bytes) const {
    if (!knobs.v[kDiscard]) return;
    __syncwarp();
    const int offset = lane() * kLineBytes;
#pragma unroll 1
    for (int nth = 0; nth < count; ++nth) {
      if (terms[nth].in_window && offset < bytes.count) discard_line(terms[nth].row + bytes.first + offset);
    }
  }

  // These two are by one thread.
  __device__ __forceinline__ void prefetch(const std::byte* row, int bytes) const {
    if (kAligned && bytes > 0) prefetch_to_l2(row, bytes, CachePolicy::of(knobs.v[kInputPolicy]));
  }
  __device__ __forceinline__ void prefetch_line(const std::byte* line) const { prefetch_line_to_l1(line); }

 private:
  static constexpr int kStep = kWarpLanes * kVectorBytes;
  static constexpr int kInFlight = kAligned ? 16 : 8;

  __device__ __forceinline__ CachePolicy store_policy(Copy kind) const {
    return CachePolicy::of(kind == Copy::kToSlot ? knobs.v[kSlotStorePolicy] : knobs.v[kOutputPolicy]);
  }

  template <int kVectors>
  struct Loaded {
    static constexpr int kRows = kInFlight / kVectors;
    uint4 vectors[kRows][kVectors];
    float weights[kRows];

    template <class Terms>
    __device__ __forceinline__ void load(Terms term, Range rows, int offset, int left, CachePolicy policy) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows.count) break;
        const Term next = term(rows.first + row);
        weights[row] = next.weight;
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          if (i * kStep < left) {
            vectors[row][i] = load_vector<kAligned>(next.row + offset + i * kStep, left - i * kStep, policy);
          }
        }
      }
    }

    /// Adds vectors `first` and `first + 1` of each row.
    __device__ __forceinline__ void add_to(Floats<Element> (&sums)[2], int first, int rows) const {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows) break;
        sums[0].add(vectors[row][first], weights[row]);
        sums[1].add(vectors[row][first + 1], weights[row]);
      }
    }
  };

  __device__ __forceinline__ void store_pair(Copy kind, std::byte* to, const Floats<Element> (&sums)[2],
                                             int left) const {
    if (left > 0) store_vector<kAligned>(to, sums[0].rounded(), left, store_policy(kind));
    if (left > kStep) store_vector<kAligned>(to + kStep, sums[1].rounded(), left - kStep, store_policy(kind));
  }

  /// All the rows fit in one batch of loads, so no sum has to stay in registers while they arrive.
  template <int kVectors, class Terms>
  __device__ __forceinline__ void sum_few(Copy kind, std::byte* to, Range bytes, int count, Terms term) const {
#pragma unroll 1
    for (int done = 0; done < bytes.count; done += kVectors * kStep) {
      const int offset = bytes.first + done + lane() * kVectorBytes;
      const int left = bytes.count - done - lane() * kVectorBytes;
      Loaded<kVectors> loaded;
      loaded.load(term, {0, count}, offset, left, CachePolicy::of(knobs.v[kInputPolicy]));
#pragma unroll
      for (int i = 0; i < kVectors; i += 2) {
        Floats<Element> sums[2] = {};
        loaded.add_to(sums, i, count);
        store_pair(kind, to + offset + i * kStep, sums, left - i * kStep);
      }
    }
  }

  template <class Terms>
  __device__ __forceinline__ void sum_many(Copy kind, std::byte* to, Range bytes, int count, Terms term) const {
#pragma unroll 1
    for (int done = 0; done < bytes.count; done += 2 * kStep) {
      const int offset = bytes.first + done + lane() * kVectorBytes;
      const int left = bytes.count - done - lane() * kVectorBytes;
      Floats<Element> sums[2] = {};
#pragma unroll 1
      for (int first = 0; first < count; first += Loaded<2>::kRows) {
        Loaded<2> loaded;
        loaded.load(term, {first, count - first}, offset, left, CachePolicy::of(knobs.v[kInputPolicy]));
        loaded.add_to(sums, 0, count - first);
      }
      store_pair(kind, to + offset, sums, left);
    }
  }
};

}  // namespace expertway::cuda
