// The scale of one group of channels in the FP8 cast.
#pragma once

#include "core/portable.hpp"
#include "expertway/options.hpp"

namespace expertway {

inline constexpr int kScaleGroup = 128;
inline constexpr float kFp8Max = 448.0F;
inline constexpr float kSmallestAmax = 1e-4F;

struct Fp8Scale {
  float factor;  // Multiplies the values before they are rounded.
  float stored;  // Multiplies them back.

  /// `amax` is the group's largest magnitude, ignoring NaN.
  EXPERTWAY_SHARED static Fp8Scale of(float amax, ScaleFormat format) {
    amax = larger(amax, kSmallestAmax);
    const float scale = amax * (1.0F / kFp8Max);
    if (format == ScaleFormat::kFloat) return {kFp8Max / amax, scale};
    // The cap keeps the factor a normal number when the group holds an infinity.
    const uint32_t exponent = smaller((bits_as<uint32_t>(scale) + 0x7FFFFFU) >> 23U, 253U);
    return {bits_as<float>((254U - exponent) << 23U), bits_as<float>(exponent << 23U)};
  }

  EXPERTWAY_SHARED void store(std::byte* scales, int group, ScaleFormat format) const {
    if (format == ScaleFormat::kUe8m0) {
      scales[group] = static_cast<std::byte>(bits_as<uint32_t>(stored) >> 23U);
    } else {
      reinterpret_cast<float*>(scales)[group] = stored;
    }
  }
};

}  // namespace expertway
