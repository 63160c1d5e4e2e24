#include <algorithm>

#include "core/argument.hpp"
#include "core/dispatch_outputs.hpp"
#include "core/formats.hpp"
#include "core/operation.hpp"
#include "core/require.hpp"
#include "core/routing_memory.hpp"

namespace expertway {
namespace {

constexpr int kMaxAlignment = 1 << 20;
// About one for each thread of a block. Fewer are not worth another channel.
constexpr int kMappedChoicesPerChannel = 448;

class DispatchOperation final : public Operation<Batch> {
 public:
  DispatchOperation(std::shared_ptr<Engine> owner, Tensor x, Tensor topk_ids, std::shared_ptr<const Routing> replayed,
                    Tensor topk_weights, DispatchOptions options)
      : Operation(std::move(owner)),
        x_(std::move(x)),
        ids_(std::move(topk_ids)),
        weights_(std::move(topk_weights)),
        options_(std::move(options)) {
    engine().prepare(call_, replayed ? CallKind::kReplay : CallKind::kDispatch, options_.sms);
    if (replayed) {
      replay(std::move(replayed));
    } else {
      start_routing();
    }
    read_rows();
    read_scales();
    read_block_options();
    read_weights();
    read_signals();
    room_ = check_given_outputs(engine(), routing(), format_, options_);
    divide_work();
    if (fresh_) size_routing();
    follow_routing(call_, routing());
    engine().require_scratch(call_, routing().experts);
    if (fresh_ && !fresh_->exact) choose_kernel();
    cut_rows();
    if (!waits_for_counts()) place(options_.stream);
  }

  void send(bool both) override {
    const int then = waits_for_counts() ? kCount : kReceive;
    if (options_.expert_map) choose_replicas();
    engine().begin(call_, both ? kSend | then : kSend, options_.stream);
    if (call_.runs(kReceive)) mark_received();
    if (call_.runs(kCount)) receive(options_.stream);
  }

  void receive(Stream stream) override {
    if (call_.runs(kReceive)) return;
    if (waits_for_counts()) {
      if (!call_.runs(kCount)) engine().resume(call_, kCount, stream);
      take_counts(engine().await_counts(call_.serial), stream);
      place(stream);
    }
    engine().resume(call_, kReceive, stream);
    mark_received();
  }

  [[nodiscard]] bool reads_input() const override { return streams_; }

 private:
  [[nodiscard]] const Routing& routing() { return *result().routing; }
  [[nodiscard]] Device device() const { return engine().config().device; }
  [[nodiscard]] bool waits_for_counts() const { return fresh_ && fresh_->exact; }

  void mark_received() {
    if (fresh_) fresh_->received = true;
  }

  void replay(std::shared_ptr<const Routing> replayed) {
    engine().admit(replayed, call_);
    const auto differs = [](auto given, auto unset, auto batchs) { return given != unset && given != batchs; };
    require(!differs(options_.layout, Layout::kGrouped, replayed->layout) &&
                !differs(options_.alignment, 1, replayed->alignment) &&
                !differs(options_.experts, 0, replayed->experts) &&
                !differs(options_.capacity, int64_t{0}, replayed->rows),
            "a replay keeps its batch's layout, alignment ({}), experts ({}) and capacity ({}); leave them out",
            replayed->alignment, replayed->experts, replayed->rows);
    require(!options_.expert_load, "expert_load was given, but a replay counts nothing");
    require(!options_.expert_map, "expert_map was given, but a replay keeps its batch's replicas");
    call_.replay = true;
    call_.ids = {nullptr, replayed->id_dtype == DType::kInt64, engine().placement(replayed->experts)};
    result().routing = std::move(replayed);
  }

  void start_routing() {
    call_.ids = engine().read_ids(ids_, options_.experts);
    require(options_.alignment >= 1 && options_.alignment <= kMaxAlignment, "alignment is {}; expected 1 to {}",
            options_.alignment, kMaxAlignment);
    result().routing = fresh_ = std::make_shared<Routing>();
    fresh_->rank = engine().rank();
    fresh_->ranks = engine().ranks();
    fresh_->origin = engine().name();
    fresh_->may_lack_ranks = engine().config().carry_on;
    fresh_->experts = call_.ids.placement.experts;
    fresh_->local_experts = call_.ids.placement.count(engine().rank());
    fresh_->tokens = ids_.shape[0];
    fresh_->topk = static_cast<int>(ids_.shape[1]);
    fresh_->alignment = options_.alignment;
    fresh_->layout = options_.layout;
    fresh_->weighted = weights_ && options_.layout != Layout::kCompact;
    fresh_->id_dtype = ids_.dtype;
    if (options_.expert_load) {
      Argument("expert_load", options_.expert_load, device())
          .dtype({DType::kInt32})
          .shape("[local experts]", {fresh_->local_experts})
          .contiguous();
      call_.expert_load = options_.expert_load.as<int32_t>();
    }
    if (options_.expert_map) read_map();
  }

  void read_map() {
    const Tensor& map = options_.expert_map;
    Argument("expert_map", map, device())
        .dtype({DType::kInt32, DType::kInt64})
        .shape("[logical experts, replicas]", {Argument::kAny, Argument::kAny})
        .contiguous();
    require(std::min(map.shape[0], map.shape[1]) >= 1 && std::max(map.shape[0], map.shape[1]) <= kMaxExperts,
            "expert_map has shape [{}, {}]; expected 1 to {} of each", map.shape[0], map.shape[1], kMaxExperts);
    slots_ = engine().allocate(ids_.dtype, {ids_.shape[0], ids_.shape[1]}, options_.stream);
    call_.ids.data = slots_.data;
  }

  void choose_replicas() {
    const Tensor& map = options_.expert_map;
    MapCall mapping;
    static_cast<Call&>(mapping) = static_cast<const Call&>(call_);
    mapping.scratch_bytes = 0;
    const int channels = divide_up(call_.tokens * call_.topk.value, kMappedChoicesPerChannel);
    mapping.geometry.channels = Divisor::of(std::clamp(channels, 1, call_.geometry.channels.value));
    mapping.crossing = call_.crossing;
    mapping.tokens = call_.tokens;
    mapping.logical = {ids_.data, call_.ids.wide, Placement::of(static_cast<int>(map.shape[0]), 1)};
    mapping.map = {map.data, map.dtype == DType::kInt64, call_.ids.placement};
    mapping.width = static_cast<int>(map.shape[1]);
    mapping.slots = slots_.data;
    engine().backend().launch(mapping, options_.stream);
  }

  void read_rows() {
    const int64_t hidden = engine().config().hidden;
    const Argument x("x", x_, device());
    x.shape("[tokens, hidden]", {routing().tokens, hidden > 0 ? hidden : Argument::kAny}).dense_rows();
    call_.quantize = options_.quantize;
    if (call_.casts()) x.dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
    const int64_t columns = x_.shape[1];
    require(columns >= 1 && columns <= kMaxRowBytes / size_of(x_.dtype),
            "x has {} columns; a row is from 1 element to {} bytes", columns, kMaxRowBytes);
    const int per_byte = values_per_byte(call_.quantize);
    require(columns % per_byte == 0, "x has {} columns; nvfp4 packs pairs, so it needs an even number", columns);
    format_.dtype = !call_.casts() ? x_.dtype : (per_byte == 1 ? DType::kFloat8E4M3 : DType::kUInt8);
    format_.width = columns / per_byte;
    call_.x = x_.as<std::byte>();
    call_.dtype = x_.dtype;
    call_.x_stride = x_.strides[0] * size_of(x_.dtype);
    call_.row_bytes = static_cast<int>(format_.width * size_of(format_.dtype));
    call_.aligned = rows_aligned(x_) && call_.row_bytes % 16 == 0;
    // A rank that casts to FP8 may meet one whose rows already are.
    call_.fields[kDType] =
        dtype_field(format_.dtype, is_block_format(call_.quantize) ? call_.quantize : Quantize::kNone);
  }

  void read_scales() {
    const Tensor& scales = options_.scales;
    require(!(call_.casts() && scales), "both scales and quantize were given; rows with scales are already quantised");
    require(call_.casts() || options_.scale_format == ScaleFormat::kFloat, "scale_format was given without quantize");
    require(call_.quantize != Quantize::kMxfp8 || options_.scale_format == ScaleFormat::kFloat,
            "scale_format was given, but mxfp8 has its own; leave it out");
    require(call_.quantize != Quantize::kNvfp4 || options_.scale_format != ScaleFormat::kPowerOfTwo,
            "scale_format is pow2, but a scale of nvfp4 is one byte; give ue8m0, or leave it out for E4M3");
    format_.has_scales = call_.casts() || scales;
    if (call_.casts()) {
      const bool packed = is_block_format(call_.quantize) || options_.scale_format == ScaleFormat::kUe8m0;
      const int groups = divide_up(static_cast<int>(x_.shape[1]), group_of(call_.quantize));
      format_.scale_dtype = packed ? DType::kInt32 : DType::kFloat32;
      format_.scale_words = packed ? divide_up(groups, 4) : groups;
      if (packed) call_.spare_scale_bytes = round_up(groups, 4) - groups;
    } else if (scales) {
      Argument("scales", scales, device())
          .dtype({DType::kFloat32, DType::kInt32, DType::kUInt32})
          .shape("[tokens, scales per row]", {routing().tokens, Argument::kAny});
      require(scales.shape[1] <= kMaxRowBytes / 4, "scales has {} columns; the limit is {}", scales.shape[1],
              kMaxRowBytes / 4);
      format_.scale_dtype = scales.dtype;
      format_.scale_words = scales.shape[1];
      call_.scales = scales.as<uint32_t>();
      call_.scale_row_stride = scales.strides[0];
      call_.scale_column_stride = scales.strides[1];
    }
    call_.scale_format = options_.scale_format;
    call_.scale_words = static_cast<int>(format_.scale_words);
    call_.fields[kScaleWords] = call_.scale_words;
    call_.fields[kScaleFormat] = static_cast<uint32_t>(options_.scale_format);
  }

  void read_block_options() {
    if (options_.global_scale) {
      require(call_.quantize == Quantize::kNvfp4, "global_scale was given, but quantize is {}; it is only for nvfp4",
              name_of(call_.quantize));
      require(options_.scale_format != ScaleFormat::kUe8m0,
              "global_scale was given, but scale_format is ue8m0, which has no global scale; leave one of them out");
      Argument("global_scale", options_.global_scale, device()).dtype({DType::kFloat32}).shape("one number", {1});
      call_.scales = options_.global_scale.as<uint32_t>();
    }
    if (options_.tiled_scales) {
      require(is_block_format(call_.quantize) || options_.scales,
              "tiled_scales is set, but quantize is {}; it needs mxfp8, nvfp4 or scales", name_of(call_.quantize));
      require(!options_.column_major_scales, "tiled_scales and column_major_scales are both set; choose one");
    }
    call_.tiled_scales = options_.tiled_scales;
    call_.extras = is_block_format(call_.quantize) || call_.tiled_scales;
  }

  void read_weights() {
    if (!weights_) return;
    Argument("topk_weights", weights_, device())
        .dtype({DType::kFloat32})
        .shape("[tokens, topk]", {routing().tokens, routing().topk})
        .contiguous();
    format_.has_weights = true;
    call_.weights = weights_.as<uint32_t>();
    call_.weight_words = routing().topk;
    call_.foreign_weights = options_.foreign_weights;
    call_.fields[kWeights] = static_cast<uint32_t>(Weights::kWithDispatch);
  }

  void read_signals() {
    if (!options_.signals) return;
    Argument("signals", options_.signals, device())
        .dtype({DType::kInt32, DType::kUInt32})
        .shape("[local experts]", {routing().local_experts})
        .contiguous();
    call_.signals = options_.signals.as<int32_t>();
    call_.extras = true;
  }

  void divide_work() {
    const int ranks = engine().ranks();
    const int most_counts = ranks * (call_.ids.placement.count(0) + 1);
    call_.tail_offset = round_up(call_.row_bytes, 16);
    engine().plan(call_, {.ranks = ranks,
                          .budget = call_.budget(),
                          .topk = routing().topk,
                          .count_words = most_counts,
                          .slot_bytes = call_.tail_offset + 4 * (call_.scale_words + call_.weight_words),
                          .slots_per_token = 1,
                          .round_bytes = engine().capabilities().channel_round_bytes(call_.budget())});
    call_.first_expert = call_.ids.placement.first(engine().rank());
    call_.local_experts = routing().local_experts;
    call_.count_columns = Divisor::of(call_.local_experts + 1);
    call_.alignment = routing().alignment;
    call_.zero = options_.zero;
    call_.reserve_jobs(call_.arrivals, ranks);
    call_.reserve(call_.targets, call_.geometry.segment() * ranks * routing().topk);
    call_.reserve(call_.counts, call_.count_columns.value);
    call_.reserve(call_.offsets, call_.count_columns.value);
    if (call_.replay) return;
    call_.reserve(call_.source_tokens, ranks);
    call_.reserve(call_.source_starts, ranks + 1);
    call_.reserve(call_.earlier, routing().experts + ranks);
    call_.reserve(call_.totals, routing().experts + ranks);
    call_.reserve(call_.tile, DispatchCall::kTileChoices);
    call_.reserve(call_.bases, most_counts);
  }

  void cut_rows() {
    const PieceSizes& pieces = engine().capabilities().pieces(call_);
    // The cast writes its own scales.
    call_.stages_tail = call_.weight_words > 0 || (call_.casts() ? call_.spare_scale_bytes : call_.scale_words) > 0;
    call_.pulls_tail = call_.scale_words + call_.weight_words > 0 || call_.compact();
    const int cast_bytes = pieces.cast_elements / values_per_byte(call_.quantize);
    call_.stage_cut = plan_cut(call_.row_bytes, 0, call_.casts() ? cast_bytes : pieces.copy_bytes,
                               call_.stages_tail && (call_.casts() || !pieces.tail_with_row));
    for (int parts_log2 = 0; parts_log2 <= Share::kMostPartsLog2; ++parts_log2) {
      call_.cuts[parts_log2] =
          plan_cut(call_.row_bytes, parts_log2, pieces.copy_bytes, call_.pulls_tail && !pieces.tail_with_row);
    }
  }

