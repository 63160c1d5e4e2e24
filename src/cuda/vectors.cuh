// Sixteen bytes of a row: how a lane loads, converts and stores them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/team.hpp"
#include "cuda/ptx.cuh"

namespace expertway::cuda {

inline constexpr int kVectorBytes = 16;
inline constexpr int kWarpLanes = 32;
inline constexpr int kStep = kWarpLanes * kVectorBytes;  // The bytes of a vector from each lane.
inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpLanes); }

__device__ __noinline__ inline uint4 load_bytes(const std::byte* from, int bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) {
    if (i < bytes) words[i / 4] |= uint32_t{__ldcg(reinterpret_cast<const uint8_t*>(from) + i)} << (i % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <class Unit>
__device__ __forceinline__ void store_units(std::byte* to, uint4 value, int bytes) {
  Unit units[kVectorBytes / sizeof(Unit)];
  memcpy(units, &value, kVectorBytes);
#pragma unroll
  for (int i = 0; i < kVectorBytes / sizeof(Unit); ++i) {
    if (i * static_cast<int>(sizeof(Unit)) < bytes) reinterpret_cast<Unit*>(to)[i] = units[i];
  }
}

__device__ __noinline__ inline void store_bytes(std::byte* to, uint4 value, int bytes) {
  const auto misalignment = reinterpret_cast<uintptr_t>(to) | smaller(bytes, kVectorBytes);
  if (misalignment % 16 == 0) return store_units<uint4>(to, value, bytes);
  if (misalignment % 8 == 0) return store_units<uint2>(to, value, bytes);
  if (misalignment % 4 == 0) return store_units<uint32_t>(to, value, bytes);
  if (misalignment % 2 == 0) return store_units<uint16_t>(to, value, bytes);
  store_units<uint8_t>(to, value, bytes);
}

/// `bytes`, which is positive, is what is left of the row. Bytes past its end read as zero.
template <bool kAligned>
__device__ __forceinline__ uint4 load_vector(const std::byte* from, int bytes, Keep keep) {
  if constexpr (kAligned) return load_16(from, keep);
  if ((reinterpret_cast<uintptr_t>(from) | smaller(bytes, kVectorBytes)) % 4 != 0) return load_bytes(from, bytes);
  const auto word = [&](int i) { return 4 * i < bytes ? __ldcg(reinterpret_cast<const uint32_t*>(from) + i) : 0; };
  return {word(0), word(1), word(2), word(3)};
}

__device__ inline Keep keep_for(Copy kind) { return kind == Copy::kToSlot ? Keep::kNormally : Keep::kBriefly; }

template <bool kAligned>
__device__ __forceinline__ void store_vector(std::byte* to, uint4 value, int bytes, Keep keep) {
  if constexpr (kAligned) {
    store_16(to, value, keep);
  } else {
    store_bytes(to, value, bytes);
  }
}

/// A vector's elements in FP32.
template <class Element>
struct Floats {
  static constexpr int kCount = kVectorBytes / sizeof(Element);
  float values[kCount];

  __device__ __forceinline__ static Floats from(uint4 vector) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    Floats floats;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<Element, float>) {
        floats.values[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<Element, __half>) {
        const float2 pair = __half22float2(bits_as<__half2>(words[i]));
        floats.values[2 * i] = pair.x;
        floats.values[2 * i + 1] = pair.y;
      } else {
        floats.values[2 * i] = __uint_as_float(words[i] << 16U);
        floats.values[2 * i + 1] = __uint_as_float(words[i] & 0xFFFF0000U);
      }
    }
    return floats;
  }

  __device__ __forceinline__ void add(uint4 vector, float weight) { add(from(vector), weight); }

  __device__ __forceinline__ void add(const Floats& term, float weight) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = fmaf(term.values[i], weight, values[i]);
  }

  [[nodiscard]] __device__ __forceinline__ uint4 rounded() const {
    const auto word = [&](int i) {
      if constexpr (std::is_same_v<Element, float>) {
        return __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<Element, __half>) {
        return bits_as<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      } else {
        return bits_as<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

/// What a NaN does to a maximum. One that is ignored is still the result if there is nothing else.
enum class Nan : uint8_t { kIgnored, kSpreads };

template <Nan kNan>
__device__ __forceinline__ float greater(float a, float b) {
  return kNan == Nan::kSpreads ? max_or_nan(a, b) : fmaxf(a, b);
}

template <class Element, Nan kNan>
__device__ __forceinline__ float largest_magnitude(uint4 vector) {
  if constexpr (std::is_same_v<Element, float>) {
    const auto size = [](uint32_t word) { return fabsf(__uint_as_float(word)); };
    return greater<kNan>(greater<kNan>(size(vector.x), size(vector.y)), greater<kNan>(size(vector.z), size(vector.w)));
  } else {
    using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
    const auto size = [](uint32_t word) { return __habs2(bits_as<Pair>(word)); };
    const auto most = [](const Pair& a, const Pair& b) {
      return kNan == Nan::kSpreads ? __hmax2_nan(a, b) : __hmax2(a, b);
    };
    const Pair pair = most(most(size(vector.x), size(vector.y)), most(size(vector.z), size(vector.w)));
    return kNan == Nan::kSpreads ? __hmax_nan(pair.x, pair.y) : __hmax(pair.x, pair.y);
  }
}

}  // namespace expertway::cuda
