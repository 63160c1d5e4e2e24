// Floating-point formats from their definitions, sharing nothing with the library's bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "expertway/tensor.hpp"

namespace expertway::test {

struct Format {
  DType dtype;
  int bytes;
  int mantissa_bits;
  int bias;
  uint32_t largest_code;  // Infinity, if there is one. Larger codes are NaN.
  bool has_infinity;

  [[nodiscard]] uint32_t sign() const { return 1U << ((8 * bytes) - 1); }

  [[nodiscard]] double value_of(uint32_t code) const {
    const uint32_t magnitude = code & ~sign();
    if (magnitude > largest_code) return std::numeric_limits<double>::quiet_NaN();
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const uint32_t one = 1U << mantissa_bits;
    const double value =
        has_infinity && magnitude == largest_code
            ? std::numeric_limits<double>::infinity()
            : std::ldexp((magnitude % one) + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - mantissa_bits);
    return magnitude == code ? value : -value;
  }

  /// The nearest, with ties to even.
  [[nodiscard]] uint32_t code_of(double value) const {
    if (std::isnan(value)) return sign() - 1;
    const double magnitude = std::min(std::abs(value), 0x1p128);
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const double steps = std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent));
    const double code = std::ldexp(exponent + bias - 1, mantissa_bits) + steps;
    return (std::signbit(value) ? sign() : 0) | static_cast<uint32_t>(std::min<double>(code, largest_code));
  }

  [[nodiscard]] std::vector<std::byte> encode(std::span<const double> values) const {
    std::vector<std::byte> stored(values.size() * bytes);
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t code = code_of(values[i]);
      std::memcpy(&stored[i * bytes], &code, bytes);
    }
    return stored;
  }

  [[nodiscard]] std::vector<double> decode(std::span<const std::byte> stored) const {
    std::vector<double> values(stored.size() / bytes);
    for (size_t i = 0; i < values.size(); ++i) {
      uint32_t code = 0;
      std::memcpy(&code, &stored[i * bytes], bytes);
      values[i] = value_of(code);
    }
    return values;
  }
};

inline constexpr Format kBFloat16{DType::kBFloat16, 2, 7, 127, 0x7F80, true};
inline constexpr Format kFloat16{DType::kFloat16, 2, 10, 15, 0x7C00, true};
inline constexpr Format kFloat32{DType::kFloat32, 4, 23, 127, 0x7F800000, true};
inline constexpr Format kE4m3{DType::kFloat8E4M3, 1, 3, 7, 0x7E, false};

/// Only for magnitudes: the sign of its four bits is not where `Format` would put it.
inline constexpr Format kE2m1{DType::kUInt8, 1, 1, 1, 7, false};

inline std::vector<double> decode_e2m1(std::span<const std::byte> pairs) {
  std::vector<double> values;
  for (const std::byte pair : pairs) {
    for (const uint32_t code : {static_cast<uint32_t>(pair) % 16, static_cast<uint32_t>(pair) / 16}) {
      values.push_back(kE2m1.value_of(code % 8) * (code < 8 ? 1 : -1));
    }
  }
  return values;
}

}  // namespace expertway::test
