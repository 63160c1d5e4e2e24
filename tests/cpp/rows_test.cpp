// The row arithmetic against a scalar reference, in every build that this processor can run.
#include "cpu/rows.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "cpu/simd/row_kernels.hpp"
#include "support/numbers.hpp"

namespace expertway::test {
namespace {

using Row = std::vector<double>;
using Bytes = std::vector<std::byte>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kFormats{kBFloat16, kFloat16, kFloat32};
constexpr std::array kScaleFormats{ScaleFormat::kFloat, ScaleFormat::kPowerOfTwo, ScaleFormat::kUe8m0};
constexpr std::array<size_t, 12> kLengths{0, 1, 7, 31, 32, 63, 64, 127, 128, 129, 1000, 2880};

/// Bytes at a chosen offset from an aligned address, between guards that must not change.
class Guarded {
 public:
  Guarded(size_t size, size_t offset) : first_(kGuard + offset), size_(size), bytes_(first_ + size + kGuard, kFill) {}
  Guarded(const Bytes& contents, size_t offset) : Guarded(contents.size(), offset) {
    std::ranges::copy(contents, data());
  }
  std::byte* data() { return &bytes_[first_]; }
  Bytes contents() {
    EXPECT_EQ(Bytes(bytes_.data(), data()), Bytes(first_, kFill));
    EXPECT_EQ(Bytes(data() + size_, data() + size_ + kGuard), Bytes(kGuard, kFill));
    return {data(), data() + size_};
  }

 private:
  static constexpr size_t kGuard = 64;
  static constexpr std::byte kFill{0x5A};
  size_t first_;
  size_t size_;
  Bytes bytes_;
};

Row every_value(const Format& format) {
  Row values(size_t{2} * format.sign());
  for (uint32_t code = 0; code < values.size(); ++code) values[code] = format.value_of(code);
  return values;
}

Row random_row(std::mt19937& random, const Format& format, size_t length) {
  std::normal_distribution<double> normal(0, std::ldexp(1, static_cast<int>(random() % 24) - 16));
  Row row(length);
  for (double& value : row) value = format.value_of(format.code_of(normal(random)));
  return row;
}

/// Values, then scales.
using Cast = std::pair<Bytes, Bytes>;

int exponent_for(float wanted) {
  int exponent = -126;
  while (exponent < 126 && std::ldexp(1.0F, exponent) < wanted) ++exponent;
  return exponent;
}

Cast with_powers_of_two(const Row& row, size_t group_size, float smallest_amax) {
  Cast cast;
  for (size_t first = 0; first < row.size(); first += group_size) {
    const auto group = std::span(row).subspan(first, std::min(group_size, row.size() - first));
    float amax = smallest_amax;
    for (const double value : group) amax = std::fmax(amax, std::abs(static_cast<float>(value)));
    const int exponent = exponent_for(amax * (1.0F / 448));
    cast.second.push_back(static_cast<std::byte>(exponent + 127));
    for (const double value : group)
      cast.first.push_back(static_cast<std::byte>(kE4m3.code_of(std::ldexp(value, -exponent))));
  }
  return cast;
}

/// The code of a group's scale, and the factor of its values.
using Scale = std::pair<uint32_t, float>;

Scale e4m3_scale(float wanted, float global) {
  const uint32_t code = kE4m3.code_of(global * wanted);
  const auto scale = static_cast<float>(kE4m3.value_of(code));
  return {code, scale > 0 ? global / scale : 0};
}

Scale ue8m0_scale(float wanted) {
  if (std::isnan(wanted)) return {255, 0};
  const int exponent = exponent_for(wanted);
  return {exponent + 127, std::ldexp(1.0F, -exponent)};
}

Cast to_nvfp4(const Row& row, const cpu::Cast& how) {
  Cast cast{Bytes(row.size() / 2), {}};
  for (size_t first = 0; first < row.size(); first += 16) {
    const size_t end = std::min(first + 16, row.size());
    float amax = 0;
    for (size_t i = first; i < end && !std::isnan(amax); ++i) {
      if (!(std::abs(row[i]) <= amax)) amax = static_cast<float>(std::abs(row[i]));
    }
    const float wanted = amax * (1.0F / 6);
    const auto [code, factor] =
        how.scale_format == ScaleFormat::kUe8m0 ? ue8m0_scale(wanted) : e4m3_scale(wanted, *how.global_scale);
    cast.second.push_back(static_cast<std::byte>(code));
    for (size_t i = first; i < end && factor > 0; ++i) {
      const uint32_t size = kE2m1.code_of(std::abs(static_cast<float>(row[i])) * factor);
      cast.first[i / 2] |= static_cast<std::byte>((size + (std::signbit(row[i]) ? 8 : 0)) << (i % 2 * 4));
    }
  }
  return cast;
}

class Rows : public testing::TestWithParam<cpu::RowKernels> {
 protected:
  static void check_sum(const Format& format, size_t length, const std::vector<Row>& rows,
                        const std::vector<float>& weights, size_t offset = 0, bool bypass_cache = false) {
    std::vector<Guarded> inputs;
    inputs.reserve(rows.size());
    std::vector<cpu::WeightedRow> terms;
    Row sums(length);
    for (size_t t = 0; t < rows.size(); ++t) {
      terms.push_back({inputs.emplace_back(format.encode(rows[t]), t * format.bytes).data(), weights[t]});
      for (size_t i = 0; i < length; ++i) {
        sums[i] = std::fma(static_cast<float>(rows[t][i]), weights[t], static_cast<float>(sums[i]));
      }
    }
    Guarded out(length * format.bytes, offset * format.bytes);
    GetParam().sum(out.data(), terms, format.dtype, length, bypass_cache);
    cpu::finish_stores();
    const Row actual = format.decode(out.contents());
    for (size_t i = 0; i < length; ++i) {
      ASSERT_EQ(format.code_of(actual[i]), format.code_of(sums[i]))
          << name_of(format.dtype) << " element " << i << " of " << length << " should be " << sums[i];
    }
  }

