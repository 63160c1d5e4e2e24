#include "core/dispatch_outputs.hpp"

#include <algorithm>

#include "core/argument.hpp"
#include "core/operation.hpp"
#include "core/require.hpp"
#include "memory/huge_pages.hpp"

namespace expertway {
namespace {

// Rows per column of column-major scales are a multiple of this, as tensor-memory loads need.
constexpr int64_t kScaleRowMultiple = 4;

int64_t check_rows(const Argument& argument, const Tensor& tensor, const Routing& routing, int64_t width) {
  if (routing.layout == Layout::kSlabs) {
    argument.shape("[local experts, rows, columns]", {routing.local_experts, Argument::kAny, width});
  } else {
    argument.shape("[rows, columns]", {Argument::kAny, width});
  }
  argument.writable();
  return tensor.shape[tensor.dims - 2];
}

Tensor describe_rows(const Engine& engine, const Routing& routing, DType dtype, int64_t width) {
  const Device device = engine.config().device;
  return routing.layout == Layout::kSlabs
             ? Tensor::view(nullptr, dtype, device, {routing.local_experts, routing.rows, width})
             : Tensor::view(nullptr, dtype, device, {routing.rows, width});
}

Tensor column_major(Tensor scales) {
  const int rows = scales.dims - 2;
  scales.strides[rows] = 1;
  scales.strides[rows + 1] = round_up(scales.shape[rows], kScaleRowMultiple);
  if (rows > 0) scales.strides[0] = scales.strides[rows + 1] * scales.shape[rows + 1];
  return scales;
}

/// Its shape only gives the size. `DispatchRows::scale` has the order.
Tensor tiled(Tensor scales) {
  const int64_t rows = round_up<int64_t>(scales.shape[scales.dims - 2], DispatchCall::kScaleTileRows);
  const int64_t words = scales.shape[scales.dims - 1];
  return scales.dims == 3 ? Tensor::view(nullptr, scales.dtype, scales.device, {scales.shape[0], rows, words})
                          : Tensor::view(nullptr, scales.dtype, scales.device, {rows, words});
}

Tensor given_or_new(const Engine& engine, Tensor given, const Tensor& wanted, Stream stream) {
  if (!given) return engine.allocate(wanted, stream);
  given.shape = wanted.shape;
  return given;
}

}  // namespace

std::optional<int64_t> check_given_outputs(const Engine& engine, const Routing& routing, const RowFormat& format,
                                           const DispatchOptions& options) {
  std::optional<int64_t> rows;
  if (options.out) {
    const Argument out("out", options.out, engine.config().device);
    rows = check_rows(out.dtype({format.dtype}).dense_rows(), options.out, routing, format.width);
  }
  if (options.out_scales) {
    require(format.has_scales, "out_scales was given, but the rows have no scales");
    const Argument out("out_scales", options.out_scales, engine.config().device);
    const int64_t scale_rows =
        check_rows(out.dtype({format.scale_dtype}), options.out_scales, routing, format.scale_words);
    if (options.tiled_scales) {
      out.contiguous();
      require(scale_rows % DispatchCall::kScaleTileRows == 0, "out_scales has {} rows; tiles need a multiple of {}",
              scale_rows, DispatchCall::kScaleTileRows);
    }
    rows = std::min(rows.value_or(scale_rows), scale_rows);
  }
  return rows;
}

int64_t worst_case_rows(const Routing& routing) {
  const int64_t tokens = routing.ranks * routing.max_tokens;
  const int64_t alignment = routing.alignment;
  switch (routing.layout) {
    case Layout::kGrouped:
      return round_up(tokens * routing.topk + (alignment - 1) * routing.local_experts, alignment);
    case Layout::kSlabs:
      return round_up(tokens, alignment);
    case Layout::kCompact:
      break;
  }
  return tokens;
}

void place_outputs(const Engine& engine, const Routing& routing, const RowFormat& format,
                   const DispatchOptions& options, Stream stream, Batch& batch, DispatchCall& call) {
  const bool slabs = routing.layout == Layout::kSlabs;
  require(routing.rows <= INT32_MAX / (slabs ? std::max(routing.local_experts, 1) : 1),
          "the output would have {} rows{}; the limit is {} in all", routing.rows, slabs ? " per expert" : "",
          INT32_MAX);
  call.rows = static_cast<int>(routing.rows);
  call.slab_rows = slabs ? call.rows : 0;

  batch.x = given_or_new(engine, options.out, describe_rows(engine, routing, format.dtype, format.width), stream);
  call.out = batch.x.as<std::byte>();
  call.out_strides = row_strides(batch.x, routing.rows, size_of(format.dtype));
  call.aligned = call.aligned && rows_aligned(batch.x);
  // A slab is mostly empty, so the batch says more about what is written than the output's size does.
  const int64_t likely_rows = slabs || !routing.exact ? routing.tokens * routing.topk : routing.rows;
  call.large = likely_rows * call.row_bytes > kLargeOutputBytes;
  if (call.large && !options.out && routing.exact && !slabs) prefer_huge_pages(batch.x);

  call.clears = call.zero != Zero::kNone || (call.compact() && !routing.exact);

  if (format.has_scales) {
    Tensor scales = describe_rows(engine, routing, format.scale_dtype, format.scale_words);
    if (options.column_major_scales) scales = column_major(scales);
    if (options.tiled_scales) scales = tiled(scales);
    batch.scales = given_or_new(engine, options.out_scales, scales, stream);
    call.out_scales = batch.scales.as<uint32_t>();
    call.out_scale_strides = row_strides(batch.scales, routing.rows, 1);
    call.out_scale_column_stride =
        options.tiled_scales ? DispatchCall::kScaleTileRows : batch.scales.strides[batch.scales.dims - 1];
  }
  if (call.compact()) {
    batch.ids = engine.allocate(routing.id_dtype, {routing.rows, routing.topk}, stream);
    call.out_ids = batch.ids.data;
  }
  if (format.has_weights) {
    Tensor weights = describe_rows(engine, routing, DType::kFloat32, call.compact() ? routing.topk : 1);
    if (!call.compact()) --weights.dims;
    batch.weights = engine.allocate(weights, stream);
    call.out_weights = batch.weights.as<uint32_t>();
  }
}

}  // namespace expertway
