// One warp's cast of a piece of a row to a format of core/formats.hpp. Lane l holds vector l of every 32.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "core/formats.hpp"
#include "core/indexing.hpp"
#include "cuda/vectors.cuh"

namespace expertway::cuda {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): offsets are under kMaxRowBytes, and
// 64-bit arithmetic is slow on the GPU.

/// A vector's elements, at a byte each.
template <class Element>
using E4m3s = std::conditional_t<Floats<Element>::kCount == 8, uint2, uint32_t>;

template <class Element>
__device__ __forceinline__ E4m3s<Element> to_e4m3(const Floats<Element>& floats, float factor) {
  constexpr int kCount = Floats<Element>::kCount;
  struct alignas(kCount) {
    __nv_fp8x2_storage_t pairs[kCount / 2];
  } packed;
#pragma unroll
  for (int pair = 0; pair < kCount / 2; ++pair) {
    const float2 scaled{floats.values[2 * pair] * factor, floats.values[2 * pair + 1] * factor};
    packed.pairs[pair] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
  }
  return bits_as<E4m3s<Element>>(packed);
}

template <class Element>
__device__ __forceinline__ Floats<Element> from_e4m3(E4m3s<Element> codes) {
  constexpr int kCount = Floats<Element>::kCount;
  __nv_fp8x2_storage_t pairs[kCount / 2];
  memcpy(pairs, &codes, kCount);
  Floats<Element> floats;
#pragma unroll
  for (int pair = 0; pair < kCount / 2; ++pair) {
    const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[pair], __NV_E4M3));
    floats.values[2 * pair] = both.x;
    floats.values[2 * pair + 1] = both.y;
  }
  return floats;
}

/// Without the instruction for it, which only some GPUs from Blackwell on have.
template <class Element>
__device__ __forceinline__ auto to_e2m1(const Floats<Element>& floats, float factor) {
  constexpr int kCount = Floats<Element>::kCount;
  uint32_t magnitudes = 0;
  uint32_t signs = 0;
#pragma unroll
  for (int i = kCount - 1; i >= 0; --i) {
    // Unlike `*`, this is never fused with the addition that follows.
    magnitudes = magnitudes * 16 + e2m1_magnitude<int32_t>(__fmul_rn(fabsf(floats.values[i]), factor));
    signs = __funnelshift_l(__float_as_uint(floats.values[i]), signs, 4);
  }
  using Packed = std::conditional_t<kCount == 8, uint32_t, uint16_t>;
  return static_cast<Packed>(factor > 0 ? magnitudes | (signs & 0x88888888U) : 0);
}

template <class Format>
inline constexpr Nan kNanIn = FourBit<Format> ? Nan::kSpreads : Nan::kIgnored;

/// `floats(i)` is this lane's vector i, and `amax[i]` its largest magnitude. `to` is a slot, so it is aligned and
/// padded.
template <class Element, class Format, int kVectors, class FloatsAt>
__device__ __forceinline__ void store_cast(const Format& format, std::byte* to, std::byte* scales, Range elements,
                                           float (&amax)[kVectors], FloatsAt floats) {
  constexpr int kPerLane = Floats<Element>::kCount;
  constexpr int kPerStep = kPerLane * kWarpLanes;
  constexpr int kGroupLanes = Format::kGroup / kPerLane;
  const int first = elements.first + lane_index() * kPerLane;
  const int left = elements.count - lane_index() * kPerLane;
  // A stage at a time over all the vectors, so that their shuffles overlap.
#pragma unroll
  for (int distance = kGroupLanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& mine : amax) mine = greater<kNanIn<Format>>(mine, __shfl_xor_sync(kAllLanes, mine, distance));
  }
  // A group's lanes work out the scales of a vector each, so a warp seldom divides.
  const int turn = lane_index() % kGroupLanes;
#pragma unroll
  for (int base = 0; base < kVectors; base += kGroupLanes) {
    constexpr int kTurns = smaller(kVectors, kGroupLanes);
    static_assert(kVectors % kTurns == 0);
    float my_amax = amax[base];
#pragma unroll
    for (int i = 1; i < kTurns; ++i) my_amax = turn == i ? amax[base + i] : my_amax;
    const auto scale = format.scale_of(greater<kNanIn<Format>>(my_amax, 0));
    const int group_start = (lane_index() - turn) * kPerLane + (base + turn) * kPerStep;
    if (turn < kTurns && group_start < elements.count) {
      format.store(scale, scales, (elements.first + group_start) / Format::kGroup);
    }
#pragma unroll
    for (int i = base; i < base + kTurns; ++i) {
      const float factor = __shfl_sync(kAllLanes, scale.factor, i - base, kGroupLanes);
      if constexpr (FourBit<Format>) {
        auto packed = to_e2m1(floats(i), factor);
        if (i * kPerStep < left) *reinterpret_cast<decltype(packed)*>(to + first / 2 + i * kPerStep / 2) = packed;
      } else {
        auto packed = to_e4m3(floats(i), factor);
        if (i * kPerStep < left) *reinterpret_cast<decltype(packed)*>(to + first + i * kPerStep) = packed;
      }
    }
  }
}

/// Of up to `kElements`.
template <class Element, bool kAligned, int kElements, class Format>
__device__ __forceinline__ void cast_piece(const Format& format, std::byte* to, std::byte* scales,
                                           const std::byte* from, Range elements) {
  constexpr int kPerLane = Floats<Element>::kCount;
  constexpr int kPerStep = kPerLane * kWarpLanes;
  constexpr int kVectors = kElements / kPerStep;
  constexpr int kSize = sizeof(Element);
  const int first = elements.first + lane_index() * kPerLane;
  const int left = elements.count - lane_index() * kPerLane;
  uint4 vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    vectors[i] = i * kPerStep < left ? load_vector<kAligned>(from + (first + i * kPerStep) * kSize,
                                                             (left - i * kPerStep) * kSize, Keep::kBriefly)
                                     : uint4{};
  }
  float amax[kVectors] = {};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) amax[i] = largest_magnitude<Element, kNanIn<Format>>(vectors[i]);
  store_cast<Element>(format, to, scales, elements, amax, [&](int i) { return Floats<Element>::from(vectors[i]); });
}

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
