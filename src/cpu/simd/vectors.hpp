// The compiler's vector types, and the few operations that they cannot express well.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/portable.hpp"

// Each build has a namespace of its own, so that the linker cannot give one build another's function.
namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET {

#ifdef __AVX512F__
inline constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
inline constexpr size_t kLanes = 8;
#else
inline constexpr size_t kLanes = 4;
#endif

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Shorts [[gnu::vector_size(2 * kLanes)]] = uint16_t;
using Bytes [[gnu::vector_size(kLanes)]] = uint8_t;

// `to_shorts` and `to_bytes` take values that fit.
#ifdef __AVX512F__
// The masked forms avoid a false warning about GCC 12's own headers.
inline constexpr __mmask16 kAll = 0xFFFF;
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Shorts to_shorts(Ints v) { return bits_as<Shorts>(_mm512_maskz_cvtepi32_epi16(kAll, bits_as<__m512i>(v))); }
inline Bytes to_bytes(Ints v) { return bits_as<Bytes>(_mm512_maskz_cvtepi32_epi8(kAll, bits_as<__m512i>(v))); }
inline Floats from_halves(Shorts v) { return _mm512_maskz_cvtph_ps(kAll, bits_as<__m256i>(v)); }
inline Shorts to_halves(Floats v) { return bits_as<Shorts>(_mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Shorts to_shorts(Ints v) {
  const auto both = bits_as<__m256i>(v);
  return bits_as<Shorts>(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
inline Bytes to_bytes(Ints v) {
  const auto shorts = bits_as<__m128i>(to_shorts(v));
  return bits_as<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
}
inline Floats from_halves(Shorts v) { return _mm256_cvtph_ps(bits_as<__m128i>(v)); }
inline Shorts to_halves(Floats v) { return bits_as<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
inline Floats fma(Floats a, Floats b, Floats c) {
  return Floats{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3])};
}
inline Ints to_ints(Shorts v) { return __builtin_convertvector(v, Ints); }
inline Shorts to_shorts(Ints v) { return __builtin_convertvector(v, Shorts); }
inline Bytes to_bytes(Ints v) { return __builtin_convertvector(v, Bytes); }
#endif

/// GCC may turn a `memcpy` into narrow moves through the stack, which stall the vector load that follows them.
template <class Vector>
Vector load_unaligned(const std::byte* from) {
  struct [[gnu::packed, gnu::may_alias]] Unaligned {
    Vector vector;
  };
  return reinterpret_cast<const Unaligned*>(from)->vector;
}

/// Lanes `kFirst`, `kFirst + 2` and so on of two vectors laid end to end.
template <int kFirst>
Ints every_other(Ints low, Ints high) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(low, high, (kFirst + (2 * kLane))...);
#else
    return __builtin_shuffle(low, high, Ints{(kFirst + (2 * kLane))...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

/// Subtracting zero, unlike adding it, keeps a negative zero.
inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }

}  // namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET
