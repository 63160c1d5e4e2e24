// The formats that rows are cast to. Each says how a group of channels gets its scale from its largest magnitude.
#pragma once

#include <array>
#include <cfloat>
#include <cstddef>
#include <string_view>

#include "core/rounding.hpp"
#include "expertway/options.hpp"

namespace expertway {

inline constexpr float kFp8Max = 448.0F;

/// E4M3 values. A NaN stays one, and does not count towards the largest magnitude.
struct Fp8 {
  static constexpr int kGroup = 128;
  static constexpr int kPerByte = 1;
  static constexpr float kSmallestAmax = 1e-4F;

  struct Scale {
    float factor;  // Multiplies the values before they are rounded.
    float stored;  // Multiplies them back.
  };

  ScaleFormat format;

  [[nodiscard]] EXPERTWAY_SHARED Scale scale_of(float amax) const {
    amax = larger(amax, float{kSmallestAmax});
    const float scale = amax * (1.0F / kFp8Max);
    if (format == ScaleFormat::kFloat) return {kFp8Max / amax, scale};
    const auto exponent = exponent_above<uint32_t>(scale);
    return {power_of_two<float>(2 * kFloatBias - exponent), power_of_two<float>(exponent)};
  }

  EXPERTWAY_SHARED void store(Scale scale, std::byte* scales, int group) const {
    if (format == ScaleFormat::kUe8m0) {
      scales[group] = static_cast<std::byte>(bits_as<uint32_t>(scale.stored) >> kFloatMantissaBits);
    } else {
      reinterpret_cast<float*>(scales)[group] = scale.stored;
    }
  }
};

/// Of an FP8 combine's slots. With powers of two, a relay that casts one row again changes none of its values.
inline constexpr ScaleFormat kSlotScales = ScaleFormat::kUe8m0;

/// The block formats have short groups, with a byte for each scale. A CPU works out a vector of those at a time.
struct BlockFormat {
  template <class Real, class Bits>
  struct Scale {
    Real factor;
    Bits code;
  };

  EXPERTWAY_SHARED static void store(Scale<float, int32_t> scale, std::byte* scales, int group) {
    scales[group] = static_cast<std::byte>(scale.code);
  }

  /// Rounded up, so no finite value saturates.
  template <class Bits, class Real>
  EXPERTWAY_SHARED static Scale<Real, Bits> ue8m0_above(Real wanted) {
    const Bits exponent = larger(exponent_above<Bits>(wanted), Bits{} + 1);
    return {power_of_two<Real>(2 * kFloatBias - exponent), exponent};
  }
};

/// E4M3 values as in `Fp8`, and UE8M0 scales.
struct Mxfp8 : BlockFormat {
  static constexpr int kGroup = 32;
  static constexpr int kPerByte = 1;

  template <class Bits = int32_t, class Real>
  EXPERTWAY_SHARED static Scale<Real, Bits> scale_of(Real amax) {
    return ue8m0_above<Bits>(amax * (1.0F / kFp8Max));
  }
};

/// E2M1 values, the first of a pair in the low half of its byte, and E4M3 scales. E2M1 has no NaN, so a NaN counts as
/// its group's largest magnitude and makes the scale one. If the factor is zero, so is every value's code.
struct Nvfp4 : BlockFormat {
  static constexpr int kGroup = 16;
  static constexpr int kPerByte = 2;

  /// Null stands for 1.
  EXPERTWAY_SHARED explicit Nvfp4(const float* global_scale) : global(global_scale == nullptr ? 1 : *global_scale) {}

  template <class Bits = int32_t, class Real>
  [[nodiscard]] EXPERTWAY_SHARED Scale<Real, Bits> scale_of(Real amax) const {
    constexpr int32_t kNan = 0x7F;
    // Only the device sees the global scale, so NaN is how a bad one is reported.
    const float usable = global >= FLT_MIN && global <= FLT_MAX ? global : bits_as<float>(INT32_MAX);
    const Real wanted = usable * (amax * (1.0F / 6));
    const Real limited = smaller(Real{} + kFp8Max, wanted);
    const auto rounder = bits_as<Real>(rounder_for<3, 7>(bits_as<Bits>(limited)));
    const Real sum = limited + rounder;
    const Real scale = sum - rounder;
    // The limits keep a GPU's division off its slow path, and a zero times the factor from being NaN.
    const Real factor = smaller(Real{} + FLT_MAX, usable / larger(scale, Real{} + 0x1p-9F));
    const auto is_number = wanted >= 0;
    return {is_number && scale > 0 ? factor : Real{}, is_number ? bits_as<Bits>(sum) & kNan : Bits{} + kNan};
  }

  float global;
};

/// As `Nvfp4`, with UE8M0 scales, whose range needs no global scale. As a flag in `Nvfp4`, it makes a kernel spill.
struct Nvfp4Ue8m0 : BlockFormat {
  static constexpr int kGroup = Nvfp4::kGroup;
  static constexpr int kPerByte = Nvfp4::kPerByte;

  template <class Bits = int32_t, class Real>
  EXPERTWAY_SHARED static Scale<Real, Bits> scale_of(Real amax) {
    constexpr int32_t kNan = 0xFF;
    // Rounding up a NaN's bits would overflow.
    const auto scale = ue8m0_above<Bits>(smaller(Real{} + FLT_MAX, amax * (1.0F / 6)));
    const auto is_number = amax >= 0;
    return {is_number ? scale.factor : Real{}, is_number ? scale.code : Bits{} + kNan};
  }
};

/// The formats with E2M1 values.
template <class Format>
concept FourBit = Format::kPerByte == 2;

inline constexpr std::array<std::string_view, 4> kQuantizeNames{"none", "fp8", "mxfp8", "nvfp4"};

constexpr std::string_view name_of(Quantize quantize) { return kQuantizeNames.at(static_cast<size_t>(quantize)); }

constexpr bool is_block_format(Quantize quantize) {
  return quantize == Quantize::kMxfp8 || quantize == Quantize::kNvfp4;
}

/// The channels that share a scale.
constexpr int group_of(Quantize quantize) {
  return quantize == Quantize::kNvfp4 ? Nvfp4::kGroup : (quantize == Quantize::kMxfp8 ? Mxfp8::kGroup : Fp8::kGroup);
}

constexpr int values_per_byte(Quantize quantize) { return quantize == Quantize::kNvfp4 ? Nvfp4::kPerByte : 1; }

}  // namespace expertway
