// A call's work on a piece of a row, in terms of the row arithmetic.
#pragma once

#include "core/calls.hpp"
#include "core/formats.hpp"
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
           {call.quantize, call.scale_format, call.global_scale});
}

}  // namespace expertway::cpu
