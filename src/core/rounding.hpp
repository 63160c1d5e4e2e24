// Rounding on the bits of FP32 numbers. `Real` is float or a CPU's vector of them, and `Bits` is integers of its size.
#pragma once

#include "core/portable.hpp"

namespace expertway {

inline constexpr int kFloatMantissaBits = 23;
inline constexpr int kFloatBias = 127;
inline constexpr int32_t kInfinityBits = 0x7F800000;

/// Adding this to a magnitude rounds it to a narrower type, because its last place is worth the result's. Its low bits
/// supply the result's exponent, so the sum's low bits are the result's code.
template <int kMantissaBits, int kBias, class Bits>
EXPERTWAY_SHARED Bits rounder_for(Bits magnitude) {
  constexpr int kDropped = kFloatMantissaBits - kMantissaBits;
  constexpr int32_t kSmallestNormal = (kFloatBias - kBias + 1) << kFloatMantissaBits;
  const Bits exponent = larger(magnitude & kInfinityBits, Bits{} + kSmallestNormal);
  return exponent + (exponent >> kDropped) + ((kDropped << kFloatMantissaBits) - (kSmallestNormal >> kDropped));
}

/// The biased exponent of the least power of two that is at least `size`. The cap keeps that power's reciprocal normal.
template <class Bits, class Real>
EXPERTWAY_SHARED Bits exponent_above(Real size) {
  return smaller((bits_as<Bits>(size) + 0x7FFFFF) >> kFloatMantissaBits, Bits{} + 253);
}

template <class Real, class Bits>
EXPERTWAY_SHARED Real power_of_two(Bits exponent) {
  return bits_as<Real>(exponent << kFloatMantissaBits);
}

/// The code, 0 to 7, of the nearest of E2M1's 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go to the even code.
template <class Bits, class Real>
EXPERTWAY_SHARED Bits e2m1_magnitude(Real size) {
  // The code is the lowest of four straight lines. Adding 2^23 rounds each, and leaves it in the low bits.
  constexpr float kRounder = 0x1p23F;
  constexpr int32_t kRounderBits = (kFloatBias + kFloatMantissaBits) << kFloatMantissaBits;
  const auto up_to_two = bits_as<Bits>(size * 2.0F + kRounder);
  const auto up_to_four = bits_as<Bits>(size + (kRounder + 2));
  const auto up_to_six = bits_as<Bits>(size * 0.5F + (kRounder + 4));
  return smaller(smaller(up_to_two, up_to_four), smaller(up_to_six, Bits{} + (kRounderBits + 7))) - kRounderBits;
}

}  // namespace expertway
