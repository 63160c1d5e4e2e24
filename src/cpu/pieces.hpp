// A call's work on a piece of a row, in terms of the row arithmetic.
#pragma once

#include <array>

#include "core/calls.hpp"
#include "core/formats.hpp"
#include "core/team.hpp"
#include "cpu/rows.hpp"

namespace expertway::cpu {

/// `bytes` are of the slot's row, and begin with a group.
inline void cast_piece(const DispatchCall& call, std::byte* slot, std::byte* scales, const std::byte* row,
                       Range bytes) {
  const int64_t per_byte = values_per_byte(call.quantize);
  const int64_t first = bytes.first * per_byte;
  const int scale_bytes = call.quantize == Quantize::kFp8 && call.scale_format != ScaleFormat::kUe8m0 ? 4 : 1;
  scales += first / group_of(call.quantize) * scale_bytes;
  cast_row(slot + bytes.first, scales, row + (first * size_of(call.dtype)), call.dtype, bytes.count * per_byte,
           {call.quantize, call.scale_format, call.global_scale()});
}

/// Keeps room for the terms of any sum.
class PieceSum {
 public:
  /// `bytes` are of `y`'s rows. In an FP8 combine they begin with a group.
  void run(const CombineCall& call, Copy kind, std::byte* to, Range bytes, std::span<const Term> terms) {
    if (!call.fp8_slots) return run_plain(call.dtype, kind, to, bytes, terms);
    const Range channels = call.channels_in(bytes);
    const int scales = call.scales_offset() + (channels.first / Fp8::kGroup);
    for (size_t nth = 0; nth < terms.size(); ++nth) {
      const Term& term = terms[nth];
      rows_[nth] = term.in_window != 0 ? WeightedRow{term.row + channels.first, term.weight, term.row + scales}
                                       : WeightedRow{term.row + bytes.first, term.weight};
    }
    const auto rows = std::span(rows_).first(terms.size());
    const bool large = kind == Copy::kToLargeOutput;
    if (kind == Copy::kToSlot)
      return sum_fp8_rows(to + channels.first, to + scales, rows, call.dtype, channels.count, false);
    sum_fp8_rows(to + bytes.first, nullptr, rows, call.dtype, channels.count, large);
  }

  void run_plain(DType dtype, Copy kind, std::byte* to, Range bytes, std::span<const Term> terms) {
    for (size_t nth = 0; nth < terms.size(); ++nth) rows_[nth] = {terms[nth].row + bytes.first, terms[nth].weight};
    const int elements = bytes.count / (dtype == DType::kFloat32 ? 4 : 2);
    sum_rows(to + bytes.first, std::span(rows_).first(terms.size()), dtype, elements, kind == Copy::kToLargeOutput);
  }

 private:
  static_assert(kMaxTopk >= kMaxRanks, "a reduction has a term for each rank");

  std::array<WeightedRow, kMaxTopk + CombineCall::kMostBiases> rows_{};
};

}  // namespace expertway::cpu
