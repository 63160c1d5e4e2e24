// The sizes and tensors of a dispatch's outputs.
#pragma once

#include "core/engine.hpp"

namespace expertway {

/// What a dispatch's rows are like on arrival.
struct RowFormat {
  DType dtype = DType::kUInt8;
  int64_t width = 0;
  DType scale_dtype = DType::kFloat32;
  int64_t scale_words = 0;
  bool has_scales = false;
  bool has_weights = false;
};

/// Checks the caller's own outputs. Returns the rows that they have room for, if there are any.
std::optional<int64_t> check_given_outputs(const Engine& engine, const Routing& routing, const RowFormat& format,
                                           const DispatchOptions& options);

/// Enough rows for any batches of up to `routing.max_tokens`. A slab allows each token once.
int64_t worst_case_rows(const Routing& routing);

/// Finds the batch's tensors for `routing.rows` rows, and points the call at them.
void place_outputs(const Engine& engine, const Routing& routing, const RowFormat& format,
                   const DispatchOptions& options, Stream stream, Batch& batch, DispatchCall& call);

}  // namespace expertway