  void size_routing() {
    const int64_t max_tokens = options_.max_tokens != 0 ? options_.max_tokens : engine().config().max_tokens;
    require(max_tokens >= 0 && max_tokens <= kMaxTokens, "max_tokens is {}; expected 1 to {}", max_tokens, kMaxTokens);
    require(options_.capacity >= 0 && options_.capacity <= INT32_MAX, "capacity is {}; expected 1 to {}",
            options_.capacity, INT32_MAX);
    fresh_->exact = options_.exact.value_or(max_tokens == 0 && options_.capacity == 0);
    if (fresh_->exact) {
      require(!engine().backend().capturing(options_.stream),
              "exact sizes wait on the host, which a CUDA graph cannot capture; give max_tokens or capacity instead");
      require(options_.capacity == 0, "capacity is {}, but sizes are exact", options_.capacity);
      call_.rows = static_cast<int>(std::min<int64_t>(room_.value_or(INT32_MAX), INT32_MAX));
      call_.table_tokens = INT32_MAX;
      allocate_routing(engine(), *fresh_, std::nullopt, options_.stream);
      return;
    }
    require(max_tokens > 0 || options_.capacity > 0 || room_.has_value(),
            "static sizes need max_tokens, capacity or out, and none was given");
    require(max_tokens == 0 || fresh_->tokens <= max_tokens,
            "x has {} tokens, but max_tokens is {}; raise it, or use exact sizes", fresh_->tokens, max_tokens);
    fresh_->max_tokens = max_tokens;
    fresh_->rows = options_.capacity > 0 ? options_.capacity : room_.value_or(worst_case_rows(*fresh_));
    const int64_t table_tokens =
        max_tokens > 0 ? fresh_->ranks * max_tokens : std::max(fresh_->rows, fresh_->ranks * fresh_->tokens);
    call_.table_tokens = static_cast<int>(std::min<int64_t>(table_tokens, INT32_MAX));
    allocate_routing(engine(), *fresh_, table_tokens, options_.stream);
    streams_ = may_stream(call_.geometry, *fresh_);
  }

  void choose_kernel() {
    call_.fields[kTokenLimit] = fresh_->max_tokens;
    call_.decode = engine().decodes(call_, fresh_->experts, fresh_->max_tokens);
    call_.id_words = Divisor::of(divide_up(fresh_->topk, kDecodeIdsPerWord));
  }

  void take_counts(const Report& report, Stream stream) {
    const std::span counts(&report.counts[0], fresh_->local_experts);
    fresh_->host_counts.assign(counts.begin(), counts.end());
    fresh_->max_tokens = report.most_tokens;
    fresh_->rows = report.rows;
    if (fresh_->layout == Layout::kSlabs && !counts.empty()) {
      fresh_->rows = std::min<int64_t>(round_up<int64_t>(std::ranges::max(counts), fresh_->alignment), call_.rows);
    }
    allocate_routes(engine(), *fresh_, report.all_tokens, stream);
    call_.routing = view_of(*fresh_);
  }

  void place(Stream stream) {
    require(room_.value_or(routing().rows) >= routing().rows, "out has room for {} rows, but {} are needed",
            room_.value_or(0), routing().rows);
    if (call_.replay) streams_ = may_stream(call_.geometry, routing());
    place_outputs(engine(), routing(), format_, options_, stream, result(), call_);
  }

  Tensor x_;
  Tensor ids_;
  Tensor slots_;  // What `expert_map` makes of the ids.
  Tensor weights_;
  DispatchOptions options_;
  std::shared_ptr<Routing> fresh_;  // Null in a replay.
  RowFormat format_;
  std::optional<int64_t> room_;  // The rows of the caller's outputs.
  bool streams_ = true;
  Crossed<DispatchCall> call_;
};

}  // namespace

std::unique_ptr<Operation<Batch>> make_dispatch(std::shared_ptr<Engine> engine, const Tensor& x, const Tensor& topk_ids,
                                                std::shared_ptr<const Routing> replayed, const Tensor& topk_weights,
                                                const DispatchOptions& options) {
  return std::make_unique<DispatchOperation>(std::move(engine), x, topk_ids, std::move(replayed), topk_weights,
                                             options);
}

}  // namespace expertway