  static void check_cast(const Format& format, const Row& row, ScaleFormat scale_format, size_t offset = 0) {
    Row scaled;
    Row scales;
    for (size_t first = 0; first < row.size(); first += 128) {
      const auto group = std::span(row).subspan(first, std::min<size_t>(128, row.size() - first));
      float amax = 1e-4F;
      for (const double value : group) amax = std::fmax(amax, std::abs(static_cast<float>(value)));
      float scale = amax * (1.0F / 448);
      float factor = 448 / amax;
      if (scale_format != ScaleFormat::kFloat) {
        scale = static_cast<float>(std::exp2(std::min(std::ceil(std::log2(double{scale})), 126.0)));
        factor = 1 / scale;
      }
      scales.push_back(scale);
      for (const double value : group) scaled.push_back(static_cast<float>(value) * factor);
    }
    Bytes expected_scales = kFloat32.encode(scales);
    if (scale_format == ScaleFormat::kUe8m0) {
      expected_scales.clear();
      for (const double scale : scales) expected_scales.push_back(static_cast<std::byte>(std::ilogb(scale) + 127));
    }

    Guarded input(format.encode(row), offset * format.bytes);
    Guarded out(row.size(), offset);
    Guarded out_scales(expected_scales.size(), 4 * offset);
    GetParam().cast(out.data(), out_scales.data(), input.data(), format.dtype, row.size(),
                    {Quantize::kFp8, scale_format});
    ASSERT_EQ(out_scales.contents(), expected_scales);
    const Bytes actual = out.contents();
    for (size_t i = 0; i < row.size(); ++i) {
      ASSERT_EQ(static_cast<uint32_t>(actual[i]), kE4m3.code_of(scaled[i]))
          << name_of(format.dtype) << " element " << i << " of " << row.size() << " is " << row[i];
    }
  }

  /// Adds a row and twice its FP8 cast, into both kinds of output.
  static void check_fp8_sum(const Format& format, const Row& row) {
    const size_t length = row.size();
    const size_t groups = (length + 127) / 128;
    Guarded plain(format.encode(row), format.bytes);
    Guarded values(length, 1);
    Guarded scales(groups, 1);
    const std::array terms{cpu::WeightedRow{plain.data(), 1}, cpu::WeightedRow{values.data(), 2, scales.data()}};
    GetParam().sum_fp8(values.data(), scales.data(), std::span(terms).first(1), format.dtype, length, false);
    Row sums(length);
    std::ranges::transform(row, sums.begin(), [](double value) { return value + 0.0; });
    const auto [expected_values, expected_scales] = with_powers_of_two(sums, 128, 1e-4F);
    ASSERT_EQ(scales.contents(), expected_scales);
    ASSERT_EQ(values.contents(), expected_values);

    Guarded out(length * format.bytes, 0);
    GetParam().sum_fp8(out.data(), nullptr, terms, format.dtype, length, false);
    const Row cast = kE4m3.decode(expected_values);
    const Row actual = format.decode(out.contents());
    for (size_t i = 0; i < length; ++i) {
      const float weight = std::ldexp(2.0F, static_cast<int>(expected_scales[i / 128]) - 127);
      const float sum = std::fma(static_cast<float>(cast[i]), weight, static_cast<float>(sums[i]));
      ASSERT_EQ(format.code_of(actual[i]), format.code_of(sum)) << name_of(format.dtype) << " element " << i;
    }
  }

  static void check_block_cast(const Format& format, const Row& row, const cpu::Cast& how, size_t offset = 0) {
    const auto [values, scales] =
        how.quantize == Quantize::kMxfp8 ? with_powers_of_two(row, 32, 0) : to_nvfp4(row, how);
    Guarded input(format.encode(row), offset * format.bytes);
    Guarded out(values.size(), offset);
    Guarded out_scales(scales.size(), offset);
    GetParam().cast(out.data(), out_scales.data(), input.data(), format.dtype, row.size(), how);
    ASSERT_EQ(out_scales.contents(), scales) << name_of(format.dtype);
    ASSERT_EQ(out.contents(), values) << name_of(format.dtype);
  }

  static void check_block_casts(const Format& format, const Row& row, size_t offset = 0) {
    check_block_cast(format, row, {Quantize::kMxfp8}, offset);
    check_block_cast(format, row, {Quantize::kNvfp4, ScaleFormat::kUe8m0}, offset);
    for (const float global : {1.0F, 3001.7F}) {
      check_block_cast(format, row, {.quantize = Quantize::kNvfp4, .global_scale = &global}, offset);
    }
  }
};

TEST_P(Rows, SumsEverySixteenBitValue) {
  for (const Format& format : {kBFloat16, kFloat16}) {
    const Row values = every_value(format);
    for (const float weight : {1.0F, -0.5F, 1.5F, 0.3F, 1e-3F, 1e30F, 0.0F, std::bit_cast<float>(0x7FFFFFFF)}) {
      check_sum(format, values.size(), {values}, {weight});
    }
  }
}

TEST_P(Rows, SumRoundsAtAndAroundEveryTie) {
  for (const Format& format : {kBFloat16, kFloat16}) {
    const Row values = every_value(format);
    Row steps(values.size());
    // The step to the next value. It is the same throughout a power of two, so each odd code borrows its neighbour's.
    for (uint32_t code = 0; code < values.size(); ++code) steps[code] = values[code | 1U] - values[code & ~1U];
    for (const float part : {0.5F - 0x1p-13F, 0.5F, 0.5F + 0x1p-13F}) {
      check_sum(format, values.size(), {values, steps}, {1, part});
    }
  }
}

TEST_P(Rows, SumsAnyLengthTermsAndAlignment) {
  std::mt19937 random(1);
  for (const Format& format : kFormats) {
    for (const size_t length : kLengths) {
      for (const int terms : {0, 1, 2, 3, 8, 33}) {
        std::vector<Row> rows(terms);
        std::vector<float> weights(terms);
        for (Row& row : rows) row = random_row(random, format, length);
        for (float& weight : weights) weight = std::normal_distribution<float>()(random);
        for (const size_t offset : {0, 1, 8}) {
          for (const bool bypass_cache : {false, true}) check_sum(format, length, rows, weights, offset, bypass_cache);
        }
      }
    }
  }
}

TEST_P(Rows, SumsSpecialValues) {
  for (const Format& format : kFormats) {
    check_sum(format, 5, {{kInfinity, kInfinity, kNan, -0.0, 1}, {-kInfinity, 1, 1, -0.0, -1}}, {1, 1});
  }
}

TEST_P(Rows, CastsEverySixteenBitValue) {
  for (const Format& format : {kBFloat16, kFloat16}) {
    Row beside_largest;  // Each group begins with 448, so that values up to that are not scaled.
    for (const double value : every_value(format)) {
      if (beside_largest.size() % 128 == 0) beside_largest.push_back(448);
      beside_largest.push_back(value);
    }
    for (const ScaleFormat scale_format : kScaleFormats) {
      check_cast(format, every_value(format), scale_format);
      check_cast(format, beside_largest, scale_format);
    }
  }
}

TEST_P(Rows, CastRoundsAtAndAroundEveryTie) {
  for (uint32_t code = 0; code < kE4m3.largest_code; ++code) {
    const auto tie = static_cast<float>((kE4m3.value_of(code) + kE4m3.value_of(code + 1)) / 2);
    check_cast(kFloat32, {448, tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 448.0F)}, ScaleFormat::kFloat);
  }
}

TEST_P(Rows, CastsAnyLengthAndAlignmentAndSpecialValues) {
  std::mt19937 random(2);
  for (const Format& format : kFormats) {
    for (const ScaleFormat scale_format : kScaleFormats) {
      for (const size_t length : kLengths) {
        for (const size_t offset : {0, 1}) check_cast(format, random_row(random, format, length), scale_format, offset);
      }
      for (const Row& row : {Row(130, 0.0), Row(130, kNan), Row{-0.0, kNan, 3}, Row{1, -kInfinity, -1, kInfinity}}) {
        check_cast(format, row, scale_format);
      }
    }
  }
}

TEST_P(Rows, CastsEverySixteenBitValueToBlockFormats) {
  for (const Format& format : {kBFloat16, kFloat16}) check_block_casts(format, every_value(format));
}

TEST_P(Rows, Nvfp4RoundsAtAndAroundEveryTie) {
  for (uint32_t code = 0; code < kE2m1.largest_code; ++code) {
    const auto tie = static_cast<float>((kE2m1.value_of(code) + kE2m1.value_of(code + 1)) / 2);
    check_block_casts(kFloat32, {6, tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 6.0F), 0});
  }
}

TEST_P(Rows, CastsAnyLengthAndAlignmentAndSpecialValuesToBlockFormats) {
  std::mt19937 random(4);
  for (const Format& format : kFormats) {
    for (const size_t length : kLengths) {
      for (const size_t offset : {0, 1}) check_block_casts(format, random_row(random, format, 2 * length), offset);
    }
    for (const Row& row : {Row(34, 0.0), Row(34, kNan), Row{-0.0, kNan, 3, 1}, Row{1, -kInfinity, -0.0, kInfinity}}) {
      check_block_casts(format, row);
    }
  }
}

TEST_P(Rows, SumsToAndFromFp8) {
  std::mt19937 random(5);
  for (const Format& format : {kBFloat16, kFloat16}) check_fp8_sum(format, every_value(format));
  for (const Format& format : kFormats) {
    for (const size_t length : kLengths) check_fp8_sum(format, random_row(random, format, length));
    check_fp8_sum(format, {448, 0x1p-9, -0x1p-8, 0x1p-11, kNan});
  }
}

INSTANTIATE_TEST_SUITE_P(Builds, Rows, testing::ValuesIn(cpu::supported_row_kernels()),
                         [](const auto& build) { return std::string(build.param.instruction_set); });

TEST(CopyRow, CopiesAnyLengthAndAlignment) {
  std::mt19937 random(3);
  for (const size_t length : kLengths) {
    for (size_t offset = 0; offset < 34; ++offset) {
      Bytes row(length);
      for (std::byte& byte : row) byte = static_cast<std::byte>(random());
      Guarded input(row, random() % 16);
      Guarded out(length, offset / 2);
      cpu::copy_row(out.data(), input.data(), length, /*bypass_cache=*/offset % 2 == 1);
      cpu::finish_stores();
      ASSERT_EQ(out.contents(), row);
    }
  }
}

}  // namespace
}  // namespace expertway::test
