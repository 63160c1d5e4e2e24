// Conversions between FP32 and the narrower types. All round to nearest even.
#pragma once

#include <array>
#include <bit>

#include "core/formats.hpp"
#include "cpu/simd/vectors.hpp"

namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET {

/// Magnitudes are ordered as these are, with NaN above infinity.
inline Ints magnitude_bits(Floats values) { return bits_as<Ints>(values) & INT32_MAX; }

/// Rounds to a type with fewer exponent bits. Magnitudes stop at `kLimitBits`, and NaN sets all bits but the sign.
template <int kBits, int kMantissaBits, int kBias, int32_t kLimitBits>
Ints narrow_range(Floats values) {
  constexpr int32_t kSign = 1 << (kBits - 1);
  const Ints magnitude = smaller(magnitude_bits(values), splat(kLimitBits));
  const Ints rounder = rounder_for<kMantissaBits, kBias>(magnitude);
  const Ints rounded = bits_as<Ints>(bits_as<Floats>(magnitude) + bits_as<Floats>(rounder)) & (kSign - 1);
  const Ints sign = (bits_as<Ints>(values) >> (32 - kBits)) & kSign;
  return magnitude_bits(values) > kInfinityBits ? splat(kSign - 1) : sign | rounded;
}

inline Ints to_e4m3(Floats values) { return narrow_range<8, 3, 7, std::bit_cast<int32_t>(kFp8Max)>(values); }

#ifndef __AVX2__
inline Floats from_halves(Shorts halves) {
  constexpr int32_t kRebias = (kFloatBias - 15) << kFloatMantissaBits;
  const Ints bits = to_ints(halves);
  const Ints magnitude = bits & 0x7FFF;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? splat(2 * kRebias) : splat(kRebias));
  const auto subnormal = bits_as<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
  return bits_as<Floats>(((bits & 0x8000) << 16) | (magnitude < 0x400 ? subnormal : normal));
}

// 65536 encodes as infinity.
inline Shorts to_halves(Floats values) {
  return to_shorts(narrow_range<16, 10, 15, std::bit_cast<int32_t>(65536.0F)>(values));
}
#endif

/// Reads the upper byte of each lane. E4M3 is FP16 with a shorter exponent, but for NaN.
inline Floats from_e4m3(Shorts codes) {
  const Shorts magnitude = (codes >> 1) & 0x3F80;
  const Shorts nan = (magnitude + 0x80) & 0x4000;
  return from_halves((codes & 0x8000) | nan | magnitude) * 0x1p8F;
}

/// The unit of work: `kPairElements` neighbours of a row, in an order that suits their type.
using Pair = std::array<Floats, 2>;
inline constexpr size_t kPairElements = 2 * kLanes;

// Each type has `widen` and `narrow`, and these for its order of a pair's elements:
//   in_row_order   gives a byte for each
//   from_row_order takes such bytes, each to the upper half of a lane
//   even_and_odd   parts a number for each into those of the row's even elements and those of its odd ones
//   by_halves      gives one number to the first half in the row, and another to the second
struct InRowOrder {
  static std::array<Bytes, 2> in_row_order(Ints first, Ints second) { return {to_bytes(first), to_bytes(second)}; }
  static std::array<Shorts, 2> from_row_order(Shorts bytes) {
    const auto halves = bits_as<std::array<Bytes, 2>>(bytes);
    return {__builtin_convertvector(halves[0], Shorts) << 8, __builtin_convertvector(halves[1], Shorts) << 8};
  }
  static std::array<Ints, 2> even_and_odd(Ints first, Ints second) {
    return {every_other<0>(first, second), every_other<1>(first, second)};
  }
  static Pair by_halves(Floats first, Floats second) { return {first, second}; }
};

struct Float32 : InRowOrder {
  using Stored = Pair;
  static Pair widen(const Stored& values) { return values; }
  static Stored narrow(const Pair& values) { return values; }
};

struct Float16 : InRowOrder {
  using Stored = std::array<Shorts, 2>;
  static Pair widen(const Stored& values) { return {from_halves(values[0]), from_halves(values[1])}; }
  static Stored narrow(const Pair& values) { return {to_halves(values[0]), to_halves(values[1])}; }
};

/// A pair is the even elements and the odd ones, which part and join without crossing lanes.
struct BFloat16 {
  using Stored = std::array<Words, 1>;
  static Pair widen(const Stored& values) {
    return {bits_as<Floats>(values[0] << 16U), bits_as<Floats>(values[0] & 0xFFFF0000U)};
  }
  static Stored narrow(const Pair& values) { return {(round(values[0]) >> 16U) | (round(values[1]) & 0xFFFF0000U)}; }
  static Shorts in_row_order(Ints even, Ints odd) { return to_shorts(even | (odd << 8)); }
  static std::array<Shorts, 2> from_row_order(Shorts bytes) { return {bytes << 8, bytes}; }
  static std::array<Ints, 2> even_and_odd(Ints even, Ints odd) { return {even, odd}; }
  static Pair by_halves(Floats first, Floats second) {
    const Floats both = lane_numbers() < static_cast<int32_t>(kLanes / 2) ? first : second;
    return {both, both};
  }

 private:
  // A NaN is only cut short. Those that arithmetic makes are quiet, so they stay NaN.
  static Words round(Floats values) {
    const auto bits = bits_as<Words>(values);
    const auto is_number = bits_as<Words>(values == values);  // NOLINT(misc-redundant-expression)
    return bits + ((0x7FFFU + ((bits >> 16U) & 1U)) & is_number);
  }
};

/// Widens to the order of `Type`, so that the two can be summed.
template <class Type>
struct E4m3 {
  using Stored = std::array<Shorts, 1>;
  static Pair widen(const Stored& values) {
    const auto codes = Type::from_row_order(values[0]);
    return {from_e4m3(codes[0]), from_e4m3(codes[1])};
  }
};

}  // namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET
