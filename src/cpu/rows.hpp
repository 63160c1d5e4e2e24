// Vectorised row arithmetic. Results equal the GPU's bit for bit. Pointers need only their element's alignment.
#pragma once

#include <cstddef>
#include <span>

#include "expertway/options.hpp"

namespace expertway::cpu {

struct WeightedRow {
  const std::byte* row;
  float weight;
  const std::byte* scales = nullptr;  // If the row is E4M3: a UE8M0 byte for each 128 elements.
};

/// With `bypass_cache`, stores may be non-temporal: call `finish_stores` before another thread reads them.
void copy_row(std::byte* to, const std::byte* from, size_t bytes, bool bypass_cache);

/// From FP32 zero, `sum = fma(row, weight, sum)` for each term in order, rounded once to nearest even.
/// `dtype` is BF16, FP16 or FP32, and no term has scales.
void sum_rows(std::byte* to, std::span<const WeightedRow> terms, DType dtype, size_t elements, bool bypass_cache);

/// The same for terms that may have scales, which multiply their weights. With `to_scales` the FP32 sum is cast to such
/// a row, which may be one of the terms.
void sum_fp8_rows(std::byte* to, std::byte* to_scales, std::span<const WeightedRow> terms, DType dtype, size_t elements,
                  bool bypass_cache);

struct Cast {
  Quantize quantize;
  ScaleFormat scale_format = ScaleFormat::kFloat;
  const float* global_scale = nullptr;
};

/// Casts to a format of core/formats.hpp: to nearest even, saturating, and in E4M3 with NaN as 0x7F. The last group may
/// be short, but not the last byte.
void cast_row(std::byte* to, std::byte* scales, const std::byte* from, DType dtype, size_t elements, const Cast& how);

void finish_stores();

}  // namespace expertway::cpu
